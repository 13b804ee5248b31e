"""Read-only queries on the log and the views."""
