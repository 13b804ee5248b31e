"""The PostgreSQL backend."""

import secrets
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any, override

import psycopg
from psycopg.pq import TransactionStatus

from sendbook.ledger.domain.errors import StoreError, StoreUnavailable
from sendbook.ledger.store.backends.base import (
    APPEND_ONLY_MESSAGE,
    LOCK_TIMEOUT_SECONDS,
    PARTITION_QUOTAS,
    PREPARED_MARKER,
    BulkColumns,
    Clock,
    ConnectionLost,
    Database,
    OldSnapshot,
    Row,
)
from sendbook.ledger.store.backends.pool import ConnectionPool
from sendbook.ledger.store.backends.postgres_append import APPEND_LOCK, build_function_call, build_function_ddl
from sendbook.ledger.store.backends.postgres_arrays import build_array_statement, encode_arrays
from sendbook.ledger.store.backends.postgres_server import Connection, PostgresServer, summarize_error
from sendbook.ledger.store.write_set import AppendResult, WriteSet
lazy from sendbook.ledger.store.backends.postgres_listener import listen_for_notifications

SCHEMA_LOCK_KEY = 0x53454E44_01
_IDLE_TRANSACTION_TIMEOUT = "10s"
_CLOCK_SYNC_INTERVAL_SECONDS = 1.0
# A lease need not survive a crash, and the append that follows it flushes it anyway.
_SKIP_WAL_FLUSH = "set_config('synchronous_commit', 'off', true) IS NOT NULL"
_SELECT_COLUMNS = """SELECT attname::text, replace(atttypid::regtype::text, 'integer', 'bigint') FROM pg_attribute
    WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_MAX_SNAPSHOT_AGE_TRANSACTIONS = 10_000
# Another role's session hides its start time but not its xmin, so the age in transactions counts too.
_SELECT_OLD_SNAPSHOTS = f"""
    SELECT 'The session with process ID ' || pid, greatest(age(backend_xmin), age(backend_xid))
        FROM pg_stat_activity WHERE (datname = current_database() OR backend_type = 'walsender')
        AND pid <> pg_backend_pid() AND backend_type IS DISTINCT FROM 'autovacuum worker'
        AND greatest(age(backend_xmin), age(backend_xid)) >
            CASE WHEN xact_start < now() - $1 * interval '1 second' THEN 0 ELSE {_MAX_SNAPSHOT_AGE_TRANSACTIONS} END
    UNION ALL SELECT 'The replication slot ' || slot_name, age(xmin) FROM pg_replication_slots
        WHERE age(xmin) > {_MAX_SNAPSHOT_AGE_TRANSACTIONS}
    UNION ALL SELECT 'The prepared transaction ' || transaction::text, age(transaction) FROM pg_prepared_xacts
        WHERE database = current_database() AND prepared < now() - $1 * interval '1 second'
    ORDER BY 2 DESC LIMIT 3"""


class PostgresDatabase(Database):
    is_in_process = False
    skip_locked_clause = "FOR UPDATE OF s SKIP LOCKED"
    text_size_sql = "octet_length({})"
    text_as_bytes_sql = "convert_to({}, 'UTF8')"
    blob_as_bytes_sql = "{}"
    identity_column_ddl = "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    append_only_ddl = (
        "CREATE FUNCTION sendbook_refuse() RETURNS trigger LANGUAGE plpgsql"
        f" AS $$ BEGIN RAISE {APPEND_ONLY_MESSAGE}; END $$",
        """CREATE TRIGGER sendbook_log_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON sendbook_log
        FOR EACH STATEMENT EXECUTE FUNCTION sendbook_refuse()""",
    )
    # Schedule rows are replaced constantly, and dead row versions slow down claims.
    schedule_tuning_ddl = (
        """ALTER TABLE sendbook_schedule SET (
        autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false)""",
    )
    float_encoder = repr

    def __init__(self, dsn: str, clock: Clock | None) -> None:
        super().__init__(clock)
        self.server = PostgresServer(dsn)
        self.display_name = self.server.display_name
        self._clock_offset_seconds = 0.0
        self._clock_synced_at = -_CLOCK_SYNC_INTERVAL_SECONDS
        self._pool = ConnectionPool(self.server.open_connection, _is_idle, fork_timeout_seconds=0)

    @override
    def _read_clock_ms(self) -> int:
        if time.monotonic() - self._clock_synced_at >= _CLOCK_SYNC_INTERVAL_SECONDS:
            [(server_seconds,)] = self.fetch_rows("SELECT extract(epoch FROM clock_timestamp())::float8")
            # The offset is set first, so that another thread never sees a fresh sync time without it.
            self._clock_offset_seconds = server_seconds - time.monotonic()
            self._clock_synced_at = time.monotonic()
        return int((time.monotonic() + self._clock_offset_seconds) * 1000)

    @override
    def close(self) -> None:
        self._pool.close_idle()

    def _execute_statement(self, connection: Connection, sql: str, params: Sequence[Any] = ()) -> list[Row]:
        try:
            cursor = psycopg.RawCursor(connection)
            cursor.execute(sql.encode(), params or None, prepare=sql.endswith(PREPARED_MARKER), binary=bool(params))
            return cursor.fetchall() if cursor.pgresult is not None and cursor.pgresult.nfields else []
        except psycopg.Error as error:
            message = f"{self.display_name}: {summarize_error(error)}."
            if connection.broken:
                self._pool.close_idle()
                raise ConnectionLost(message) from None
            is_transient = isinstance(error, psycopg.OperationalError | psycopg.errors.ReadOnlySqlTransaction)
            if is_transient:
                connection.close()  # After a failover, this server may no longer be the primary.
            raise (StoreUnavailable if is_transient else StoreError)(message) from None

    @override
    def execute_write(self, sql: str, *params: Any) -> list[Row]:
        return self._pool.run_statement(self._execute_statement, sql, params)

    @override
    def fetch_rows(self, sql: str, *params: Any) -> list[Row]:
        try:
            return self.execute_write(sql, *params)
        except ConnectionLost:
            if self._pool.pinned_connection is not None:
                raise
            # The server may have restarted while the connection was idle.
            return self.execute_write(sql, *params)

    @override
    def fetch_bulk(self, columns: BulkColumns, rows: Sequence[Row], sql: str, *params: Any) -> list[Row]:
        if not rows:
            return []
        return self.fetch_rows(_build_bulk_sql(columns, len(params), sql), *params, *encode_arrays(columns, rows))

    @override
    def execute_bulk(self, columns: BulkColumns, rows: Sequence[Row], sql: str, *params: Any) -> list[Row]:
        if not rows:
            return []
        return self.execute_write(_build_bulk_sql(columns, len(params), sql), *params, *encode_arrays(columns, rows))

    @override
    def iter_row_pages(self, sql: str, page_size: int) -> Iterator[list[Row]]:
        cursor_name = f"scan_{secrets.token_hex(4)}"
        self.fetch_rows(f"DECLARE {cursor_name} NO SCROLL CURSOR FOR {sql}")
        while rows := self.fetch_rows(f"FETCH {page_size} FROM {cursor_name}"):
            yield rows
        self.fetch_rows(f"CLOSE {cursor_name}")

    @override
    def append_write_set(self, write_set: WriteSet) -> AppendResult | None:
        sql, arrays = build_function_call(write_set)
        [(previous_head, time_ms)] = self.execute_write(sql, write_set.decided_at_ms or self.get_time_ms(), *arrays)
        return None if previous_head is None else AppendResult(previous_head, time_ms)

    @override
    def lease_oldest_rows(self, quotas: Mapping[str, int], select_sql: str, update_sql: str, *params: int) -> list[Row]:
        oldest = select_sql.format(partition_key="input_rows.partition_key", row_limit="input_rows.row_limit")
        sql = update_sql.format(
            positions=f"""SELECT s.first_position FROM input_rows, LATERAL ({oldest} FOR UPDATE SKIP LOCKED) s
            WHERE {_SKIP_WAL_FLUSH}"""
        )
        return self.execute_bulk(PARTITION_QUOTAS, list(quotas.items()), sql + PREPARED_MARKER, *params)

    @override
    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[None]:
        if self._pool.pinned_connection is not None:
            yield
            return
        begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS:g}s';"
            f"SET LOCAL idle_in_transaction_session_timeout = '{_IDLE_TRANSACTION_TIMEOUT}'"
        )
        with self._pool.pin_connection() as connection:
            self._execute_statement(connection, begin if durable else f"{begin}; SET LOCAL synchronous_commit = off")
            try:
                yield
                self._execute_statement(connection, "COMMIT")
            except BaseException:
                with suppress(psycopg.Error):
                    connection.rollback()
                raise

    @override
    def group_statements(self) -> AbstractContextManager[None]:
        return nullcontext()

    @override
    @contextmanager
    def open_snapshot(self) -> Iterator[None]:
        with self._pool.pin_connection():
            self.fetch_rows(
                "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = 0"
            )
            try:
                yield
            finally:
                with suppress(StoreError):
                    self.fetch_rows("ROLLBACK")

    @override
    def lock_schema(self) -> None:
        self.execute_write(f"SELECT pg_advisory_xact_lock({SCHEMA_LOCK_KEY})::text")

    @override
    def lock_log(self) -> None:
        self.execute_write(f"SELECT {APPEND_LOCK}::text")

    @override
    def lock_tables(self, tables: Sequence[str], *, exclusive: bool) -> None:
        if tables:
            mode = "EXCLUSIVE" if exclusive else "ACCESS SHARE"
            self.execute_write(f"LOCK TABLE {', '.join(tables)} IN {mode} MODE")

    @override
    def set_lock_timeout(self, timeout_ms: int) -> None:
        self.execute_write(f"SET LOCAL lock_timeout = {timeout_ms}")

    @override
    def set_idle_timeout(self, timeout_ms: int) -> None:
        self.execute_write(f"SET LOCAL idle_in_transaction_session_timeout = {timeout_ms}")

    @override
    def execute_ddl(self, ddl: str) -> None:
        self.execute_write(ddl)

    @override
    def has_table(self, name: str) -> bool:
        # A catalog query sees a table that another session has just committed. to_regclass may not.
        sql = "SELECT 1 FROM pg_tables WHERE tablename = $1 AND schemaname = current_schema()"
        return bool(self.fetch_rows(sql, name))

    @override
    def get_table_columns(self, table: str) -> BulkColumns:
        rows = self.fetch_rows(_SELECT_COLUMNS, table)
        return BulkColumns(", ".join(f"{name} {sql_type}" for name, sql_type in rows))

    @override
    def install_append_function(self) -> None:
        # CREATE OR REPLACE would keep an older format's signature as an overload. The name is qualified, because the
        # search path may include the schema of another ledger.
        [(schema,)] = self.fetch_rows("SELECT quote_ident(current_schema())")
        self.execute_ddl(f"DROP FUNCTION IF EXISTS {schema}.sendbook_append")
        self.execute_ddl(build_function_ddl())

    @property
    @override
    def supports_notifications(self) -> bool:
        # A transaction pooler drops LISTEN, and the event loop on Windows cannot watch the socket.
        return not self.server.is_pooled and sys.platform != "win32"

    @override
    async def listen_for_work(self, on_notification: Callable[[], None]) -> None:
        await listen_for_notifications(self.server, on_notification)

    @override
    def find_old_snapshots(self, min_age_seconds: float) -> list[OldSnapshot]:
        return [OldSnapshot(*row) for row in self.fetch_rows(_SELECT_OLD_SNAPSHOTS, min_age_seconds)]


@lru_cache(maxsize=1024)
def _build_bulk_sql(columns: BulkColumns, param_count: int, sql: str) -> str:
    """Return `sql` with its arrays as the parameters after the first `param_count`."""
    return build_array_statement(columns, [f"${param_count + 1 + index}" for index in range(len(columns.names))], sql)


def _is_idle(connection: Connection) -> bool:
    return connection.pgconn.transaction_status == TransactionStatus.IDLE
