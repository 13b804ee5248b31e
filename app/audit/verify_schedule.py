"""Verifies that the schedule has a correct row for each open delivery, and no other rows."""

from sendbook.commands.restore_schedule import find_incorrect_rows
from sendbook.ledger.proofs.report import Verification
from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.integrity import iter_schedule_position_pages
from sendbook.ledger.store.position_set import PositionSet
from sendbook.ledger.store.schema import has_schedule_tables
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.event_batch import EventBatch

_REMEDY = "`sendbook rebuild` restores it from the log."


class ScheduleCheck:
    """Tracks the open deliveries from the log, because the deliveries view is itself being verified."""

    def __init__(self, store: Store, scratch: Database, report: Verification) -> None:
        self._store = store
        self._report = report
        self._positions_to_check = PositionSet(scratch)

    def apply_batch(self, batch: EventBatch) -> None:
        open_positions: list[int] = []
        closed_positions: list[int] = []
        for first_position, transition in batch.transitions.items():
            (open_positions if transition.delivery.is_scheduled else closed_positions).append(first_position)
        self._positions_to_check.add_positions(open_positions)
        self._positions_to_check.remove_positions(closed_positions)

    def compare_rows(self) -> None:
        """Report each missing, incorrect or extra row. Call it after the last batch."""
        store, database = self._store, self._store.database
        if not has_schedule_tables(database):
            self._report.add_problem("schedule", None, f"The schedule is missing. {_REMEDY}")
            return
        for first_positions in iter_schedule_position_pages(database):
            self._positions_to_check.add_positions(first_positions)
        for first_positions in self._positions_to_check.iter_pages():
            deliveries = list(store.repository.get_deliveries_at(first_positions).values())
            incorrect_rows = find_incorrect_rows(store, first_positions, deliveries, database.get_time_ms())
            for first_position in sorted(incorrect_rows):
                text = f"The schedule is wrong about the delivery that begins at event {first_position}. {_REMEDY}"
                self._report.add_problem("schedule", first_position, text)
