"""The SQLite backend. A transaction takes the only write lock at BEGIN, and syncs at COMMIT."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, cast, override

from sendbook.ledger.domain.errors import StoreError
from sendbook.ledger.store.backends.base import (
    APPEND_ONLY_MESSAGE,
    LOCK_TIMEOUT_SECONDS,
    PARTITION_QUOTAS,
    BulkColumns,
    Clock,
    Database,
    Row,
)
from sendbook.ledger.store.backends.pool import ConnectionPool
from sendbook.ledger.store.backends.sqlite_file import SqliteFile
from sendbook.ledger.store.backends.sqlite_statements import iter_bulk_statements, translate_ddl, translate_statement
from sendbook.ledger.store.write_set import CHECK_STEPS, SELECT_HEAD, WRITE_STEPS, AppendResult, WriteSet

# SQLite accepts a value of any type in any column.
_SELECT_MISTYPED_EVENTS = """SELECT position FROM sendbook_log WHERE position >= $1 AND position <= $2 AND (
        typeof(first_position), typeof(recorded_at_ms), typeof(version), typeof(stream_id), typeof(type), typeof(data))
    <> ('integer', 'integer', 'integer', 'blob', 'text', 'blob')"""
# Deleting some rows moves the others and leaves copies, even with secure_delete. Deleting all rows leaves none.
_REWRITE_INBOX = (
    "CREATE TEMP TABLE sendbook_inbox_copy AS SELECT * FROM sendbook_inbox",
    "DELETE FROM sendbook_inbox",
    "INSERT INTO sendbook_inbox SELECT * FROM sendbook_inbox_copy ORDER BY id",
    "DROP TABLE sendbook_inbox_copy",
)


class SqliteDatabase(Database):
    is_in_process = True
    skip_locked_clause = ""
    text_size_sql = "length({})"
    text_as_bytes_sql = blob_as_bytes_sql = "CAST({} AS BLOB)"
    identity_column_ddl = "INTEGER PRIMARY KEY AUTOINCREMENT"
    append_only_ddl = tuple(
        f"""CREATE TRIGGER sendbook_log_no_{operation.lower()} BEFORE {operation} ON sendbook_log
        BEGIN SELECT RAISE(ABORT, {APPEND_ONLY_MESSAGE}); END"""
        for operation in ("UPDATE", "DELETE")
    )

    def __init__(self, path: str, clock: Clock | None, *, create: bool) -> None:
        super().__init__(clock)
        self.display_name = path
        self._file = SqliteFile(path, create=create)
        # SQLite tracks its file locks in process memory, so a child that inherited an open connection would rely on
        # locks that only its parent holds.
        self._pool = ConnectionPool(
            self._file.open_connection,
            lambda connection: not connection.in_transaction,
            fork_timeout_seconds=LOCK_TIMEOUT_SECONDS,
        )

    @override
    def close(self) -> None:
        self._pool.close_idle()

    @override
    def fetch_rows(self, sql: str, *params: Any) -> list[Row]:
        statement, param_indexes = translate_statement(sql)
        values = [params[index] for index in param_indexes]
        return self._pool.run_statement(self._file.execute_statement, statement, values)

    @override
    def execute_write(self, sql: str, *params: Any) -> list[Row]:
        with self.transaction():
            return self.fetch_rows(sql, *params)

    @override
    def fetch_bulk(self, columns: BulkColumns, rows: Sequence[Row], sql: str, *params: Any) -> list[Row]:
        result: list[Row] = []
        for statement, values in iter_bulk_statements(columns, rows, sql, params):
            result += self._pool.run_statement(self._file.execute_statement, statement, values)
        return result

    @override
    def execute_bulk(self, columns: BulkColumns, rows: Sequence[Row], sql: str, *params: Any) -> list[Row]:
        if not rows:
            return []
        with self.transaction():
            return self.fetch_bulk(columns, rows, sql, *params)

    @override
    def iter_row_pages(self, sql: str, page_size: int) -> Iterator[list[Row]]:
        try:
            cursor = cast(sqlite3.Connection, self._pool.pinned_connection).execute(sql)
            while rows := cursor.fetchmany(page_size):
                yield rows
        except sqlite3.Error as error:
            raise StoreError(f"{self.display_name}: {error}.") from None

    @override
    def append_write_set(self, write_set: WriteSet) -> AppendResult | None:
        with self.transaction():
            for step, rows in write_set.list_steps(CHECK_STEPS):
                if any(self.fetch_bulk(step.columns, rows, statement) for statement in step.statements):
                    return None
            [(head_position, head_time_ms)] = self.fetch_rows(SELECT_HEAD) or [(0, 0)]
            result = AppendResult(head_position, max(head_time_ms, write_set.decided_at_ms or self.get_time_ms()))
            for step, rows in write_set.list_steps(WRITE_STEPS):
                for statement in step.statements:
                    self.fetch_bulk(step.columns, rows, statement, *result)
        return result

    @override
    def lease_oldest_rows(self, quotas: Mapping[str, int], select_sql: str, update_sql: str, *params: int) -> list[Row]:
        # Without LATERAL, the limit cannot come from an input row, so each distinct limit takes one statement.
        quotas_by_limit = defaultdict(list)
        for partition_key, row_limit in quotas.items():
            quotas_by_limit[row_limit].append((partition_key, row_limit))
        oldest = select_sql.format(partition_key="input_rows.partition_key", row_limit=f"${len(params) + 1}")
        sql = update_sql.format(
            positions=f"""SELECT s.first_position FROM input_rows CROSS JOIN sendbook_schedule s
            WHERE s.first_position IN ({oldest})"""
        )
        return [
            row
            for row_limit, rows in quotas_by_limit.items()
            for row in self.execute_bulk(PARTITION_QUOTAS, rows, sql, *params, row_limit)
        ]

    @override
    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[None]:
        if self._pool.pinned_connection is not None:
            yield
            return
        with self._pool.pin_connection() as connection:
            self._file.execute_statement(connection, "BEGIN IMMEDIATE")
            try:
                yield
                self._file.execute_statement(connection, "COMMIT")
            finally:
                if connection.in_transaction:
                    with suppress(sqlite3.Error):
                        connection.rollback()
            self._file.limit_wal_size(connection)

    @override
    def group_statements(self) -> AbstractContextManager[None]:
        return self.transaction()

    @override
    @contextmanager
    def open_snapshot(self) -> Iterator[None]:
        with self._pool.pin_connection():
            self.fetch_rows("BEGIN")
            try:
                yield
            finally:
                with suppress(StoreError):
                    self.fetch_rows("ROLLBACK")

    @override
    def lock_schema(self) -> None:
        """The transaction's write lock already excludes other writers."""

    @override
    def execute_ddl(self, ddl: str) -> None:
        self.execute_write(translate_ddl(ddl))

    @override
    def has_table(self, name: str) -> bool:
        return bool(self.fetch_rows("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = $1", name))

    @override
    def get_table_columns(self, table: str) -> BulkColumns:
        rows = self.fetch_rows("SELECT name FROM pragma_table_info($1) ORDER BY cid", table)
        return BulkColumns(", ".join(f"{name} any" for (name,) in rows))

    @override
    def initialize_storage(self) -> None:
        if self.fetch_rows("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise StoreError(f"{self.display_name} can't use SQLite's write-ahead log. Keep it on a local disk.")

    @override
    def list_files(self) -> list[Path]:
        return [Path(f"{self._file.path}{suffix}") for suffix in ("", "-wal", "-shm")]

    @override
    def scrub_files(self, timeout_seconds: float, *, rewrite_inbox: bool) -> bool:
        if rewrite_inbox:
            with self.transaction():
                for statement in _REWRITE_INBOX:
                    self.execute_write(statement)
        return self._file.truncate_wal(timeout_seconds)

    @override
    def find_mistyped_events(self, start: int, stop: int) -> list[int]:
        return [position for (position,) in self.fetch_rows(_SELECT_MISTYPED_EVENTS, start, stop)]
