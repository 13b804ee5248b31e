"""Selects the backend for a database location."""

import os
import re

from sendbook.ledger.domain.errors import ConfigError, quote_value
from sendbook.ledger.store.backends.base import Clock, Database
lazy from sendbook.ledger.store.backends.postgres import PostgresDatabase
lazy from sendbook.ledger.store.backends.sqlite import SqliteDatabase

_POSTGRES_DSN = re.compile(r"postgres(ql)?://|(.*\s)?(host|hostaddr|dbname|service|user|port|password)\s*=")
_URL_SCHEME = re.compile(r"([\w+.-]*)://")


def connect_database(location: str | os.PathLike[str], clock: Clock | None = None, *, create: bool) -> Database:
    """Return the backend for a PostgreSQL URL or keyword string, or for the path of a SQLite file."""
    if isinstance(location, str) and _POSTGRES_DSN.match(location):
        return PostgresDatabase(location, clock)
    path = os.fspath(location).removeprefix("sqlite:///")
    scheme = _URL_SCHEME.search(path)
    if scheme or path in ("", ":memory:"):
        # The rest of a URL may hold a password.
        actual = f"the scheme {quote_value(scheme[1])}" if scheme else quote_value(path)
        raise ConfigError(f"db must be a SQLite file path or a postgresql:// URL; got {actual}.")
    return SqliteDatabase(path, clock, create=create)
