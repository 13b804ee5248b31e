"""The interface that each database backend implements."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from sendbook.ledger.domain.errors import StoreUnavailable
lazy from sendbook.ledger.store.write_set import AppendResult, WriteSet

type Row = tuple[Any, ...]
Clock = Callable[[], float]

# Suffix of a statement that has only one possible plan, which PostgreSQL may therefore cache. Other statements are
# planned on every call, because a plan chosen for a small table could scan it once it is large.
PREPARED_MARKER = " /* prepared */"
LOCK_TIMEOUT_SECONDS = 30.0
APPEND_ONLY_MESSAGE = "'the Sendbook log is append-only'"


class ConnectionLost(StoreUnavailable):
    """The connection failed after a statement was sent, so its effect is unknown."""


class BulkColumns:
    """The columns of the table `input_rows`, from which a bulk statement reads its rows.

    `definition` lists names and types, as in "position bigint, data bytea". If the rows have further fields,
    `row_fields` names all of them in order, and only those in `definition` are sent.
    """

    def __init__(self, definition: str, row_fields: Sequence[str] = ()) -> None:
        self.names: tuple[str, ...]
        self.types: tuple[str, ...]
        self.names, self.types = zip(*(column.split() for column in definition.split(",")), strict=True)
        self._field_indexes = [row_fields.index(name) for name in self.names] if row_fields else None

    def transpose_rows(self, rows: Sequence[Row]) -> list[Sequence[Any]]:
        """Return the values of each column."""
        columns: list[Sequence[Any]] = list(zip(*rows, strict=True))
        return columns if self._field_indexes is None else [columns[index] for index in self._field_indexes]

    def build_statement(self, source_sql: str, sql: str) -> str:
        """Return `sql` with `input_rows` defined as `source_sql`. A leading comma in `sql` adds recursive CTEs."""
        recursive = "RECURSIVE " if sql.startswith(",") else ""
        return f"WITH {recursive}input_rows({', '.join(self.names)}) AS ({source_sql}) {sql}"


FIRST_POSITIONS: BulkColumns = BulkColumns("first_position bigint")
POSITIONS = BulkColumns("position bigint")
STREAM_IDS: BulkColumns = BulkColumns("stream_id bytea")
PARTITION_QUOTAS = BulkColumns("partition_key text, row_limit bigint")


class OldSnapshot(NamedTuple):
    holder: str
    age_in_transactions: int


class Database(ABC):
    """Runs SQL that is written once for all backends, with $1, $2 as parameters.

    Outside `transaction`, each statement commits by itself.
    """

    is_in_process: ClassVar[bool]
    """True if statements run on the calling thread, where they compete with Python code for the GIL."""
    skip_locked_clause: ClassVar[str]
    """Makes a SELECT lock its rows of the table aliased `s`, and skip those that are already locked."""
    text_size_sql: ClassVar[str]
    """Template for the size of a text column."""
    text_as_bytes_sql: ClassVar[str]
    """Template that reads a text column as bytes, without decoding it."""
    blob_as_bytes_sql: ClassVar[str]
    """Template that reads a bytea column as bytes, even if a manual edit stored another type in it."""
    identity_column_ddl: ClassVar[str]
    """The type of a generated primary key whose values are never reused."""
    append_only_ddl: ClassVar[tuple[str, ...]]
    """Creates the triggers that reject changes to sendbook_log."""
    schedule_tuning_ddl: ClassVar[tuple[str, ...]] = ()
    float_encoder: ClassVar[Callable[[float], str] | None] = None
    """Converts a float for a bulk column of type text. None if floats can be passed unchanged."""

    display_name: str
    """The location without its credentials, for error messages."""

    def __init__(self, clock: Clock | None) -> None:
        self.clock = clock

    def get_time_ms(self) -> int:
        """Return the time since the Unix epoch on the clock that all workers share."""
        return round(self.clock() * 1000) if self.clock else self._read_clock_ms()

    def _read_clock_ms(self) -> int:
        return time.time_ns() // 1_000_000

    @abstractmethod
    def close(self) -> None:
        """Close the idle connections. A later statement opens a new one."""

    # Statements

    @abstractmethod
    def fetch_rows(self, sql: str, *params: Any) -> list[Row]:
        """Run a query. It may be repeated after a lost connection."""

    @abstractmethod
    def execute_write(self, sql: str, *params: Any) -> list[Row]:
        """Run a statement exactly once, and return the rows of its RETURNING clause."""

    @abstractmethod
    def fetch_bulk(self, columns: BulkColumns, rows: Sequence[Row], sql: str, *params: Any) -> list[Row]:
        """Run a query over `rows`. They may be sent in chunks, so ORDER BY and LIMIT hold only for each input row."""

    @abstractmethod
    def execute_bulk(self, columns: BulkColumns, rows: Sequence[Row], sql: str, *params: Any) -> list[Row]:
        """Run a statement over `rows` atomically."""

    @abstractmethod
    def iter_row_pages(self, sql: str, page_size: int) -> Iterator[list[Row]]:
        """Yield a query's rows through a cursor. Requires an open snapshot or transaction."""

    @abstractmethod
    def append_write_set(self, write_set: WriteSet) -> AppendResult | None:
        """Run its checks and writes durably under the append lock. If a check fails, write nothing and return None."""

    @abstractmethod
    def lease_oldest_rows(self, quotas: Mapping[str, int], select_sql: str, update_sql: str, *params: int) -> list[Row]:
        """Update the first `quotas[key]` schedule rows of each partition, skipping rows that others have locked.

        `select_sql` has the placeholders {partition_key} and {row_limit}. `update_sql` has {positions}.
        """

    # Transactions

    @abstractmethod
    def transaction(self, *, durable: bool = True) -> AbstractContextManager[None]:
        """Commit this thread's statements together. `durable=False` is only for data that a rebuild restores."""

    @abstractmethod
    def group_statements(self) -> AbstractContextManager[None]:
        """Share one commit among independent statements, where each would lock the whole database anyway."""

    @abstractmethod
    def open_snapshot(self) -> AbstractContextManager[None]:
        """Make all of this thread's reads see the database as of the first of them."""

    @abstractmethod
    def lock_schema(self) -> None:
        """Block until no other transaction is creating or replacing tables."""

    def lock_log(self) -> None:
        """Block appends until the transaction ends."""

    def lock_tables(self, tables: Sequence[str], *, exclusive: bool) -> None:
        """Block DDL on `tables` until the transaction ends. With `exclusive`, block writes too."""

    def set_lock_timeout(self, timeout_ms: int) -> None:
        """Limit how long the current transaction waits for a table lock."""

    def set_idle_timeout(self, timeout_ms: int) -> None:
        """Limit how long the current transaction may be idle before the server ends it."""

    # Schema

    @abstractmethod
    def execute_ddl(self, ddl: str) -> None:
        """Run one DDL statement that is written with PostgreSQL's type names."""

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abstractmethod
    def get_table_columns(self, table: str) -> BulkColumns: ...

    def initialize_storage(self) -> None:
        """Apply the persistent settings that a ledger needs. Call it outside a transaction."""

    def install_append_function(self) -> None:
        """Create or replace whatever `append_write_set` needs in the database."""

    # Notifications

    @property
    def supports_notifications(self) -> bool:
        return False

    async def listen_for_work(self, on_notification: Callable[[], None]) -> None:
        """Call `on_notification` after each append that adds work, until cancelled. See `supports_notifications`."""
        raise NotImplementedError

    # Maintenance

    def list_files(self) -> list[Path]:
        """Return the local files that hold the database."""
        return []

    def scrub_files(self, timeout_seconds: float, *, rewrite_inbox: bool) -> bool | None:
        """Remove the copies of erased content that remain outside live rows.

        Return False if a reader prevented that for `timeout_seconds`, and None if the backend cannot do it.
        """
        return None

    def find_mistyped_events(self, start: int, stop: int) -> list[int]:
        """Return the log positions from `start` to `stop` at which a column holds a value of another type."""
        return []

    def find_old_snapshots(self, min_age_seconds: float) -> list[OldSnapshot]:
        """Return the snapshots that prevent the removal of dead rows, oldest first."""
        return []
