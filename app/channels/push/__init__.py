"""Push notification channels."""
