"""Erases content after the retention period. A cursor trails the log by that period, so each event is read once.

A delivery's period starts at its last event. One that is still open will have a later event, and is checked again then.
"""

from functools import partial

from sendbook.commands.erase_content import (
    erase_deliveries,
    erase_receipts,
    iter_delivery_batches,
    load_sibling_deliveries,
)
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS, UnitOfWork, run_command
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.fallback import SYSTEM_ACTOR
from sendbook.ledger.domain.lifecycle import CLOSED
from sendbook.ledger.store.retention_cursor import advance_retention_position, load_retention_position
from sendbook.ledger.store.store import Store

_ERASURE_EVENT = ev.ContentErased(actor=SYSTEM_ACTOR, cause="retention")
_SCRUB_TIMEOUT_SECONDS = 0.1


class RetentionTask:
    def __init__(self, store: Store, retention_ms: int) -> None:
        self._store = store
        self._retention_ms = retention_ms
        # True while SQLite's write-ahead log may contain erased content.
        self._needs_scrub = False

    def run_once(self) -> bool:
        """Process one page of events that are older than the retention period. Return False if there were none."""
        store, database = self._store, self._store.database
        cutoff_ms = database.get_time_ms() - self._retention_ms
        page = store.recorder.select_page(load_retention_position(database), 2 * MAX_BATCH_ITEMS)
        rows = [row for row in page if row.recorded_at_ms <= cutoff_ms]
        if not rows:
            if self._needs_scrub:
                self._needs_scrub = database.scrub_files(_SCRUB_TIMEOUT_SECONDS, rewrite_inbox=False) is False
            return False
        first_positions = {row.first_position for row in rows if row.type != _ERASURE_EVENT.type}
        for batch in iter_delivery_batches(store.repository.get_deliveries_at(first_positions).values()):
            self._needs_scrub |= run_command(store, partial(_erase_old_deliveries, batch, cutoff_ms))
        if receipt_ids := [row.stream_id for row in rows if row.type == ev.ReceiptUnmatched.type]:
            erased_count = run_command(store, partial(erase_receipts, stream_ids=receipt_ids, event=_ERASURE_EVENT))
            self._needs_scrub |= erased_count > 0
        advance_retention_position(database, rows[-1].position)
        return True


def _erase_old_deliveries(deliveries: list[Delivery], cutoff_ms: int, unit_of_work: UnitOfWork) -> bool:
    """Erase the closed `deliveries` and siblings with no event after `cutoff_ms`. Return True if there were any."""
    sibling_groups = load_sibling_deliveries(unit_of_work, deliveries)
    selected = []
    for siblings in sibling_groups:
        unerased = [delivery for delivery in siblings if not delivery.erased]
        eligible = [
            delivery
            for delivery in unerased
            if delivery.phase is CLOSED and not delivery.in_flight and delivery.updated_at <= cutoff_ms
        ]
        # A fallback chain is erased as a whole, since an unused target can start while a sibling is active.
        if not siblings[0].intent.fallback or len(eligible) == len(unerased):
            selected += eligible
    erase_deliveries(unit_of_work, sibling_groups, selected, _ERASURE_EVENT)
    return bool(selected)
