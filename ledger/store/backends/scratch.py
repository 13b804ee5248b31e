"""A temporary SQLite database, for working data that may not fit in memory."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.backends.sqlite import SqliteDatabase

# The file is deleted after use, so it needs no durability.
_PRAGMAS = ("journal_mode = OFF", "synchronous = OFF", "secure_delete = OFF", "temp_store = FILE")


@contextmanager
def open_scratch_database() -> Iterator[Database]:
    """Yield an empty database with an open transaction, and delete it on exit."""
    with (
        TemporaryDirectory(prefix="sendbook-verify-") as directory,
        closing(SqliteDatabase(str(Path(directory, "scratch.db")), None, create=True)) as scratch,
    ):
        for pragma in _PRAGMAS:
            scratch.fetch_rows(f"PRAGMA {pragma}")
        with scratch.transaction():
            yield scratch
