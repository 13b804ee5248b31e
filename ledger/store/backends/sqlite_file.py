"""A SQLite file in WAL mode: its connections, busy handling and checkpoints.

Before SQLite 3.51.3, a checkpoint that races a restart of the WAL can lose commits. Automatic checkpoints are therefore
off, and ours run while another connection holds the write lock.
"""

import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sendbook.ledger.domain.errors import NotALedger, StoreError, StoreUnavailable
from sendbook.ledger.store.backends.base import LOCK_TIMEOUT_SECONDS, Row

_MIN_SQLITE_VERSION = (3, 35)
_MAX_WAL_BYTES = 32 * 1024 * 1024
_WAL_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24
_TRANSIENT_ERROR_CODES = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL}
_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",
    "secure_delete = ON",
    "temp_store = MEMORY",
    "cache_size = -16000",
    "wal_autocheckpoint = 0",
    f"journal_size_limit = {_MAX_WAL_BYTES}",
)


class SqliteFile:
    def __init__(self, path: str, *, create: bool) -> None:
        self._display_name = path
        self.path = Path(path).expanduser().resolve()
        self._wal_path = f"{self.path}-wal"
        if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
            raise StoreError(f"this Python has SQLite {sqlite3.sqlite_version}, and a ledger needs 3.35 or newer.")
        if not self.path.exists():
            if not create:
                raise NotALedger(f"there is no ledger at {path}. Sending the first notification creates one.")
            self._create_private_file()

    def _create_private_file(self) -> None:
        try:
            # The file holds messages and the ledger's secret. SQLite gives the -wal and -shm files the same mode.
            self.path.touch(0o600, exist_ok=False)
        except FileExistsError:
            pass
        except OSError as error:
            raise StoreError(f"can't create {self._display_name}: {error.strerror}.") from None

    def open_connection(self) -> sqlite3.Connection:
        try:
            # SQLite's own busy handler backs off to 100 ms, which starves a writer. `execute_statement` retries.
            connection = sqlite3.connect(
                f"{self.path.as_uri()}?mode=rw",
                uri=True,
                timeout=0.003,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=256,
            )
        except sqlite3.Error as error:
            raise self._translate_error(error) from None
        for pragma in _PRAGMAS:
            self.execute_statement(connection, f"PRAGMA {pragma}")
        return connection

    def execute_statement(self, connection: sqlite3.Connection, sql: str, params: Sequence[Any] = ()) -> list[Row]:
        """Run `sql`, retrying for up to LOCK_TIMEOUT_SECONDS while the database is locked."""
        deadline = None
        while True:
            try:
                return connection.execute(sql, params).fetchall()
            except sqlite3.Error as error:
                deadline = deadline or time.monotonic() + LOCK_TIMEOUT_SECONDS
                if _get_error_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._translate_error(error) from None
                time.sleep(0.0002)

    def _translate_error(self, error: sqlite3.Error) -> StoreError:
        if _get_error_code(error) == sqlite3.SQLITE_NOTADB:
            return NotALedger(f"{self._display_name} is not a Sendbook ledger: it is not a SQLite database.")
        error_type = StoreUnavailable if _get_error_code(error) in _TRANSIENT_ERROR_CODES else StoreError
        return error_type(f"{self._display_name}: {error}.")

    def limit_wal_size(self, writer: sqlite3.Connection) -> None:
        """Checkpoint a WAL that exceeds _MAX_WAL_BYTES. A failure is ignored, and the next commit tries again."""
        with suppress(OSError, sqlite3.Error, StoreError):
            if os.stat(self._wal_path).st_size > _MAX_WAL_BYTES:
                self._run_checkpoint(writer)

    def _run_checkpoint(self, writer: sqlite3.Connection) -> None:
        self.execute_statement(writer, "BEGIN IMMEDIATE")
        try:
            with closing(self.open_connection()) as checkpointer:
                self.execute_statement(checkpointer, "PRAGMA wal_checkpoint(PASSIVE)")
        finally:
            writer.rollback()

    def truncate_wal(self, timeout_seconds: float) -> bool:
        """Checkpoint the WAL and truncate it. Return False if a reader prevented that for `timeout_seconds`.

        A TRUNCATE checkpoint runs without the write lock if it cannot get it. So this checkpoints under the lock, and
        then restarts the WAL with a write whose size limit is 0.
        """
        deadline, execute = time.monotonic() + timeout_seconds, self.execute_statement
        with closing(self.open_connection()) as writer:
            execute(writer, "PRAGMA journal_size_limit = 0")
            [(page_bytes,)] = execute(writer, "PRAGMA page_size")
            while True:
                self._run_checkpoint(writer)
                execute(writer, "BEGIN IMMEDIATE")
                # A no-op update that writes only the first page, which holds none of our rows.
                [(user_version,)] = execute(writer, "PRAGMA user_version")
                execute(writer, f"PRAGMA user_version = {user_version}")
                execute(writer, "COMMIT")
                if os.stat(self._wal_path).st_size <= _WAL_HEADER_BYTES + _FRAME_HEADER_BYTES + page_bytes:
                    return True
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.01)


def _get_error_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
