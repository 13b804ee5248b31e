"""Counts one worker's consecutive failures for each circuit breaker, by the party at fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.dispatch.claim import Claim
from sendbook.commands.dispatch.record_results import WORKER_STOPPED, AttemptResult
from sendbook.ledger.domain.addresses import normalize_address
from sendbook.ledger.domain.flow_control import BREAKER_FAILURE_OUTCOMES, get_blamed_breaker
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind, resolve_party

_MAX_TRACKED_BREAKERS = 10_000


class TrippedBreaker(NamedTuple):
    channel: str
    destination: str
    tenant: str | None


@dataclass(slots=True)
class _FailureStreak:
    subjects: set[str | bytes] = field(default_factory=set)
    """The distinct recipients or deliveries, so that the retries of a few that always fail cannot open a breaker."""
    first_scope: str | None = None
    """The tenant of the first failure at a destination or, if it has none, that destination."""
    is_confined: bool = True
    """True while all the failures are at destinations in `first_scope`."""


class ConsecutiveFailureCounter:
    def __init__(self, policies: ChannelPolicies) -> None:
        self._policies = policies
        self._streaks: dict[tuple[str, str], _FailureStreak] = {}

    def observe_results(self, results: Sequence[AttemptResult]) -> list[TrippedBreaker]:
        """Return each breaker whose count `results` bring to the channel's `breaker_failures`."""
        tripped = []
        for claim, outcome, _ in results:
            if outcome is None:
                continue
            if outcome.kind in BREAKER_FAILURE_OUTCOMES:
                if outcome.code != WORKER_STOPPED and (breaker := self._count_failure(claim, outcome)):
                    tripped.append(breaker)
            elif self._streaks and outcome.kind is not OutcomeKind.RATE_LIMITED:
                self._reset_streaks(claim)
        return tripped

    def _reset_streaks(self, claim: Claim) -> None:
        for destination in ("", claim.destination):
            self._streaks.pop((claim.message.channel, destination), None)

    def _count_failure(self, claim: Claim, outcome: Outcome) -> TrippedBreaker | None:
        message, party = claim.message, resolve_party(outcome.kind, outcome.party, bool(claim.destination))
        destination, policy = get_blamed_breaker(party, claim.destination), self._policies.get(message.channel)
        if destination is None:
            self._reset_streaks(claim)  # The provider has answered, so it is up.
            return None
        if policy is None or not policy.breaker_failures:
            return None
        key = (message.channel, destination)
        if key not in self._streaks and len(self._streaks) >= _MAX_TRACKED_BREAKERS:
            del self._streaks[next(iter(self._streaks))]
        streak = self._streaks.setdefault(key, _FailureStreak())
        if len(streak.subjects) < policy.breaker_failures:
            is_by_recipient = party != "destination" and policy.uses_address
            subject = normalize_address(message.to) if is_by_recipient and message.to else claim.id
            streak.subjects.add(subject if destination else outcome.breaker_key or subject)
        if destination == claim.destination:
            streak.is_confined = False
        else:
            # The channel is blamed at a destination, but one customer may be the cause, as with a revoked grant.
            scope = message.tenant or claim.destination
            streak.first_scope = streak.first_scope or scope
            streak.is_confined &= scope == streak.first_scope
        if streak.is_confined or len(streak.subjects) < policy.breaker_failures:
            return None
        # Reset the count now, since the probe that closes the breaker may be another worker's.
        del self._streaks[key]
        return TrippedBreaker(message.channel, destination, message.tenant if destination else None)
