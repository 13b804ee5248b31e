"""The results that the ledger returned to its callers, recorded as they received them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from sendbook.ledger.domain.identity import get_delivery_id


def list_delivery_ids(id, target_count):
    """Return the IDs of the deliveries of one notification, given its ID or that of any of them."""
    if target_count == 1:
        return [id]
    return [get_delivery_id(bytes.fromhex(id), index).hex() for index in range(target_count)]


class ObservedClaim(NamedTuple):
    to: str
    decided_at_ms: int
    head_before: int


@dataclass(slots=True)
class ObservedCall:
    """One call to the ledger. Unless `is_confirmed`, the call raised, and may or may not have taken effect.

    The ticks order the starts and ends of all calls. The heads are the log's last position before and after the call.
    """

    arguments: dict
    start_tick: int
    head_before: int
    end_tick: int = 0
    head_after: int = 0
    ended_at_ms: int = 0
    is_confirmed: bool = False
    result: Any = None

    def contains_position(self, position):
        return self.head_before < position <= self.head_after


class ObservedRound(NamedTuple):
    """A step of an incident, in which the workers ran until they had nothing to start."""

    time_ms: int
    head_before: int
    head_after: int
    faults: tuple
    rate_limited_channels: frozenset[str]


class ObservedCrash(NamedTuple):
    """The message with the key `poison_key` terminated a worker, which held claims for `lost_ids`."""

    poison_key: str
    head_position: int
    lost_ids: list[str]


class ObservedRenewal(NamedTuple):
    head_after: int
    lease_end_ms: int


class HistoryRecorder:
    def __init__(self):
        self.confirmed_ids = {}
        """The delivery IDs of each confirmed key."""
        self.logged_ids = []
        """The confirmed IDs, except those that were sent through the inbox and may not be in the log yet."""
        self.send_results = defaultdict(list)
        """The `duplicate` flag that each send of a key returned."""
        self.calls = defaultdict(list)
        """The ObservedCall objects, by the name of the command."""
        self.calls_by_actor = {}
        """The operator's calls. Each has its own actor, which identifies its events in the log."""
        self.incidents = []
        """A list of ObservedRound objects for each incident."""
        self.poison_crashes = []
        self.cancels = defaultdict(list)
        """The confirmed calls of `cancel` for one delivery, by its ID."""
        self.new_copy_requests = set()
        # These three are keyed by delivery ID and attempt number.
        self.claims = {}
        self.reported_outcomes = {}
        self.renewals = defaultdict(list)

    def is_in_incident(self, position):
        return any(rounds[0].head_before < position <= rounds[-1].head_after for rounds in self.incidents)

    def record_confirmation(self, notification, id, is_in_log=True):
        ids = list_delivery_ids(id, len(notification.get("targets", [notification])))
        if is_in_log and notification["key"] not in self.confirmed_ids:
            self.logged_ids += ids
        self.confirmed_ids[notification["key"]] = ids

    def record_claims(self, claims, head_before):
        for message in (claim.message for claim in claims if not claim.is_lookup):
            self.claims[message.id, message.attempt] = ObservedClaim(message.to, message.started_at_ms, head_before)

    def remove_claim(self, claim):
        """Remove a claim that is being released, because a later one will have the same attempt number."""
        if not claim.is_lookup:
            self.claims.pop((claim.message.id, claim.message.attempt))
            self.renewals.pop((claim.message.id, claim.message.attempt), None)

    def record_results(self, results):
        for claim, outcome, _ in results:
            if not (claim.is_lookup or claim.is_released):
                self.reported_outcomes[claim.message.id, claim.message.attempt] = outcome.kind

    def record_renewals(self, claims, renewal):
        for message in (claim.message for claim in claims if not (claim.is_lookup or claim.is_released)):
            self.renewals[message.id, message.attempt].append(renewal)
