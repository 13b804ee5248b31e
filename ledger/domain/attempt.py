"""The state of one attempt of a delivery."""

from dataclasses import dataclass

from sendbook.ledger.domain.outcome import OutcomeKind, Party


@dataclass(slots=True)
class Attempt:
    """One call to a channel for a delivery. Times are milliseconds since the Unix epoch.

    Attributes:
        number: Starts at 1, and continues across manual retries.
        generation: The delivery's generation when the attempt started.
        scheduled_at: When the attempt was due.
        started_at: When the attempt was claimed.
        may_duplicate: The attempt may have given the recipient a second copy.
        probe: The attempt tested an open circuit breaker.
        outcome: None while the attempt is in flight.
        is_reported: Its own worker reported the result. False if the outcome comes from an expired lease.
        ended_at: When the channel returned, or when the lease's expiry was recorded.
        party: The party at fault, or None if the attempt did not fail or the party is unknown.
        code: The channel's result code.
        provider_id: The provider's ID for the message.
        retry_after_ms: The minimum delay that the provider requested.
        lookup_count: The number of lookups of this attempt.
        is_lookup_finished: A lookup gave a definite result, or the limit of lookups was reached.
    """

    number: int
    generation: int
    scheduled_at: int
    started_at: int
    may_duplicate: bool
    probe: bool
    outcome: OutcomeKind | None = None
    is_reported: bool = False
    ended_at: int | None = None
    party: Party | None = None
    code: str | None = None
    provider_id: str | None = None
    retry_after_ms: int | None = None
    lookup_count: int = 0
    is_lookup_finished: bool = False
