"""Persistence of the log, the content and the schedule, on SQLite or PostgreSQL."""
