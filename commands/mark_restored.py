"""Records that a ledger is a copy, whose original may have sent the work that is open in it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.moved_ledger import require_not_moved, set_global_pause
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS, UnitOfWork, run_command
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain import interventions
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.store.store import Store

RESTORE_PAUSE_REASON = "This ledger is a copy. Work that is open in it may have been sent from the original since."
# Takes a delivery and the current time in milliseconds.
type _Decide = Callable[[Delivery, int], ev.Event | None]


class Restored(NamedTuple):
    """The counts of the deliveries and the inbox rows that the call marked. Those marked before are not counted."""

    deliveries: int
    inbox_rows: int


def mark_restored(store: Store, actor: str) -> Restored:
    """Pause all channels, and mark the open work. This is idempotent, so an interrupted call can be repeated."""
    set_global_pause(store, AuditInfo(actor=actor, reason=RESTORE_PAUSE_REASON), restored=True)
    return mark_open_work(store, actor, since_ms=0)


def mark_open_work(store: Store, actor: str, since_ms: int) -> Restored:
    """Mark the open work as possibly sent by the original at or after `since_ms`, which is 0 if unknown."""
    # The inbox is first, so that a row that moves to the log meanwhile is marked in one of the two.
    inbox_row_count = store.inbox.mark_restored(since_ms)
    delivery_count = _append_to_open_work(
        store, lambda delivery, _: interventions.mark_restored(delivery, actor, since_ms)
    )
    return Restored(delivery_count, inbox_row_count)


def clear_future_marks(store: Store, actor: str) -> None:
    """Unmark the work whose `send_at` is still to come. Call this before the pause of all channels is lifted."""
    pause = UnitOfWork(store).load_aggregate(LastEventAggregate, store.cached_global_pause.id)
    require_not_moved(pause)
    if isinstance(pause.event, ev.ChannelPaused) and pause.event.restored:
        _append_to_open_work(store, lambda delivery, now_ms: interventions.clear_restore_mark(delivery, actor, now_ms))


def _append_to_open_work(store: Store, decide: _Decide) -> int:
    """Call `decide` for each scheduled delivery and each step of its fallback chain. Return the number of events."""
    pages = store.schedule.iter_position_pages(MAX_BATCH_ITEMS)
    return sum(run_command(store, partial(_append_to_page, page, decide)) for page in pages)


def _append_to_page(first_positions: list[int], decide: _Decide, unit_of_work: UnitOfWork) -> int:
    deliveries = unit_of_work.load_deliveries_at(first_positions)
    sibling_ids = [*delivery.sibling_ids for delivery in deliveries if delivery.intent.fallback]
    siblings = unit_of_work.load_aggregates(Delivery, sibling_ids).values()
    for delivery in (*deliveries, *siblings):
        if event := decide(delivery, unit_of_work.now_ms):
            unit_of_work.append_event(delivery, event)
    return len(unit_of_work.pending_events)
