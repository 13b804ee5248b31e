"""Opens, probes and closes circuit breakers, and computes the attempt limits that breakers and pauses impose."""

from collections.abc import Collection, Iterable, Mapping

from sendbook.commands.unit_of_work import UnitOfWork
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain import flow_control
from sendbook.ledger.domain.aggregate import Aggregate, LastEventAggregate
from sendbook.ledger.domain.flow_control import ALL_CHANNELS, get_breaker_stream_id, get_pause_stream_id
from sendbook.ledger.domain.outcome import OutcomeKind, Party

UNLIMITED = 10**9
_MAX_CACHED_STREAMS = 20_000


def load_flow_control(unit_of_work: UnitOfWork, destinations_by_channel: Mapping[str, Collection[str]]) -> None:
    """Load the pause and breaker streams of all the channels and destinations in one query."""
    if not destinations_by_channel:
        return
    id_factory = unit_of_work.store.id_factory
    stream_ids = [get_pause_stream_id(id_factory, channel) for channel in (*destinations_by_channel, ALL_CHANNELS)]
    for channel, destinations in destinations_by_channel.items():
        stream_ids += [get_breaker_stream_id(id_factory, channel, destination) for destination in {"", *destinations}]
    unit_of_work.load_aggregates(LastEventAggregate, stream_ids)


def is_paused(unit_of_work: UnitOfWork, channel: str) -> bool:
    stream_ids = [get_pause_stream_id(unit_of_work.store.id_factory, name) for name in (channel, ALL_CHANNELS)]
    return any(map(flow_control.is_paused, unit_of_work.load_aggregates(LastEventAggregate, stream_ids).values()))


def get_attempt_limits(unit_of_work: UnitOfWork, channel: str, destinations: Collection[str]) -> dict[str, int]:
    """Return the number of attempts that may start for each destination: 0, 1 for a probe, or UNLIMITED.

    The key "" is always present, with the limit of the whole channel.
    """
    if is_paused(unit_of_work, channel):
        return dict.fromkeys(("", *destinations), 0)
    limits = {}
    for destination in {"", *destinations}:
        probe_at_ms = flow_control.get_next_probe_time(_load_breaker(unit_of_work, channel, destination))
        limits[destination] = UNLIMITED if probe_at_ms is None else int(probe_at_ms <= unit_of_work.now_ms)
    return limits


def get_probe_count(unit_of_work: UnitOfWork, channel: str) -> int:
    """Return the number of probes since the channel's own breaker opened."""
    event = _load_breaker(unit_of_work, channel, "").event
    return event.probes if isinstance(event, ev.OpenBreakerEvent) else 0


def record_probe(unit_of_work: UnitOfWork, channel: str, destination: str, cooldown_ms: int) -> None:
    """Record a probe of an open breaker. The version check on its stream lets only one worker probe."""
    breaker = _load_breaker(unit_of_work, channel, destination)
    if isinstance(breaker.event, ev.OpenBreakerEvent):
        unit_of_work.append_event(breaker, flow_control.probe_breaker(breaker.event, unit_of_work.now_ms, cooldown_ms))


def open_breaker(
    unit_of_work: UnitOfWork, channel: str, destination: str, tenant: str | None, cooldown_ms: int
) -> None:
    breaker = _load_breaker(unit_of_work, channel, destination)
    if flow_control.get_next_probe_time(breaker) is None:
        event = flow_control.open_breaker(channel, destination, tenant, unit_of_work.now_ms, cooldown_ms)
        unit_of_work.append_event(breaker, event)


def close_probed_breakers(
    unit_of_work: UnitOfWork, channel: str, destination: str, kind: OutcomeKind, party: Party | None
) -> None:
    """Close the breakers that a probe's outcome does not blame. A fault of the channel proves no destination."""
    is_failure = kind in flow_control.BREAKER_FAILURE_OUTCOMES or kind is OutcomeKind.RATE_LIMITED
    blamed_destination = flow_control.get_blamed_breaker(party, destination) if is_failure else None
    if blamed_destination == "":
        return
    for probed_destination in ("", destination) if destination and blamed_destination is None else ("",):
        breaker = _load_breaker(unit_of_work, channel, probed_destination)
        if isinstance(breaker.event, ev.BreakerProbed):
            unit_of_work.append_event(breaker, flow_control.close_breaker(breaker.event, "recovered"))


def _load_breaker(unit_of_work: UnitOfWork, channel: str, destination: str) -> LastEventAggregate:
    stream_id = get_breaker_stream_id(unit_of_work.store.id_factory, channel, destination)
    return unit_of_work.load_aggregate(LastEventAggregate, stream_id)


class FlowControlCache:
    """Keeps the streams of unpaused channels and closed breakers between dispatch cycles.

    They rarely change. If one has, an append that depends on it conflicts, and the next run finds the cache empty.
    """

    def __init__(self) -> None:
        self._committed: dict[bytes, Aggregate] = {}
        self._current: dict[bytes, Aggregate] = {}
        self._untracked: list[LastEventAggregate] = []

    def begin_run(self, unit_of_work: UnitOfWork) -> None:
        self._current, self._committed, self._untracked = self._committed, {}, []
        unit_of_work.cached_aggregates = self._current

    def read_open_breakers(
        self, unit_of_work: UnitOfWork, breakers: Iterable[tuple[str, str]]
    ) -> dict[tuple[str, str], ev.OpenBreakerEvent]:
        """Return the last event of each open (channel, destination), without making the commit depend on any."""
        store, streams = unit_of_work.store, self._current
        stream_ids = {breaker: get_breaker_stream_id(store.id_factory, *breaker) for breaker in breakers}
        if missing_ids := [id for id in stream_ids.values() if id not in streams]:
            streams.update((stream.id, stream) for stream in unit_of_work.list_tracked(LastEventAggregate))
            loaded = store.repository.get_many(LastEventAggregate, [id for id in missing_ids if id not in streams])
            streams.update(loaded)
            self._untracked += loaded.values()
        last_events = ((breaker, getattr(streams[id], "event", None)) for breaker, id in stream_ids.items())
        return {breaker: event for breaker, event in last_events if isinstance(event, ev.OpenBreakerEvent)}

    def commit_run(self, unit_of_work: UnitOfWork) -> None:
        streams = self._current if len(self._current) < _MAX_CACHED_STREAMS else {}
        for stream in (*self._untracked, *unit_of_work.list_tracked(LastEventAggregate)):
            if flow_control.is_paused(stream) or flow_control.get_next_probe_time(stream) is not None:
                streams.pop(stream.id, None)
            else:
                streams[stream.id] = stream
        self._committed = streams
