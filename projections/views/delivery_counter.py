"""Counts any event of one delivery, by replaying its stream. `StatsAccumulator` shortcuts the plain successes.

A count that a later event disproves is subtracted from the minute in which it was added: an attempt whose claim is
released, or a failure that a late receipt overturns. A manual retry or a discard disproves nothing.
"""

from typing import NamedTuple

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.domain.recorded_event import RecordedEvent

UNKNOWN_PARTY = "unknown"
_UNUSED_FALLBACK_CAUSES = ("not-needed", "chain-ended")
_RETRYABLE_CAUSES = ("attempts-exhausted", "uncertain", "expired", "timed-out")


class Increment(NamedTuple):
    """`measure` is a column of `throughput_counters` or a measure of `event_counters`."""

    time_ms: int
    measure: str
    amount: int = 1
    total_ms: int = 0

    def negate_amounts(self) -> Increment:
        return self._replace(amount=-self.amount, total_ms=-self.total_ms)


class DeliveryCounter:
    def __init__(self, delivery_id: bytes) -> None:
        self._delivery = Delivery(delivery_id)
        self._last_start: list[Increment] = []
        self._results: set[str] = set()
        self._counted_results: dict[str, Increment] = {}

    def count_event(self, recorded: RecordedEvent) -> list[Increment]:
        """Apply the next event of the stream, and return its increments."""
        generation = self._delivery.generation
        recorded.mutate(self._delivery)
        increments = self._count_activity(recorded.event, recorded.recorded_at_ms)
        # A fallback step that resumes has not ended, so its results are subtracted.
        if isinstance(recorded.event, ev.RetryAuthorized):
            unrecovered = self._counted_results.get("unrecovered")
            if unrecovered and generation == self._delivery.generation:
                increments.append(unrecovered.negate_amounts())
            self._counted_results.clear()
        return increments + self._count_results(recorded.event, recorded.recorded_at_ms)

    def _count_activity(self, event: ev.Event, time_ms: int) -> list[Increment]:
        """The measure "left-cohort" means that the delivery is no longer waiting for a retry."""
        delivery, measures = self._delivery, []
        match event:
            case ev.IntentRecorded():
                measures = ["recorded"]
            case ev.AttemptStarted():
                is_retry = len(delivery.current_attempts) > 1
                measures = ["attempts", *["left-cohort"] * is_retry, *["risky_resends"] * event.may_duplicate]
                wait_ms = time_ms - max(event.scheduled_at, delivery.recorded_at)
                self._last_start = [Increment(time_ms, measure) for measure in measures]
                self._last_start.append(Increment(time_ms, "waited_ms", wait_ms))
                return [*self._last_start, Increment(time_ms, "longest_wait_ms", wait_ms)]
            case ev.AttemptReleased():
                return [increment.negate_amounts() for increment in self._last_start]
            case ev.SinkAccepted() if event.source == "reply":
                measures = [_get_outcome_measure(event.attempt, "duplicate" if event.duplicate else "accepted")]
            case ev.AttemptFailed() | ev.AttemptUncertain():
                attempt = delivery.get_attempt(event.attempt)
                party_measure = f"party:{attempt.party or UNKNOWN_PARTY}"
                measures = [_get_outcome_measure(event.attempt, str(attempt.outcome)), party_measure]
            case ev.RetryScheduled():
                measures = ["retries"]
            case ev.FallbackStarted() if delivery.current_attempts:
                return [Increment(time_ms, "left-cohort", -1)]
            case ev.Expired() if delivery.current_attempts:
                measures = ["left-cohort"]
        return [Increment(time_ms, measure) for measure in measures]

    def _count_results(self, event: ev.Event, time_ms: int) -> list[Increment]:
        """Return the increments that make the counted results agree with the delivery's status."""
        results, counted = _list_results(self._delivery), self._counted_results
        if results == self._results:
            return []
        self._results = results
        disproved = set() if isinstance(event, ev.Cancelled) else counted.keys() - results
        increments = [counted.pop(result).negate_amounts() for result in disproved]
        for result in results - counted.keys():
            if result == "delivered" and isinstance(event, ev.ReceiptRecorded):
                counted[result] = count_latency(self._delivery, event, time_ms)
            else:
                counted[result] = Increment(time_ms, result)
            increments.append(counted[result])
        return increments


def count_latency(delivery: Delivery, receipt: ev.ReceiptRecorded, recorded_at_ms: int) -> Increment:
    """Return the increment for a confirmed delivery, in a logarithmic histogram with two bins for each power of two."""
    delivered_at_ms = min(receipt.occurred_at or recorded_at_ms, recorded_at_ms)
    latency_ms = max(0, delivered_at_ms - max(delivery.recorded_at, delivery.intent.send_at or 0))
    return Increment(recorded_at_ms, f"latency:{(latency_ms * latency_ms).bit_length():03}", 1, latency_ms)


def _list_results(delivery: Delivery) -> set[str]:
    """Return the measures that describe the state of the delivery's current generation."""
    status, cause, results = delivery.status, delivery.cause, set()
    attempt_count = sum(attempt.generation == delivery.generation for attempt in delivery.attempts)
    if delivery.accepted:
        results.update(["sent", "recovered"] if attempt_count > 1 else ["sent"])
    if delivery.bounce_cause:
        results.add("ended:cancelled:requested" if delivery.bounce_discarded else f"ended:bounced:{cause}")
    elif cause and cause not in _UNUSED_FALLBACK_CAUSES:
        results.add("ended:expired" if cause == "expired" else f"ended:{status}:{cause}")
        needed_retry = attempt_count > 1 or (attempt_count and cause in _RETRYABLE_CAUSES)
        if needed_retry and status in (Status.FAILED, Status.EXPIRED):
            results.add("unrecovered")
    if delivery.delivered and not delivery.bounce_cause:
        results.add("delivered")
    return results


def _get_outcome_measure(attempt_number: int | None, outcome: str) -> str:
    if attempt_number == 1:
        return "first_accepted" if outcome == "accepted" else f"first:{outcome}"
    return f"later:{outcome}"
