"""The delivery aggregate: which events it accepts, and how each changes its state."""

from collections.abc import Callable
from typing import Any, override

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.attempt import Attempt
from sendbook.ledger.domain.budget import compute_default_deadline
from sendbook.ledger.domain.delivery_state import STATUS_BY_TERMINAL_TYPE, DeliveryState, Restore, TerminalEvent
from sendbook.ledger.domain.lifecycle import (
    CLOSED,
    DECIDING,
    EVIDENCE_EVENT_TYPES,
    NEW,
    SENDING,
    STANDBY,
    TRANSITIONS,
    WAITING,
)
from sendbook.ledger.domain.outcome import OutcomeKind, resolve_party

# Attribute lookups on an enum class are slow, and this member is on the hot path.
_ACCEPTED = OutcomeKind.ACCEPTED


class Delivery(DeliveryState):
    """One notification for one target. `DeliveryState` describes its attributes."""

    __slots__ = ()

    @override
    def apply_event(self, event: ev.Event, recorded_at_ms: int, position: int) -> None:
        """Apply `event`, or raise IllegalTransition with the state unchanged if the rules do not allow it."""
        event_type = event.type
        next_phase = TRANSITIONS[self.phase].get(event_type)
        if next_phase is None and (event_type not in EVIDENCE_EVENT_TYPES or self.phase is NEW):
            raise self.build_transition_error(f"{event_type} can't follow")
        _APPLY_BY_EVENT_TYPE[event_type](self, event, recorded_at_ms, position)
        # A late result of an earlier attempt does not end the attempt in flight.
        if next_phase is not None and not (self.phase is SENDING and next_phase is DECIDING and self.in_flight):
            self.phase = STANDBY if self.phase is NEW and self.intent.fallback and self.intent.index else next_phase
        self.updated_at = recorded_at_ms

    def _apply_intent_recorded(self, event: ev.IntentRecorded, recorded_at_ms: int, position: int) -> None:
        self.intent = event
        self.recorded_at = recorded_at_ms
        self.due_at = event.send_at or recorded_at_ms
        self.expires_at = event.expires_at
        self.fixed_expiry = event.fixed_expiry
        self.destination = event.destination
        self.address_position = position
        if event.fallback and not event.index:
            self._set_step_deadline(event.step_deadline or self._infer_step_deadline())

    def _infer_step_deadline(self) -> int:
        """Return the deadline of a step whose event has none, as no event of format 1 does."""
        step_count = self.intent.targets - self.intent.index
        return compute_default_deadline(self.due_at, self.expires_at, step_count)

    def _set_step_deadline(self, step_deadline: int | None) -> None:
        self.step_deadline = step_deadline if step_deadline and step_deadline < self.expires_at else None
        self.is_step_extended = False

    def _apply_attempt_started(self, event: ev.AttemptStarted, recorded_at_ms: int, position: int) -> None:
        attempt_count = len(self.attempts)
        current_count = attempt_count - self.first_current_attempt_index
        is_exhausted = attempt_count and current_count >= self.intent.retry.max_attempts
        if self.accepted or event.attempt != attempt_count + 1 or is_exhausted:
            raise self.build_transition_error(f"attempt {event.attempt} is not allowed")
        self.in_flight = Attempt(
            event.attempt, self.generation, event.scheduled_at, recorded_at_ms, event.may_duplicate, event.probe
        )
        self.attempts.append(self.in_flight)

    def _apply_attempt_released(self, event: ev.AttemptReleased, recorded_at_ms: int, position: int) -> None:
        if self.in_flight is None or self.in_flight.number != event.attempt:
            raise self.build_transition_error(f"attempt {event.attempt} is not in flight")
        self.attempts.pop()
        self.in_flight = None
        self.release_count += 1

    def _end_attempt(
        self, event: ev.AttemptFailed | ev.AttemptUncertain | ev.SinkAccepted, outcome: OutcomeKind, recorded_at_ms: int
    ) -> Attempt:
        attempt = self.get_attempt(event.attempt)
        if attempt.is_reported:
            raise self.build_transition_error(f"attempt {attempt.number} already has its result")
        attempt.outcome, attempt.code, attempt.provider_id = outcome, event.code, event.provider_id
        attempt.is_reported = event.took_ms is not None
        attempt.ended_at = recorded_at_ms if event.took_ms is None else attempt.started_at + event.took_ms
        if attempt is self.in_flight:
            self.in_flight = None
        return attempt

    def _apply_attempt_failed(self, event: ev.AttemptFailed, recorded_at_ms: int, position: int) -> None:
        attempt = self._end_attempt(event, event.outcome, recorded_at_ms)
        attempt.retry_after_ms = event.hint_ms
        attempt.party = resolve_party(event.outcome, event.party, bool(self.destination))

    def _apply_attempt_uncertain(self, event: ev.AttemptUncertain, recorded_at_ms: int, position: int) -> None:
        attempt = self._end_attempt(event, OutcomeKind.UNCERTAIN, recorded_at_ms)
        attempt.retry_after_ms = event.hint_ms
        if attempt.is_reported:
            attempt.party = resolve_party(OutcomeKind.UNCERTAIN, event.party, bool(self.destination))
        attempt.may_duplicate |= event.may_duplicate
        if self.phase is SENDING and not self.in_flight:
            self.due_at = event.review_at

    def _apply_lookup_recorded(self, event: ev.LookupRecorded, recorded_at_ms: int, position: int) -> None:
        attempt = self.get_attempt(event.attempt)
        attempt.lookup_count += 1
        attempt.is_lookup_finished = event.again_at is None
        if event.again_at and self.phase is DECIDING:
            self.due_at = event.again_at

    def _apply_sink_accepted(self, event: ev.SinkAccepted, recorded_at_ms: int, position: int) -> None:
        if event.source == "reply":
            attempt = self._end_attempt(event, OutcomeKind.DUPLICATE if event.duplicate else _ACCEPTED, recorded_at_ms)
            attempt.may_duplicate |= event.may_duplicate
            attempt.party = None
        elif event.attempt and event.provider_id:
            self.get_attempt(event.attempt).provider_id = event.provider_id
        self.accepted |= event.edition == self.generation

    def _apply_receipt_recorded(self, event: ev.ReceiptRecorded, recorded_at_ms: int, position: int) -> None:
        self.receipts[event.identity] = event
        self.recipient_refused |= event.kind in ("complained", "opted-out")
        if event.edition == self.generation:
            self.delivered |= event.kind == "delivered"
            if event.kind == "bounced":
                causes = (event.cause or "undeliverable", self.bounce_cause or "undeliverable")
                # A fixed precedence makes the cause independent of the order of the bounces.
                self.bounce_cause = min(causes, key=lambda cause: (cause != "invalid-address", cause))

    def _apply_retry_scheduled(self, event: ev.RetryScheduled, recorded_at_ms: int, position: int) -> None:
        if event.due_at >= self.expires_at:
            raise self.build_transition_error("nothing is scheduled past expiry")
        self.due_at = event.due_at

    def _apply_terminal_event(self, event: TerminalEvent, recorded_at_ms: int, position: int) -> None:
        if not self.accepted and isinstance(event, ev.Acknowledged):
            raise self.build_transition_error("the sink has not accepted it")
        if self.bounce_cause and self.phase is CLOSED and not self.bounce_discarded:
            # Keep `terminal_event`, which determines whether a fallback may follow.
            self.bounce_discarded = True
            return
        if self.phase is CLOSED:
            has_failed = isinstance(self.terminal_event, ev.DeadLettered) or self.is_resumable
            if not (has_failed or self.is_unused_fallback):
                raise self.build_transition_error("it has already ended")
            self.discarded = has_failed
        else:
            self.discarded = False
        self.terminal_event = event

    def _apply_expired(self, event: ev.Expired, recorded_at_ms: int, position: int) -> None:
        if event.cause == "timed-out" and self.fallback_at is None:
            raise self.build_transition_error("it has no time budget to end")
        self._apply_terminal_event(event, recorded_at_ms, position)
        self.timeout_count += event.cause == "timed-out"
        self.due_at = event.retry_at or self.due_at

    def _apply_retry_authorized(self, event: ev.RetryAuthorized, recorded_at_ms: int, position: int) -> None:
        if self.in_flight or self.erased or (self.accepted and event.edition == self.generation):
            raise self.build_transition_error("it can't be retried")
        if event.edition != self.generation:
            self.generation, self.bounce_cause = event.edition, None
            self.accepted = self.delivered = self.bounce_discarded = False
        if event.new_address:
            self.destination, self.address_position = event.destination, position
        self.retry_command_digests += (event.command,)
        self.retry_argument_digests += (event.arguments,)
        self.first_current_attempt_index, self.terminal_event = len(self.attempts), None
        self.due_at, self.expires_at, self.fixed_expiry = event.due_at, event.expires_at, event.fixed_expiry
        self.opened_position, self.pace, self.step_review_at = position, event.pace, None
        self._set_step_deadline(event.step_deadline)

    def _apply_fallback_started(self, event: ev.FallbackStarted, recorded_at_ms: int, position: int) -> None:
        if not self.can_open:
            raise self.build_transition_error("it is not an unused or timed-out fallback target")
        self.terminal_event, self.fallback_started, self.opened_position = None, True, position
        self.due_at, self.expires_at, self.pace = event.due_at or recorded_at_ms, event.expires_at, None
        self.step_review_at = event.review_at
        self._set_step_deadline(event.step_deadline or self._infer_step_deadline())

    def _apply_step_extended(self, event: ev.StepExtended, recorded_at_ms: int, position: int) -> None:
        if self.step_deadline is None:
            raise self.build_transition_error("it has no time budget that can be extended")
        if event.review_at:
            self.step_review_at = event.review_at
        else:
            self._set_step_deadline(event.step_deadline)
            self.is_step_extended = True

    def _apply_delivery_restored(self, event: ev.DeliveryRestored, recorded_at_ms: int, position: int) -> None:
        if event.until is not None and event.until < event.since:
            self.restore = None
            return
        since = event.since
        if self.restore and self.restore.generation == self.generation:
            since = min(since, self.restore.since)
        self.restore = Restore(since, self.generation, len(self.retry_command_digests))

    def _apply_content_erased(self, event: ev.ContentErased, recorded_at_ms: int, position: int) -> None:
        if self.phase in (STANDBY, WAITING, SENDING, DECIDING):
            raise self.build_transition_error("an open delivery needs its content")
        if not self.erased:
            self.erased_fingerprint = event.fingerprint
        self.erased, self.erased_ordering_group = True, event.ordering_group


_APPLY_BY_EVENT_TYPE: frozendict[str, Callable[[Delivery, Any, int, int], None]] = frozendict(
    {
        ev.IntentRecorded.type: Delivery._apply_intent_recorded,
        ev.AttemptStarted.type: Delivery._apply_attempt_started,
        ev.AttemptReleased.type: Delivery._apply_attempt_released,
        ev.AttemptFailed.type: Delivery._apply_attempt_failed,
        ev.AttemptUncertain.type: Delivery._apply_attempt_uncertain,
        ev.LookupRecorded.type: Delivery._apply_lookup_recorded,
        ev.SinkAccepted.type: Delivery._apply_sink_accepted,
        ev.ReceiptRecorded.type: Delivery._apply_receipt_recorded,
        ev.RetryScheduled.type: Delivery._apply_retry_scheduled,
        ev.RetryAuthorized.type: Delivery._apply_retry_authorized,
        ev.FallbackStarted.type: Delivery._apply_fallback_started,
        ev.StepExtended.type: Delivery._apply_step_extended,
        ev.DeliveryRestored.type: Delivery._apply_delivery_restored,
        ev.ContentErased.type: Delivery._apply_content_erased,
        **dict.fromkeys((ev.Acknowledged.type, *STATUS_BY_TERMINAL_TYPE), Delivery._apply_terminal_event),
        ev.Expired.type: Delivery._apply_expired,
    }
)
