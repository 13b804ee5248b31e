"""Faults that are confined to one message, recipient, destination, tenant or channel."""

from typing import NamedTuple

from sendbook import Outcome
from tests.simulation.settings import CHANNELS, URL_CHANNEL

# A custom channel may name no party, so each kind also has an outcome without one.
_OUTCOMES = frozendict(
    {
        "outage": (Outcome.transient("503"), Outcome.transient("503", party="channel"), Outcome.channel_fault("401")),
        "full mailbox": (Outcome.transient("452"), Outcome.transient("452", party="recipient")),
        "missing path": (Outcome.channel_fault("404"), Outcome.transient("404", party="destination")),
        "hang": (Outcome.uncertain("timeout"),),
    }
)


class Fault(NamedTuple):
    """A fault of `channel`, narrowed by whichever of `addresses`, `tenant` and `key` is set.

    The sink answers the requests that it affects with `outcome`, if that is set.
    """

    kind: str
    channel: str
    addresses: frozenset[str] | None = None
    tenant: str | None = None
    key: str | None = None
    outcome: Outcome | None = None

    @property
    def latency_ms(self):
        return round(CHANNELS[self.channel].timeout.total_seconds() * 1000) if self.kind == "hang" else 0

    def affects_delivery(self, channel, to, tenant, key):
        is_addressed = self.addresses is None or to in self.addresses
        return channel == self.channel and is_addressed and self.tenant in (None, tenant) and self.key in (None, key)

    def affects_message(self, message):
        return self.affects_delivery(message.channel, message.to, message.tenant, message.key)


def build_fault(random, kind, channel, **scope):
    return Fault(kind, channel, outcome=random.choice(_OUTCOMES[kind]) if kind in _OUTCOMES else None, **scope)


def choose_sink_fault(random, notifications):
    """Return a fault of the channel, the address or the message of one of `notifications`."""
    notification = random.choice(notifications)
    target = random.choice(notification.get("targets", [notification]))
    channel, sample = target["channel"], random.random()
    if sample < 0.5:
        return build_fault(random, "outage", channel)
    if sample < 0.6:
        return build_fault(random, "poison message", channel, key=notification["key"])
    kind = random.choice(("missing path", "hang")) if channel == URL_CHANNEL else "full mailbox"
    return build_fault(random, kind, channel, addresses=frozenset({target["to"]}))
