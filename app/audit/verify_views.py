"""Verifies that each live view equals a replay of the log."""

from collections.abc import Sequence

from sendbook.ledger.domain.errors import StoreError
from sendbook.ledger.proofs.report import Verification
from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.comparison_tables import ComparisonTables
from sendbook.projections.engine.event_batch import EventBatch
from sendbook.projections.engine.view import View, ViewTables

_MAX_PROBLEMS_PER_TABLE = 5


class ViewCheck:
    """Rebuilds each view in `scratch`, and compares it with a copy of the live view.

    A live view may lag behind the log, so the batches that it has not processed are applied to its copy too.
    """

    def __init__(self, store: Store, views: Sequence[View], scratch: Database, report: Verification) -> None:
        self._store = store
        self._report = report
        self._live_positions: dict[View, int] = {}
        # A rebuild locks tables in this order too, which prevents a deadlock.
        self._views = sorted(views, key=lambda view: view.name)
        self._tables = ComparisonTables(store.database, scratch, self._views)

    def copy_live_views(self) -> None:
        """Must come first in the snapshot. A view that was never built is skipped."""
        with self._tables.pin_live_tables():
            positions = self._tables.load_live_positions()
            head = self._store.recorder.get_head_position()
            for view in self._views:
                if (position := positions.get((view.name, view.version))) is None:
                    continue
                if position > head:
                    self._add_problem(view, None, f"has read {position} events, and the log has {head}")
                elif not self._tables.has_live_tables(view):
                    self._add_problem(view, None, "has lost a table")
                elif self._tables.is_pinned(view):
                    self._tables.create_tables(view)
                    self._live_positions[view] = position

    def apply_batch(self, batch: EventBatch) -> None:
        for view, live_position in self._live_positions.items():
            _apply_to_tables(view, batch, self._tables.get_rebuilt_tables(view))
            if live_position < batch.last_position:
                self._advance_copy(view, batch, live_position)

    def _advance_copy(self, view: View, batch: EventBatch, live_position: int) -> None:
        """Apply the events of `batch` after `live_position` to the copy of the live view."""
        if live_position > batch.previous_position:
            batch = EventBatch(self._store, batch.rows[live_position - batch.previous_position :])
        try:
            _apply_to_tables(view, batch, self._tables.get_copied_tables(view))
        except StoreError:
            self._add_problem(view, batch.previous_position + 1, "already has rows for events that it has not read")
            self._live_positions[view] = MAX_POSITION

    def compare_tables(self) -> None:
        """Report the differences. Call it after the last batch."""
        for view in self._live_positions:
            self._report.views.append(view.name)
            for table in view.tables:
                for position in self._tables.find_differences(table, _MAX_PROBLEMS_PER_TABLE):
                    location = "" if position is None else f" about event {position}"
                    self._add_problem(view, position, f"disagrees with the log{location} in the table sendbook_{table}")

    def _add_problem(self, view: View, position: int | None, description: str) -> None:
        text = f'The view "{view.name}" {description}. `sendbook rebuild` builds it from the log.'
        self._report.add_problem("view", position, text)


def _apply_to_tables(view: View, batch: EventBatch, tables: ViewTables) -> None:
    view.prepare_batch(batch)
    view.apply_batch(batch, tables)
