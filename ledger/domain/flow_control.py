"""Pauses, circuit breakers and worker availability, which delay a channel's deliveries without modifying them."""

from typing import Literal

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.domain.identity import IdFactory
from sendbook.ledger.domain.outcome import OutcomeKind, Party

ALL_CHANNELS = "*"
FIRST_PROBE_DELAY_MS = 1000
IDLE_BREAKER_MS = 3_600_000
"""A destination's breaker closes if its probe has been due for this long, with no delivery to probe it."""
# Rate limiting is normal provider behaviour, so it neither opens nor closes a breaker.
BREAKER_FAILURE_OUTCOMES = frozenset({OutcomeKind.TRANSIENT, OutcomeKind.CHANNEL_FAULT, OutcomeKind.UNCERTAIN})


# The digest labels below are stored data: changing one would change the IDs of existing streams.
def get_pause_stream_id(id_factory: IdFactory, channel: str) -> bytes:
    return id_factory.compute_digest("pause", channel)


def get_breaker_stream_id(id_factory: IdFactory, channel: str, destination: str) -> bytes:
    return id_factory.compute_digest("breaker", channel, destination)


def get_availability_stream_id(id_factory: IdFactory, channel: str) -> bytes:
    return id_factory.compute_digest("service", channel)


def is_paused(pause: LastEventAggregate) -> bool:
    return isinstance(pause.event, ev.ChannelPaused)


def is_unserved(availability: LastEventAggregate) -> bool:
    return isinstance(availability.event, ev.ChannelUnserved)


def get_next_probe_time(breaker: LastEventAggregate) -> int | None:
    """Return the time at which the open `breaker` allows one attempt, or None if it is closed."""
    return breaker.event.probe_at if isinstance(breaker.event, ev.OpenBreakerEvent) else None


def get_blamed_breaker(party: Party | None, destination: str) -> str | None:
    """Return the destination of the breaker that a failure of `party` concerns, "" for the channel's, or None.

    A channel without destinations is its own destination.
    """
    if party in ("message", "recipient"):
        return None
    return destination if party == "destination" else ""


def open_breaker(channel: str, destination: str, tenant: str | None, now_ms: int, cooldown_ms: int) -> ev.BreakerOpened:
    probe_at = now_ms + min(FIRST_PROBE_DELAY_MS, cooldown_ms)
    return ev.BreakerOpened(channel=channel, destination=destination, tenant=tenant, probe_at=probe_at)


def close_breaker(last_event: ev.OpenBreakerEvent, cause: Literal["recovered", "idle"]) -> ev.BreakerClosed:
    return ev.BreakerClosed(
        channel=last_event.channel, destination=last_event.destination, tenant=last_event.tenant, cause=cause
    )


def probe_breaker(last_event: ev.OpenBreakerEvent, now_ms: int, cooldown_ms: int) -> ev.BreakerProbed:
    """Return the event for a probe. Intervals start short, for fast recovery, and double up to `cooldown_ms`."""
    probe_count = last_event.probes + 1
    interval_ms = min(FIRST_PROBE_DELAY_MS << min(probe_count, 40), cooldown_ms)
    return ev.BreakerProbed(
        channel=last_event.channel,
        destination=last_event.destination,
        tenant=last_event.tenant,
        probe_at=now_ms + interval_ms,
        probes=probe_count,
    )
