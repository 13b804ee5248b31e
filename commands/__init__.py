"""The write side: one module for each use case that appends events. Each runs in a `UnitOfWork`."""
