"""Closes the breakers of destinations that have nothing left to send, which no probe would ever close."""

from collections.abc import Collection
from functools import partial
from itertools import batched

from sendbook.commands.dispatch.circuit_breaker import is_paused
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS, UnitOfWork, run_command
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain import flow_control
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.unprobed_breakers import list_unprobed_breakers


def close_idle_breakers(store: Store) -> bool:
    """Close each destination's breaker whose probe has been due for IDLE_BREAKER_MS. Return True if there was any.

    The holds view must be up to date.
    """
    before_ms = store.database.get_time_ms() - flow_control.IDLE_BREAKER_MS
    store.rate_limiter.delete_finished_paces(before_ms)
    batches = batched(list_unprobed_breakers(store, before_ms), MAX_BATCH_ITEMS, strict=False)
    return sum(run_command(store, partial(_close_breakers, stream_ids, before_ms)) for stream_ids in batches) > 0


def _close_breakers(stream_ids: Collection[bytes], before_ms: int, unit_of_work: UnitOfWork) -> int:
    parking = unit_of_work.store.schedule.parking
    for stream in unit_of_work.load_aggregates(LastEventAggregate, stream_ids).values():
        event = stream.event
        if not (isinstance(event, ev.OpenBreakerEvent) and event.destination and event.probe_at <= before_ms):
            continue
        if not (is_paused(unit_of_work, event.channel) or parking.has_parked_rows(event.destination)):
            unit_of_work.append_event(stream, flow_control.close_breaker(event, "idle"))
    return len(unit_of_work.pending_events)
