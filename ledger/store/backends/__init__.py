"""The database backends. No other code depends on which database is in use."""
