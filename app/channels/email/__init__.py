"""Email channels, MIME construction and bounce parsing."""
