"""The rules for resends that could give the recipient a second copy. A restore counts as an uncertain attempt."""

from sendbook.ledger.domain.attempt import Attempt
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.outcome import ACCEPTED_OUTCOMES, OutcomeKind
from sendbook.ledger.domain.retry import Promises


def can_duplicate(delivery: Delivery, start_at_ms: int, capabilities: Promises) -> bool:
    """Return True if an attempt that starts at `start_at_ms` could give the recipient a second copy."""
    uncertain = [attempt for attempt in delivery.attempts if attempt.outcome is OutcomeKind.UNCERTAIN]
    handoff_times = _list_handoff_times(delivery, uncertain, delivery.generation)
    window_ms = capabilities.deduplicates_for_ms
    return any(not window_ms or start_at_ms >= handoff_at + window_ms for handoff_at in handoff_times)


def exceeds_deduplication_window(delivery: Delivery, attempt: Attempt, now_ms: int, capabilities: Promises) -> bool:
    """Return True if `attempt`, though safe at its start, may have arrived after another attempt's window ended."""
    if attempt.may_duplicate or not capabilities.deduplicates_for_ms:
        return False
    outcomes = (None, OutcomeKind.UNCERTAIN, *ACCEPTED_OUTCOMES)
    others = [other for other in delivery.attempts if other is not attempt and other.outcome in outcomes]
    handoff_times = _list_handoff_times(delivery, others, attempt.generation)
    return any(now_ms >= handoff_at + capabilities.deduplicates_for_ms for handoff_at in handoff_times)


def has_resend_budget(delivery: Delivery, capabilities: Promises) -> bool:
    """Return True if `max_uncertain_resends` allows another attempt that could cause a duplicate."""
    budget = delivery.intent.retry.max_uncertain_resends
    uncertain = [attempt for attempt in delivery.current_attempts if attempt.outcome is OutcomeKind.UNCERTAIN]
    if not (uncertain or delivery.is_restore_unresolved) or (capabilities.expects_repeats and budget):
        return True  # If nothing current is uncertain, an operator accepted the risk by retrying.
    resends = uncertain if delivery.is_restore_unresolved else uncertain[1:]
    return sum(attempt.may_duplicate for attempt in resends) < budget


def _list_handoff_times(delivery: Delivery, attempts: list[Attempt], generation: int) -> list[int]:
    """Return the earliest times at which `attempts`, or the original of a restored ledger, sent `generation`."""
    handoff_times = [attempt.started_at for attempt in attempts if attempt.generation == generation]
    if delivery.restore and delivery.restore.generation == generation:
        handoff_times.append(delivery.restore.since)
    return handoff_times
