"""Measures how many parties a channel's recent failures concern, so that an alert counts each party only once."""

from typing import NamedTuple

from sendbook.ledger.domain.outcome import OutcomeKind, Party, resolve_party
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.counters import Period, count_by_channel
from sendbook.projections.views.delivery_details import BOUNCED
from sendbook.projections.views.stats_accumulator import MINUTE_MS

_SAMPLE_SIZE = 500
_SELECT_SAMPLE = f"""SELECT f.first_position, f.party,
        (SELECT recipient FROM sendbook_deliveries d WHERE d.first_position = f.first_position),
        (SELECT tenant FROM sendbook_deliveries d WHERE d.first_position = f.first_position),
        (SELECT destination FROM sendbook_destinations r WHERE r.first_position = f.first_position)
    FROM sendbook_failures f WHERE channel = $1 AND outcome = $2 AND failed_at >= $3
    ORDER BY failed_at DESC LIMIT {_SAMPLE_SIZE}"""


class FailureSpread(NamedTuple):
    """A sample of `delivery_count` deliveries that failed with one outcome.

    `independent_count` failures concern the channel, a message, or distinct recipients with no party known. The rest
    concern `recipient_count` recipients and `destination_count` destinations, or repeat a recipient.
    """

    delivery_count: int
    independent_count: int
    recipient_count: int
    destination_count: int

    @property
    def party_count(self) -> int:
        return self.independent_count + self.recipient_count + self.destination_count

    def discount_failures(self, failure_count: int) -> float:
        """Return what remains of `failure_count` attempts if each recipient and destination counts once."""
        if not self.delivery_count:
            return failure_count
        failures_per_delivery = failure_count / self.delivery_count
        sample_scale = failures_per_delivery if self.delivery_count == _SAMPLE_SIZE else min(1, failures_per_delivery)
        individual_count = self.recipient_count + self.destination_count
        return self.independent_count * failures_per_delivery + individual_count * sample_scale


def sample_failure_spread(store: Store, channel: str, outcome: str, period: Period) -> FailureSpread:
    """Return the spread of the latest failures with `outcome`. A single recipient or destination counts as 0.

    The destinations of one tenant count as one, if other tenants' successes show that the channel works.
    """
    rows = store.database.fetch_rows(_SELECT_SAMPLE, channel, outcome, period.start * MINUTE_MS)
    shared_count, destination_tenants = 0, set()
    keys_by_party: dict[Party | None, set[object]] = {"recipient": set(), "destination": set(), None: set()}
    for first_position, party, recipient, tenant, destination in rows:
        party = party if outcome == BOUNCED else resolve_party(OutcomeKind(outcome), party, bool(destination))
        if party == "destination" and not destination:
            party = "channel"  # A channel with a fixed URL is its own destination.
        elif party == "destination":
            destination_tenants.add(tenant)
        key = destination if party == "destination" else recipient
        if party in keys_by_party and (key is not None or party):
            keys_by_party[party].add((first_position,) if key is None else key)
        else:
            shared_count += 1
    if len(destination_tenants) == 1 and _has_sent_for_others(store, channel, destination_tenants.pop(), period):
        keys_by_party["destination"] = {keys_by_party["destination"].pop()}
    recipient_count, destination_count, unknown_count = map(len, keys_by_party.values())
    if not shared_count and len(set().union(*keys_by_party.values())) == 1:
        return FailureSpread(len(rows), 0, 0, 0)
    return FailureSpread(len(rows), shared_count + unknown_count, recipient_count, destination_count)


def _has_sent_for_others(store: Store, channel: str, tenant: str | None, period: Period) -> bool:
    if tenant is None:
        return False
    total_count, own_count = (
        count_by_channel(store, period, channel, name)[channel].counts["sent"] for name in (None, tenant)
    )
    return total_count > own_count
