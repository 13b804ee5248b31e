"""The demonstrations that `sendbook demo` runs."""
