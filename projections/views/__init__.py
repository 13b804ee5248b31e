"""The built-in views, which write the tables that `queries` reads."""
