"""The rules for attempts: whether one may start, which event records its result, and which event follows."""

from collections.abc import Callable
from functools import lru_cache

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.attempt import Attempt
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.duplicates import can_duplicate, exceeds_deduplication_window, has_resend_budget
from sendbook.ledger.domain.lifecycle import DECIDING, WAITING
from sendbook.ledger.domain.outcome import (
    ACCEPTED_OUTCOMES,
    DEAD_LETTER_OUTCOMES,
    Outcome,
    OutcomeKind,
    clean_code,
    clean_text,
)
from sendbook.ledger.domain.retry import Promises

LEASE_EXPIRED = "lease-expired"
MAX_LOOKUPS = 5
MAX_PROVIDER_ID_CHARS = 256
# If the backoff would pass the expiry, a last attempt is due between once and twice this long before it.
LAST_ATTEMPT_MARGIN_MS = 15_000
_ACKNOWLEDGED = ev.Acknowledged()

# Returns a random number from 0 to 1.
Jitter = Callable[[], float]


# These events are usually equal across a batch. A shared instance is constructed and encoded only once.
@lru_cache(maxsize=256)
def _get_first_attempt_event(scheduled_at: int) -> ev.AttemptStarted:
    return ev.AttemptStarted(attempt=1, scheduled_at=scheduled_at)


@lru_cache(maxsize=256)
def _get_first_acceptance_event(duration_ms: int) -> ev.SinkAccepted:
    return ev.SinkAccepted(attempt=1, took_ms=duration_ms)


def start_attempt(
    delivery: Delivery, now_ms: int, capabilities: Promises, suppression_source: str | None, probe: bool = False
) -> ev.Event:
    """Return AttemptStarted for the attempt that is due. Raise IllegalTransition if none is due.

    Return a terminal event instead if the delivery has expired, if `suppression_source` is set, or if the attempt could
    cause a duplicate and the resend budget is exhausted. `probe` marks the test attempt of an open breaker.
    """
    if delivery.phase is not WAITING or now_ms < delivery.due_at:
        raise delivery.build_transition_error("no attempt is due")
    if now_ms >= delivery.expires_at:
        return expire_delivery(delivery)
    if suppression_source:
        return ev.Suppressed(cause=suppression_source, may_have_arrived=delivery.may_have_arrived)
    attempt_number = len(delivery.attempts) + 1
    if attempt_number == 1 and not probe and not delivery.restore:
        return _get_first_attempt_event(delivery.due_at)
    may_duplicate = can_duplicate(delivery, now_ms, capabilities)
    if may_duplicate and not has_resend_budget(delivery, capabilities):
        return build_dead_letter(delivery, "uncertain")
    return ev.AttemptStarted(
        attempt=attempt_number, scheduled_at=delivery.due_at, may_duplicate=may_duplicate, probe=probe
    )


def release_attempt(delivery: Delivery, attempt_number: int, release_count: int) -> ev.AttemptReleased | None:
    """Return the event for a claim that was never sent, or None if its attempt is no longer in flight.

    `release_count` is the delivery's at the time of the claim. It keeps a repeated release from ending a later claim,
    which has the same `attempt_number`.
    """
    attempt = delivery.in_flight
    is_current = attempt and attempt.number == attempt_number and delivery.release_count == release_count
    return ev.AttemptReleased(attempt=attempt_number) if is_current else None


def expire_delivery(delivery: Delivery) -> ev.Expired:
    return ev.Expired(may_have_arrived=delivery.may_have_arrived)


def time_out_step(delivery: Delivery, retry_at: int | None = None) -> ev.Expired:
    """Return the event that ends a fallback step at its time budget. `retry_at` preserves its backoff."""
    return ev.Expired(cause="timed-out", may_have_arrived=delivery.may_have_arrived, retry_at=retry_at)


def record_result(
    delivery: Delivery, attempt_number: int, outcome: Outcome, duration_ms: int, now_ms: int, capabilities: Promises
) -> ev.Event | None:
    """Return the event that records `outcome` for `attempt_number`, or None if that attempt is already reported.

    A late result is recorded as evidence for its own attempt, and never for a later one.
    """
    attempt = delivery.get_attempt(attempt_number)
    if attempt.is_reported:
        return None
    has_retried = len(delivery.attempts) > 1 or delivery.restore is not None
    is_bare_first_result = outcome.code is None and outcome.provider_id is None and not has_retried
    if is_bare_first_result and outcome.kind is OutcomeKind.ACCEPTED and attempt.generation == 1:
        return _get_first_acceptance_event(duration_ms)
    code = clean_code(outcome.code)
    provider_id = clean_text(outcome.provider_id, MAX_PROVIDER_ID_CHARS)
    exceeds_window = has_retried and exceeds_deduplication_window(delivery, attempt, now_ms, capabilities)
    if outcome.kind in ACCEPTED_OUTCOMES:
        duplicate = outcome.kind is OutcomeKind.DUPLICATE
        return ev.SinkAccepted(
            attempt=attempt_number,
            took_ms=duration_ms,
            duplicate=duplicate,
            may_duplicate=exceeds_window and not duplicate,
            code=code,
            provider_id=provider_id,
            edition=attempt.generation,
        )
    retry_after_ms = delivery.intent.retry.clamp_retry_after_ms(outcome.retry_after)
    if outcome.kind is OutcomeKind.UNCERTAIN:
        return ev.AttemptUncertain(
            attempt=attempt_number,
            review_at=now_ms + capabilities.settles_in_ms,
            may_duplicate=exceeds_window,
            took_ms=duration_ms,
            code=code,
            provider_id=provider_id,
            hint_ms=retry_after_ms,
            party=outcome.party,
        )
    return ev.AttemptFailed(
        attempt=attempt_number,
        outcome=outcome.kind,
        took_ms=duration_ms,
        code=code,
        provider_id=provider_id,
        hint_ms=retry_after_ms,
        party=outcome.party,
    )


def expire_lease(delivery: Delivery, now_ms: int, capabilities: Promises) -> ev.AttemptUncertain:
    """Return AttemptUncertain for the attempt in flight. It is not a failure, since the sink may have the message."""
    if (attempt := delivery.in_flight) is None:
        raise delivery.build_transition_error("no attempt is in flight")
    review_at = max(now_ms, attempt.started_at + capabilities.settles_in_ms)
    exceeds_window = exceeds_deduplication_window(delivery, attempt, now_ms, capabilities)
    return ev.AttemptUncertain(
        attempt=attempt.number, review_at=review_at, may_duplicate=exceeds_window, code=LEASE_EXPIRED
    )


def needs_lookup(delivery: Delivery, capabilities: Promises) -> bool:
    """Return True if the last attempt is uncertain and the provider is still to be queried about it."""
    if not capabilities.looks_up or delivery.phase is not DECIDING or delivery.accepted:
        return False
    last_attempt = delivery.attempts[-1]
    return last_attempt.outcome is OutcomeKind.UNCERTAIN and not last_attempt.is_lookup_finished


def record_lookup(
    delivery: Delivery, attempt_number: int, outcome: Outcome | None, now_ms: int, jitter: Jitter
) -> list[ev.Event]:
    """Return the events that record a lookup of `attempt_number`. `outcome` is None if the message was not found.

    A hit proves acceptance, and a miss proves nothing. A failed lookup is retried, up to MAX_LOOKUPS in total.
    """
    attempt = delivery.get_attempt(attempt_number)
    if attempt.is_lookup_finished:
        return []
    if outcome is None:
        return [ev.LookupRecorded(attempt=attempt_number, result="not-found")]
    if outcome.kind in ACCEPTED_OUTCOMES:
        provider_id = clean_text(outcome.provider_id, MAX_PROVIDER_ID_CHARS)
        acceptance = ev.SinkAccepted(
            attempt=attempt_number, source="lookup", provider_id=provider_id, edition=attempt.generation
        )
        return [ev.LookupRecorded(attempt=attempt_number, result="found"), acceptance]
    lookup_count = attempt.lookup_count + 1
    next_lookup_at = None
    if lookup_count < MAX_LOOKUPS:
        next_lookup_at = now_ms + delivery.intent.retry.compute_backoff_ms(lookup_count, jitter())
    code = clean_code(outcome.code)
    return [ev.LookupRecorded(attempt=attempt_number, result="failed", code=code, again_at=next_lookup_at)]


def acknowledge_delivery(delivery: Delivery) -> ev.Acknowledged | None:
    """Return Acknowledged if the delivery is open, the sink has the message and no attempt is in flight."""
    if not delivery.accepted or delivery.phase not in (DECIDING, WAITING):
        return None
    if delivery.attempts and delivery.attempts[-1].outcome is OutcomeKind.DUPLICATE:
        return ev.Acknowledged(result="duplicate")
    return _ACKNOWLEDGED


def decide_next_event(delivery: Delivery, now_ms: int, capabilities: Promises, jitter: Jitter) -> ev.Event | None:
    """Return the retry or terminal event that follows the last attempt's result.

    Return None if there is nothing to decide yet, as when an uncertain attempt awaits a lookup or a receipt.
    """
    if delivery.accepted:
        return acknowledge_delivery(delivery)
    if delivery.phase not in (DECIDING, WAITING) or not delivery.current_attempts:
        return None
    last_attempt = delivery.attempts[-1]
    match last_attempt.outcome:
        case OutcomeKind() as outcome if outcome in DEAD_LETTER_OUTCOMES:
            return build_dead_letter(delivery, outcome.value)
        case OutcomeKind.OPTED_OUT | OutcomeKind.POLICY:
            return ev.Suppressed(cause=last_attempt.outcome.value, may_have_arrived=delivery.may_have_arrived)
        case _ if delivery.phase is WAITING:
            # A late result overrides a scheduled retry only if it is terminal, or if it lets the step time out.
            return time_out_step(delivery) if _exceeds_time_budget(delivery, max(now_ms, delivery.due_at)) else None
        case OutcomeKind.UNCERTAIN if now_ms < delivery.due_at or needs_lookup(delivery, capabilities):
            return None
    if len(delivery.current_attempts) >= delivery.intent.retry.max_attempts:
        return build_dead_letter(delivery, "attempts-exhausted")
    due_at = _compute_retry_time(delivery, last_attempt, now_ms, jitter)
    if can_duplicate(delivery, due_at, capabilities) and not has_resend_budget(delivery, capabilities):
        return build_dead_letter(delivery, "uncertain")
    if due_at >= delivery.expires_at:
        return expire_delivery(delivery)
    if _exceeds_time_budget(delivery, due_at):
        return time_out_step(delivery, retry_at=due_at)
    return ev.RetryScheduled(due_at=due_at)


def _exceeds_time_budget(delivery: Delivery, start_at_ms: int) -> bool:
    fallback_at = delivery.fallback_at
    return fallback_at is not None and start_at_ms >= fallback_at


def _compute_retry_time(delivery: Delivery, last_attempt: Attempt, now_ms: int, jitter: Jitter) -> int:
    """Return when the next attempt is due. The backoff is shortened if that leaves time for one before the expiry."""
    if not last_attempt.is_reported:
        return now_ms  # The delivery already waited for the lease to expire, and the sink reported no failure.
    profile, retry_after_ms = delivery.intent.retry, last_attempt.retry_after_ms or 0
    due_at = now_ms + max(profile.compute_backoff_ms(len(delivery.current_attempts), jitter()), retry_after_ms)
    if due_at < delivery.expires_at:
        return due_at
    last_due_at = delivery.expires_at - round(LAST_ATTEMPT_MARGIN_MS * (1 + jitter()))
    return last_due_at if last_due_at >= now_ms + max(profile.base_ms, retry_after_ms) else due_at


def build_dead_letter(delivery: Delivery, cause: str) -> ev.DeadLettered:
    """Return DeadLettered with `cause` and the result of every attempt that was not accepted."""
    errors = [(a.number, a.outcome, a.code) for a in delivery.attempts if a.outcome not in ACCEPTED_OUTCOMES]
    return ev.DeadLettered.model_validate(
        {"cause": cause, "errors": errors, "may_have_arrived": delivery.may_have_arrived}
    )
