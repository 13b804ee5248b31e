"""Parks the partitions of destinations whose breaker is open, and wakes them for a probe or when it has closed."""

from collections.abc import Collection, Mapping

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.unit_of_work import UnitOfWork
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain import flow_control
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.store.parking import WakeTime
from sendbook.ledger.store.schedule import QueuePartition
from sendbook.ledger.store.store import Store

_MAX_PARTITIONS_PER_WAKE = 500
_UNKNOWN_CHANNEL_COOLDOWN_MS = 30_000

_parse_key = QueuePartition.parse_key


def park_partitions(store: Store, wake_times_ms: Mapping[str, int]) -> None:
    """Park the ready rows of each partition key until its time."""
    parking = store.schedule.parking
    parking.park_partitions([WakeTime(key, _parse_key(key).destination, at) for key, at in wake_times_ms.items()])
    # A worker that has closed one of the breakers meanwhile may have found nothing to wake.
    for key, last_event in _read_breakers(store, wake_times_ms).items():
        if last_event is None:
            parking.wake_destination(_parse_key(key).destination)


def wake_partitions(store: Store, policies: ChannelPolicies, now_ms: int) -> int:
    """Process the partitions whose wake time has come, and return their number.

    All rows become ready if the breaker has closed, and one if its probe is due.
    """
    parking = store.schedule.parking
    with parking.open_transaction():
        breakers = _read_breakers(store, parking.lock_due_partitions(now_ms, _MAX_PARTITIONS_PER_WAKE))
        open_breakers = {key: event for key, event in breakers.items() if event}
        parking.unpark_rows([key for key in breakers if key not in open_breakers])
        parking.unpark_probe_rows([key for key, event in open_breakers.items() if event.probe_at <= now_ms])
        parking.update_wake_times(
            [
                WakeTime(key, _parse_key(key).destination, get_next_wake_time(event, policies, now_ms) if event else 0)
                for key, event in breakers.items()
            ]
        )
    return len(breakers)


def list_destinations_to_wake(unit_of_work: UnitOfWork) -> list[str]:
    """Return the destinations whose breaker has closed, or is still due for a probe although a delivery has ended."""
    destinations, ended_destinations = [], None
    for stream in unit_of_work.list_tracked(LastEventAggregate):
        event = stream.event
        if isinstance(event, ev.BreakerClosed) and event.destination:
            if stream.version != unit_of_work.write_set.expected_versions.get(stream.first_position):
                destinations.append(event.destination)
        elif isinstance(event, ev.OpenBreakerEvent) and event.destination and event.probe_at <= unit_of_work.now_ms:
            if ended_destinations is None:
                ended_destinations = {d.destination for d in unit_of_work.list_tracked(Delivery) if not d.is_scheduled}
            if event.destination in ended_destinations:
                destinations.append(event.destination)
    return destinations


def get_next_wake_time(last_event: ev.OpenBreakerEvent, policies: ChannelPolicies, now_ms: int) -> int:
    """Return the time of the breaker's next probe, assuming that one which is due starts now."""
    if last_event.probe_at > now_ms:
        return last_event.probe_at
    policy = policies.get(last_event.channel)
    cooldown_ms = policy.breaker_cooldown_ms if policy else _UNKNOWN_CHANNEL_COOLDOWN_MS
    return flow_control.probe_breaker(last_event, now_ms, cooldown_ms).probe_at


def _read_breakers(store: Store, partition_keys: Collection[str]) -> dict[str, ev.OpenBreakerEvent | None]:
    """Return the last event of each partition's breaker, or None if it is closed."""
    stream_ids = {
        key: flow_control.get_breaker_stream_id(store.id_factory, _parse_key(key).channel, _parse_key(key).destination)
        for key in partition_keys
    }
    streams = store.repository.get_many(LastEventAggregate, set(stream_ids.values()))
    last_events = ((key, streams[id].event) for key, id in stream_ids.items())
    return {key: event if isinstance(event, ev.OpenBreakerEvent) else None for key, event in last_events}
