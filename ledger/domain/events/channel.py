"""The events about a channel: pauses, worker availability, circuit breakers and alerts."""

from typing import Literal

from sendbook.ledger.domain.events.base import Event, Intervention


class ChannelEvent(Event):
    """The base class of events about a channel."""

    channel: str


class ChannelPaused(ChannelEvent, Intervention):
    """The channel was paused, so no attempt starts on it. The name "*" means all channels."""

    type = "channel-paused"
    moved: bool = False  # The ledger was moved to another database, so this pause cannot be lifted.
    restored: bool = False  # The ledger is a copy, and its open work was marked as possibly sent.


class ChannelResumed(ChannelEvent, Intervention):
    """The channel's pause was lifted."""

    type = "channel-resumed"


class ChannelUnserved(ChannelEvent):
    """Deliveries are due on a channel that no running worker or external sender serves."""

    type = "channel-unserved"


class ChannelServed(ChannelEvent):
    """A worker or external sender now serves a channel that was unserved."""

    type = "channel-served"


class BreakerEvent(ChannelEvent):
    """The base class of circuit breaker events. `destination` is a digest, or "" for the whole channel."""

    destination: str = ""
    tenant: str | None = None  # The tenant of the destination.


class OpenBreakerEvent(BreakerEvent):
    """The base class of events that leave a breaker open until `probe_at`. `probes` is the probe count."""

    probe_at: int
    probes: int = 0


class BreakerOpened(OpenBreakerEvent):
    """Consecutive failures opened the circuit breaker."""

    type = "breaker-opened"


class BreakerProbed(OpenBreakerEvent):
    """The open circuit breaker allowed one probe attempt."""

    type = "breaker-probed"


class BreakerClosed(BreakerEvent):
    """The circuit breaker closed after a probe, or because its destination was `idle`, with nothing due to probe."""

    type = "breaker-closed"
    cause: Literal["recovered", "idle"] = "recovered"


class AlertRaised(ChannelEvent):
    """The condition named by `alert` became true on the channel. `text` describes it."""

    type = "alert-raised"
    alert: str
    text: str


class AlertCleared(ChannelEvent):
    """The condition named by `alert` is no longer true on the channel."""

    type = "alert-cleared"
    alert: str
