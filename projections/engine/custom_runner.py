"""Applies the log to one custom projection, independently of every other view.

The projection's code runs outside any transaction, on rows that were read beforehand. The result is committed only if
the position is unchanged, so slow or failing code blocks no writer.
"""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from sendbook.ledger.domain.errors import ConfigError, SendbookError, StoreError
from sendbook.ledger.domain.events import EVENT_TYPES
from sendbook.ledger.domain.outcome import clean_text
from sendbook.ledger.store.backends.base import Row
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.coordinator import NewerViewError, ViewCoordinator
from sendbook.projections.engine.custom_projection import IntentLoader, Projection, Recorded, validate_projection
from sendbook.projections.engine.custom_table import MAX_KEY_LENGTH, ProjectionTable, is_valid_key
from sendbook.projections.engine.runner import EVENT_BATCH_SIZE, ProgressCallback
from sendbook.projections.engine.table_manager import LIVE, TableSet, ViewTableManager
from sendbook.projections.engine.view import TableDefinition

logger = logging.getLogger("sendbook.projections")
_INITIAL_BATCH_SIZE = 250
_MAX_BATCH_SECONDS = 0.5
_RETRY_INTERVAL_SECONDS = 60
_ROW_PAGE_SIZE = 1000


class ProjectionHalted(SendbookError):
    """A projection failed to apply the event at `position`. Its rows reflect all the events before that one."""

    def __init__(self, name: str, position: int, event_type: str, cause: str) -> None:
        super().__init__(name, position, event_type, cause)
        self.name = name
        self.position = position
        self.event_type = event_type
        self.cause = cause

    def __str__(self) -> str:
        return f'projection "{self.name}" halted at position {self.position} ({self.event_type}): {self.cause}'


class _ProjectionSchema(NamedTuple):
    name: str
    version: int
    tables: Mapping[str, TableDefinition]


class CustomProjectionRunner[R]:
    def __init__(self, store: Store, projection: Projection[R]) -> None:
        try:
            validate_projection(projection)
            table = ProjectionTable(store.database, projection.name, projection.row)
        except ConfigError as error:
            raise ConfigError(f"projection {type(projection).__name__}: {error}") from None
        self.projection = projection
        self._recorder = store.recorder
        self._table = table
        self._schema = _ProjectionSchema(projection.name, projection.version, {table.name: table.definition})
        self._table_manager = ViewTableManager(store.database)
        self._applier = _ProjectionBatchApplier(store, self._table_manager, projection, self._schema, table)
        self._coordinator = ViewCoordinator(store.recorder, self._table_manager, [self._schema], self._applier)
        self._next_retry_at = 0.0

    def run_once(self) -> bool:
        """Apply one batch for a worker, and return False if idle. Back off while halted or outdated."""
        if time.monotonic() < self._next_retry_at:
            return False
        try:
            with self._applier.record_halts():
                return self._coordinator.apply_next_batch(self._recorder.get_head_position())
        except (ProjectionHalted, NewerViewError) as error:
            logger.error("%s", error, exc_info=error.__cause__)
            self._next_retry_at = time.monotonic() + _RETRY_INTERVAL_SECONDS
            return False

    def advance_to_head(self, until: int | None = None) -> int:
        """Advance to the position `until`, by default the head of the log, and return that position."""
        with self._applier.record_halts():
            return self._coordinator.advance_to_head(until)

    def rebuild_projection(self, progress: ProgressCallback | None) -> None:
        with self._applier.record_halts():
            self._coordinator.rebuild_views([self._schema], progress)
        self._next_retry_at = 0

    def check_readable(self) -> None:
        """Raise StoreError unless this version is live, at any position. Create an empty table if there is none."""
        if not self._load_live_version():
            self.advance_to_head(until=0)
        schema, live_version = self._schema, self._load_live_version()
        if live_version > schema.version:
            raise NewerViewError(schema.name)
        if live_version < schema.version:
            raise StoreError(f'version {schema.version} of the projection "{schema.name}" is not built yet.')

    def get_row(self, key: str) -> R | None:
        return self._table.load_rows(LIVE, [key]).get(key) if is_valid_key(key) else None

    def iter_rows(self) -> Iterator[tuple[str, R]]:
        after_key = None
        while rows := self._table.load_page(LIVE, after_key, _ROW_PAGE_SIZE):
            yield from rows.items()
            after_key = next(reversed(rows))

    def _load_live_version(self) -> int:
        return self._table_manager.load_states().get_state(self._schema).version


class _ProjectionBatchApplier[R]:
    """Halves the batch size after a slow batch, and after a failure until the batch is only the failing event."""

    def __init__(
        self,
        store: Store,
        table_manager: ViewTableManager,
        projection: Projection[R],
        schema: _ProjectionSchema,
        table: ProjectionTable[R],
    ) -> None:
        self._store = store
        self._table_manager = table_manager
        self._projection = projection
        self._schema = schema
        self._table = table
        self._followed_types = {name for name, cls in EVENT_TYPES.items() if issubclass(cls, projection.follows)}
        self._batch_size = _INITIAL_BATCH_SIZE
        self._halted_table_set = LIVE

    def apply_batch(self, views: list[_ProjectionSchema], table_set: TableSet, after: int, max_events: int) -> None:
        batch_size = min(max_events, self._batch_size, EVENT_BATCH_SIZE)
        log_rows = self._store.recorder.select_notifications(after + 1, batch_size)
        started_at = time.monotonic()
        try:
            changed_rows, deleted_keys = self._compute_changes(log_rows, table_set)
            is_slow = time.monotonic() - started_at >= _MAX_BATCH_SECONDS
            with self._store.database.transaction(durable=False):
                if self._table_manager.try_advance_position(self._schema, table_set, after, log_rows[-1].position):
                    self._table.write_changes(table_set, changed_rows, deleted_keys)
        except Exception as error:
            if isinstance(error, StoreError) and error.retryable:
                raise
            # If another process has advanced the view, the error may come from applying an event twice.
            if not self._is_at_position(table_set, after):
                return
            if isinstance(error, StoreError) and self._table_manager.recreate_dropped_tables(views):
                return
            if len(log_rows) == 1:
                self._halted_table_set, [row] = table_set, log_rows
                raise ProjectionHalted(self._schema.name, row.position, row.type, _describe_error(error)) from error
            self._batch_size = len(log_rows) // 2
        else:
            self._batch_size = max(1, len(log_rows) // 2) if is_slow else min(EVENT_BATCH_SIZE, 2 * self._batch_size)

    @contextmanager
    def record_halts(self) -> Iterator[None]:
        """Store the message of a ProjectionHalted. Use it outside any transaction, as a halt rolls back a swap's."""
        try:
            yield
        except ProjectionHalted as halt:
            self._table_manager.record_error(self._schema, self._halted_table_set, halt.position, str(halt))
            raise

    def _is_at_position(self, table_set: TableSet, position: int) -> bool:
        state = self._table_manager.load_states().get_state(self._schema, table_set)
        return state.version == self._schema.version and state.position == position

    def _compute_changes(self, log_rows: list[LogRow], table_set: TableSet) -> tuple[list[Row], set[str]]:
        """Run the projection on `log_rows`. Return the encoded rows to write and the keys to delete."""
        projection = self._projection
        followed_rows = [row for row in log_rows if row.type in self._followed_types]
        intent_loader = IntentLoader(self._store, followed_rows)
        events = [Recorded(self._store.mapper.to_domain_event(row), intent_loader) for row in followed_rows]
        keyed_events = [(key, recorded) for recorded in events if (key := projection.key(recorded)) is not None]
        keys = {key for key, _ in keyed_events}
        if not all(map(is_valid_key, keys)):
            raise ValueError(f"key: must be None, or a string of at most {MAX_KEY_LENGTH} characters with no NUL")
        rows = self._table.load_rows(table_set, keys)
        stored_keys = set(rows)
        for key, recorded in keyed_events:
            row = rows.get(key)
            if row is None:
                row = rows[key] = projection.row()
            projection.apply(row, recorded)
            if not projection.keep(row):
                del rows[key]
        return self._table.encode_rows(rows), stored_keys - rows.keys()


def _describe_error(error: Exception) -> str:
    text = f"{type(error).__name__}: {clean_text(error) or 'no message'}".rstrip(".")
    is_column_missing = isinstance(error, StoreError) and "column" in text
    return f"{text}. If its row has changed, raise its version." if is_column_missing else f"{text}."
