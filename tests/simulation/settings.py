"""The simulated channels, one for each way that a provider can handle a duplicate, and the sizes of a run."""

from typing import NamedTuple, override

from sendbook import Breaker, Retry
from sendbook.channels import FunctionChannel

LEASE_MS = 30_000
MAX_CLOCK_SETBACK_MS = 5_000
MAX_ATTEMPTS = 4
MAX_RETRY_DELAY_MS = 60_000
# Rebuilding the views of a longer log would take most of a run's time.
MAX_REBUILD_EVENTS = 5_000
# Inside an incident, the workers run once in each round. A healthy delivery may wait for fewer than MAX_WAIT_ROUNDS.
ROUND_MS = 3_000
MAX_WAIT_ROUNDS = 7
MAX_STEP_BUDGET_MS = 3_600_000
STEP_TIMEOUT_MS = 10_000
TENANTS = (None, "acme", "globex")
CATEGORIES = (None, "news", "billing")
CONFIG = {"worker": {"lease": f"{LEASE_MS}ms"}}


class _CustomerUrlChannel(FunctionChannel):
    @override
    def destination(self, to):
        return to


def _make_channel(max_resends=1, channel_class=FunctionChannel, **settings):
    """Return a channel whose functions are never called, because the simulated workers call the sink directly."""
    retry = Retry(
        max_attempts=MAX_ATTEMPTS,
        base="2s",
        cap="30s",
        max_hint=f"{MAX_RETRY_DELAY_MS}ms",
        expire_after="6h",
        max_uncertain_resends=max_resends,
    )
    return channel_class(function=id, retry=retry, **{"breaker": Breaker(failures=0), **settings})


_BREAKER = Breaker(failures=4, cooldown="10s")
URL_CHANNEL = "customer-url"
SLOW_CHANNEL = "slow"
CHANNELS = frozendict(
    {
        "plain": _make_channel(confirms=True, settles_in="5s", medium="email", breaker=_BREAKER),
        "at-most-once": _make_channel(max_resends=0, rate_limit=25, medium="sms", suppression_group="numbers"),
        "searchable": _make_channel(
            max_resends=2, lookup_function=id, settles_in="2s", medium="sms", suppression_group="numbers"
        ),
        "deduplicating": _make_channel(deduplicates_for="30d", confirms=True, medium="email"),
        "expiring-keys": _make_channel(deduplicates_for="1m", medium="sms"),
        "webhook": _make_channel(expects_repeats=True, breaker=_BREAKER),
        URL_CHANNEL: _make_channel(
            channel_class=_CustomerUrlChannel, expects_repeats=True, breaker=_BREAKER, concurrency=8
        ),
        SLOW_CHANNEL: _make_channel(medium="push", concurrency=4),
    }
)
# Only incidents send on SLOW_CHANNEL, so that they control its load.
SHARED_CHANNEL_NAMES = tuple(name for name in CHANNELS if name != SLOW_CHANNEL)


class Scale(NamedTuple):
    name: str
    delivery_count: int
    """The number of deliveries to record under random faults. Incidents add their own."""
    batch_size: int
    """The maximum size of one send, and a worker's slot count on most channels."""
    failure_rate: float
    """The fraction of requests that fail."""
    complex_fraction: float
    """The fraction of notifications with an ordering key, several targets, a time or a shared recipient."""
    incident_count: int

    def get_slot_count(self, channel):
        return CHANNELS[channel].concurrency if channel in (URL_CHANNEL, SLOW_CHANNEL) else self.batch_size


SMALL = Scale("small", delivery_count=150, batch_size=4, failure_rate=0.45, complex_fraction=0.6, incident_count=1)
MEDIUM = Scale("medium", delivery_count=2_500, batch_size=60, failure_rate=0.2, complex_fraction=0.2, incident_count=3)
LARGE = Scale(
    "large", delivery_count=25_000, batch_size=1000, failure_rate=0.03, complex_fraction=0.01, incident_count=2
)
