"""Applies the log to the built-in views, which share each decoded batch and one transaction."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from sendbook.ledger.domain.errors import StoreError
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.cached_batch import find_cached_end, load_batch
from sendbook.projections.engine.coordinator import ViewCoordinator
from sendbook.projections.engine.table_manager import TableSet, ViewTableManager, sort_in_lock_order
from sendbook.projections.engine.view import View, ViewTables

EVENT_BATCH_SIZE = 4000
_MAX_CACHED_BATCHES = 10
ProgressCallback = Callable[[int, int], None]
"""Receives the position that a rebuild has reached, and the position at which it will end."""


class ViewRunner:
    def __init__(self, store: Store, views: Sequence[View]) -> None:
        self.views = {view.name: view for view in views}
        self._store = store
        self._table_manager = ViewTableManager(store.database)
        applier = _ViewBatchApplier(store, self._table_manager)
        self._coordinator = ViewCoordinator(store.recorder, self._table_manager, views, applier)

    def get_positions(self) -> dict[str, tuple[int, int]]:
        """Return the version and position of every view in the database, including replacements, by tracking name."""
        return {name: (state.version, state.position) for name, state in self._table_manager.load_states().items()}

    def advance_to_head(self) -> int:
        """Advance every view to the head of the log, so that a reader sees its own writes. Return that position."""
        return self._coordinator.advance_to_head()

    def apply_next_batch(self, until: int) -> bool:
        """Apply one batch to the views that are furthest behind. Return False if all had already reached `until`."""
        return self._coordinator.apply_next_batch(until)

    def rebuild_views(self, views: Iterable[View], progress: ProgressCallback | None = None) -> None:
        self._coordinator.rebuild_views(views, progress)

    def apply_cached_appends(self) -> None:
        """Apply this process's cached appends if they directly follow the views. Otherwise leave them to a worker."""
        with suppress(StoreError):
            states = self._table_manager.load_states()
            min_position = min(states.get_state(view).position for view in self.views.values())
            if until := find_cached_end(self._store, min_position):
                # Bounded, because a view may turn out to need a full rebuild, which must not block the caller.
                for _ in range(_MAX_CACHED_BATCHES):
                    if not self.apply_next_batch(until):
                        return


class _ViewBatchApplier:
    def __init__(self, store: Store, table_manager: ViewTableManager) -> None:
        self._store = store
        self._table_manager = table_manager

    def apply_batch(self, views: list[View], table_set: TableSet, after: int, max_events: int) -> None:
        database = self._store.database
        batch = load_batch(self._store, after, min(max_events, EVENT_BATCH_SIZE))
        for view in views:
            view.prepare_batch(batch)
        with database.transaction(durable=False):
            for view in sort_in_lock_order(views):
                if self._table_manager.try_advance_position(view, table_set, after, batch.last_position):
                    view.apply_batch(batch, ViewTables(database, table_set.get_table_names(view)))
