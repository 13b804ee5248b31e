"""The transactional outbox: callers insert rows in their own transactions, and workers move them to the log."""

import inspect
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import batched
from typing import Any, NamedTuple

lazy from sqlalchemy import text

from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.store.backends.base import BulkColumns, Database
from sendbook.ledger.store.moved_flag import require_unmoved_ledger

# Selecting from the ledger's own row proves that the caller's connection reaches this ledger.
_INSERT = """INSERT INTO sendbook_inbox (notification, routing)
    SELECT {}, {} FROM sendbook_ledger WHERE id = {} AND NOT is_moved"""
_WRONG_DATABASE_MESSAGE = "connection: it doesn't reach this ledger's database, so nothing was queued."
_MISSING_TABLE_ERROR = re.compile(r'no such table: sendbook_|relation "sendbook_\w+" does not exist|column.*is_moved')
_FROM_INPUT_ROWS = "FROM sendbook_inbox WHERE id IN (SELECT id FROM input_rows)"
_MAX_PAGE_ROWS = 1000
_MAX_PAGE_BYTES = 8 * 1024 * 1024
_IDS = BulkColumns("id bigint")
_REJECTIONS = BulkColumns("id bigint, refusal text")


class InboxRow(NamedTuple):
    """`restored_since_ms` is set if another copy of the ledger may have sent the row since then."""

    id: int
    notification: str
    routing: bytes | None
    rejection_reason: str | None
    restored_since_ms: int | None


class Inbox:
    def __init__(self, database: Database, ledger_id: str) -> None:
        self._database = database
        self._ledger_id = ledger_id

    def insert_row(self, connection: Any, notification: str, routing: str) -> None:
        """Insert on the caller's `connection`, without committing."""
        if is_async_connection(connection):
            raise InvalidInput("connection: it is asynchronous, so it needs `await AsyncLedger.send(...)`.")
        statement = self._build_insert(connection, notification, routing)
        with _translate_missing_table():
            if _is_from_package("sqlalchemy", connection):
                self._check_inserted(connection.execute(*statement))
                return
            with closing(connection.cursor()) as cursor:
                cursor.execute(*statement)
                self._check_inserted(cursor)

    async def insert_row_async(self, connection: Any, notification: str, routing: str) -> None:
        statement = self._build_insert(connection, notification, routing)
        with _translate_missing_table():
            self._check_inserted(await connection.execute(*statement))

    def _build_insert(self, connection: Any, notification: str, routing: str) -> tuple[Any, Any]:
        """Return the statement and its parameters in the style of the connection's library."""
        values = (notification, routing, self._ledger_id)
        if _is_from_package("sqlalchemy", connection) and hasattr(connection, "execute"):
            return text(_INSERT.format(":a", ":b", ":c")), dict(zip("abc", values, strict=True))
        if _is_from_package(("django", "psycopg"), connection) and hasattr(connection, "cursor"):
            return _INSERT.format("%s", "%s", "%s"), values
        if isinstance(connection, sqlite3.Connection):
            return _INSERT.format("?", "?", "?"), values
        raise InvalidInput("connection: must be a connection or session of psycopg, sqlite3, SQLAlchemy or Django.")

    def _check_inserted(self, result: Any) -> None:
        if result.rowcount != 1:
            require_unmoved_ledger(self._database)
            raise InvalidInput(_WRONG_DATABASE_MESSAGE)

    def is_empty(self) -> bool:
        """Return True if no row is pending. Rejected rows do not count."""
        return not self._database.fetch_rows("SELECT id FROM sendbook_inbox WHERE refusal IS NULL ORDER BY id LIMIT 1")

    def count_rejected(self, limit: int) -> int:
        sql = "SELECT id FROM sendbook_inbox WHERE refusal IS NOT NULL ORDER BY id LIMIT $1"
        return len(self._database.fetch_rows(sql, limit))

    def iter_pages(self, *, rejected: bool = False) -> Iterator[list[InboxRow]]:
        """Yield the pending or the rejected rows by ID. A lower ID that commits meanwhile is left for the next call."""
        after_id = 0
        while rows := self._select_page(after_id, rejected):
            yield rows
            after_id = rows[-1].id

    def _select_page(self, after_id: int, rejected: bool) -> list[InboxRow]:
        database = self._database
        sql = f"""SELECT id, {database.text_size_sql.format("notification")} FROM sendbook_inbox
            WHERE refusal IS {"NOT NULL" if rejected else "NULL"} AND id > $1 ORDER BY id LIMIT $2"""
        ids, remaining_bytes = [], _MAX_PAGE_BYTES
        for id, size in database.fetch_rows(sql, after_id, _MAX_PAGE_ROWS):
            if remaining_bytes > 0:
                ids.append((id,))
            remaining_bytes -= size
        # SQLite accepts invalid UTF-8 as text, and its driver would then fail the whole page. Escaped as \xff, such
        # bytes are invalid JSON, so only their row is rejected.
        as_bytes = database.text_as_bytes_sql.format
        sql = f"""SELECT id, {as_bytes("notification")}, {as_bytes("routing")}, refusal, restored_since_ms
            {_FROM_INPUT_ROWS}"""
        return sorted(
            InboxRow(id, notification.decode(errors="backslashreplace"), *columns)
            for id, notification, *columns in database.fetch_bulk(_IDS, ids, sql)
        )

    def filter_pending(self, ids: Iterable[int]) -> list[int]:
        sql = f"SELECT id {_FROM_INPUT_ROWS} AND refusal IS NULL"
        return sorted(id for (id,) in self._database.fetch_bulk(_IDS, [(id,) for id in ids], sql))

    def reject_rows(self, reason_by_id: dict[int, str]) -> None:
        sql = """UPDATE sendbook_inbox SET refusal = input_rows.refusal FROM input_rows
            WHERE sendbook_inbox.id = input_rows.id"""
        self._database.execute_bulk(_REJECTIONS, list(reason_by_id.items()), sql)

    def mark_restored(self, since_ms: int) -> int:
        """Set `restored_since_ms` on the pending rows that have none. Return their count."""
        sql = """UPDATE sendbook_inbox SET restored_since_ms = $1
            WHERE refusal IS NULL AND restored_since_ms IS NULL RETURNING 1"""
        return len(self._database.execute_write(sql, since_ms))

    def mark_copied(self, ids: Iterable[int], since_ms: int) -> None:
        """Set `restored_since_ms` on rows that a move has copied, to tell them from rows that arrive after it."""
        sql = """UPDATE sendbook_inbox SET restored_since_ms = $1
            WHERE id IN (SELECT id FROM input_rows) AND restored_since_ms IS NULL"""
        for batch in batched(ids, _MAX_PAGE_ROWS, strict=False):
            self._database.execute_bulk(_IDS, [(id,) for id in batch], sql, since_ms)

    def count_uncopied(self) -> int:
        """Return the number of pending rows that reached a moved ledger after its snapshot."""
        sql = "SELECT count(*) FROM sendbook_inbox WHERE refusal IS NULL AND restored_since_ms IS NULL"
        return int(self._database.fetch_rows(sql)[0][0])

    def delete_row(self, id: int, replacement: str | None = None) -> None:
        """Delete the row. If it still existed, atomically insert the notification `replacement` under a new ID."""
        with self._database.transaction():
            sql = "DELETE FROM sendbook_inbox WHERE id = $1 RETURNING restored_since_ms"
            if (deleted_rows := self._database.execute_write(sql, id)) and replacement is not None:
                sql = "INSERT INTO sendbook_inbox (notification, restored_since_ms) VALUES ($1, $2)"
                self._database.execute_write(sql, replacement, *deleted_rows[0])


def is_async_connection(connection: object) -> bool:
    return inspect.iscoroutinefunction(getattr(connection, "execute", None))


def _is_from_package(package: str | tuple[str, ...], connection: object) -> bool:
    return any(base.__module__.startswith(package) for base in type(connection).__mro__)


@contextmanager
def _translate_missing_table() -> Iterator[None]:
    """Each library has its own exception for a missing table, so this matches the message. Other errors propagate."""
    try:
        yield
    except Exception as error:
        if _MISSING_TABLE_ERROR.search(str(error).partition("\n")[0]):
            raise InvalidInput(_WRONG_DATABASE_MESSAGE) from None
        raise
