"""Computes why an open delivery is not being sent. Doing so at query time saves a hold one event for each delivery."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Literal, NamedTuple

from sendbook.ledger.domain import flow_control
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.events import ChannelPaused
from sendbook.ledger.domain.lifecycle import DECIDING, STANDBY, WAITING
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store

WaitingFor = Literal[
    "pause", "worker", "breaker", "earlier-message", "rate-limit", "earlier-target", "evidence", "retry", "send-at"
]
HOLD_REASONS = frozenset({"pause", "worker", "breaker", "earlier-message", "rate-limit"})


class WaitReason(NamedTuple):
    """`until_ms` is None if the end of the wait is unknown."""

    reason: WaitingFor
    until_ms: int | None
    is_destination_breaker: bool = False
    is_ledger_moved: bool = False


class UnloggedHolds(NamedTuple):
    """The first positions that wait for an earlier message, and the next permit of each rate-limited channel."""

    blocked_positions: Collection[int] = ()
    rate_limited_until_ms: Mapping[str, int] = frozendict()


def get_wait_reasons(
    store: Store,
    deliveries: Collection[Delivery],
    now_ms: int,
    until: int = MAX_POSITION,
    unlogged_holds: UnloggedHolds | None = None,
) -> dict[bytes, WaitReason]:
    """Return the reason of each waiting delivery by its ID, as of the position `until`.

    Ordering and rate limits are not in the log, so for a past position they are `unlogged_holds`, or omitted.
    """
    reasons = {delivery.id: WaitReason("earlier-target", None) for delivery in deliveries if delivery.phase is STANDBY}
    waiting = [delivery for delivery in deliveries if delivery.phase in (WAITING, DECIDING)]
    if not waiting:
        return reasons
    endpoints = {(delivery.intent.channel, delivery.destination) for delivery in waiting}
    holds = get_flow_control_holds(store, endpoints, until)
    blocked_positions, rate_limited_until_ms = unlogged_holds or UnloggedHolds()
    if until == MAX_POSITION:
        ordered_positions = (delivery.first_position for delivery in waiting if delivery.intent.ordered)
        blocked_positions = store.schedule.find_blocked_by_ordering(ordered_positions)
        rate_limited_until_ms = store.rate_limiter.get_limited_channels(now_ms)
    for delivery in waiting:
        channel = delivery.intent.channel
        hold = holds.get((channel, delivery.destination))
        if hold and (not hold.until_ms or max(hold.until_ms, now_ms) >= delivery.due_at):
            reasons[delivery.id] = hold
        elif delivery.first_position in blocked_positions:
            reasons[delivery.id] = WaitReason("earlier-message", None)
        elif delivery.phase is DECIDING:
            reasons[delivery.id] = WaitReason("evidence", delivery.due_at)
        elif delivery.due_at <= now_ms and channel in rate_limited_until_ms:
            reasons[delivery.id] = WaitReason("rate-limit", max(now_ms, rate_limited_until_ms[channel]))
        elif delivery.current_attempts:
            reasons[delivery.id] = WaitReason("retry", delivery.due_at)
        elif delivery.due_at > now_ms:
            reasons[delivery.id] = WaitReason("send-at", delivery.due_at)
    return reasons


def get_flow_control_holds(
    store: Store, endpoints: Collection[tuple[str, str]], until: int
) -> dict[tuple[str, str], WaitReason]:
    """Return the pause, missing worker or open breaker of each (channel, destination) in `endpoints` that has one."""
    id_factory = store.id_factory
    global_pause_id = flow_control.get_pause_stream_id(id_factory, flow_control.ALL_CHANNELS)
    stream_ids = {
        (channel, destination): (
            flow_control.get_pause_stream_id(id_factory, channel),
            flow_control.get_availability_stream_id(id_factory, channel),
            flow_control.get_breaker_stream_id(id_factory, channel, ""),
            flow_control.get_breaker_stream_id(id_factory, channel, destination),
        )
        for channel, destination in endpoints
    }
    aggregates = store.repository.get_many(LastEventAggregate, {global_pause_id, *chain(*stream_ids.values())}, until)
    global_event, holds = aggregates[global_pause_id].event, {}
    is_moved = isinstance(global_event, ChannelPaused) and global_event.moved
    for endpoint, (pause_id, availability_id, *breaker_ids) in stream_ids.items():
        if flow_control.is_paused(aggregates[pause_id]) or flow_control.is_paused(aggregates[global_pause_id]):
            holds[endpoint] = WaitReason("pause", None, is_ledger_moved=is_moved)
        elif flow_control.is_unserved(aggregates[availability_id]):
            holds[endpoint] = WaitReason("worker", None)
        else:
            channel_ms, destination_ms = (flow_control.get_next_probe_time(aggregates[id]) for id in breaker_ids)
            if probe_at_ms := max(channel_ms or 0, destination_ms or 0):
                holds[endpoint] = WaitReason("breaker", probe_at_ms, is_destination_breaker=channel_ms is None)
    return holds
