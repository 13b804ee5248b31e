"""The rules for an operator's commands on a delivery: cancellation, manual retry and restore."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain import fallback
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.lifecycle import CLOSED, STANDBY, WAITING, Status
from sendbook.ledger.domain.times import to_datetime

CancelResult = Literal["stopped", "may-still-arrive", "too-late"]


def cancel_delivery(delivery: Delivery, actor: str) -> tuple[CancelResult, ev.Cancelled | None]:
    """Prevent future attempts, or discard a dead letter or a bounce. Return the result and the event, if any.

    The result is "may-still-arrive" if an attempt is in flight or uncertain, or if the delivery was restored.
    """
    has_bounced = delivery.bounce_cause and delivery.phase is CLOSED
    has_ended = delivery.status in (Status.EXPIRED, Status.SUPPRESSED) and not delivery.is_resumable
    if (delivery.accepted and not has_bounced) or has_ended:
        return "too-late", None
    may_arrive = delivery.may_have_arrived
    result: CancelResult = "may-still-arrive" if may_arrive else "stopped"
    if delivery.status is Status.CANCELLED and not delivery.is_unused_fallback:
        return result, None
    return result, ev.Cancelled(actor=actor, may_still_arrive=may_arrive)


def mark_restored(delivery: Delivery, actor: str, since_ms: int) -> ev.DeliveryRestored | None:
    """Return the event for a delivery in a copy of a ledger, or None if it has ended or is already marked."""
    if delivery.is_restore_unresolved or not (delivery.is_scheduled or delivery.can_open):
        return None
    return ev.DeliveryRestored(actor=actor, since=max(since_ms, delivery.due_at))


def clear_restore_mark(delivery: Delivery, actor: str, now_ms: int) -> ev.DeliveryRestored | None:
    """Return the event for a copy that takes over at `now_ms`, or None if the original may have sent `delivery`."""
    # Only `send_at` is certain: an operator of the original could have brought any other due time forward.
    if delivery.restore is None or min(delivery.restore.since, delivery.intent.send_at or 0) <= now_ms:
        return None
    return ev.DeliveryRestored(actor=actor, since=delivery.restore.since, until=now_ms)


@dataclass(frozen=True, slots=True)
class RetryRequest:
    """A manual retry. `destination` is set if the address is corrected.

    `command` is the idempotency key's digest, and `arguments` the digest that a repeat with that key must match.
    """

    actor: str
    due_at: int
    expires_at: int | None = None
    new_copy: bool = False
    destination: str | None = None
    command: bytes | None = None
    arguments: bytes | None = None
    pace: tuple[int, int] | None = None


def is_repeated_request(delivery: Delivery, request: RetryRequest) -> bool:
    """Return True if the request's idempotency key was used before or, with no key, if a retry is in progress."""
    if request.command is not None:
        return request.command in delivery.retry_command_digests
    return bool(delivery.retry_command_digests) and delivery.phase is not CLOSED


def is_conflicting_request(delivery: Delivery, request: RetryRequest) -> bool:
    """Return True if the request's idempotency key was used with other arguments. Format 1 did not record them."""
    retries = zip(delivery.retry_command_digests, delivery.retry_argument_digests, strict=True)
    return any(command == request.command and digest not in (None, request.arguments) for command, digest in retries)


def authorize_retry(
    delivery: Delivery, request: RetryRequest, suppression_source: str | None, chain: Sequence[Delivery] = ()
) -> ev.RetryAuthorized:
    """Return the event that reopens a closed delivery. Raise IllegalTransition if it cannot be retried.

    The generation, and so the handoff key, changes only for a new copy: on request, to a new address or after a bounce.
    The retry is not due before the notification's `send_at`. `chain` is the delivery's fallback chain, if it has one.
    """
    if delivery.phase is WAITING:
        remedy = ". To send it sooner, cancel it and then retry it" if delivery.current_attempts else ""
        raise delivery.build_transition_error(
            f"its next attempt is already scheduled for {to_datetime(delivery.due_at):%Y-%m-%dT%H:%M:%SZ}{remedy}"
        )
    if delivery.phase is not CLOSED or delivery.in_flight:
        awaited = "the earlier fallback targets" if delivery.phase is STANDBY else "its attempts to finish"
        raise delivery.build_transition_error(f"it can't be retried while it waits for {awaited}")
    if delivery.erased:
        raise delivery.build_transition_error("its content was erased")
    if suppression_source:
        raise delivery.build_transition_error(
            f"its recipient is suppressed ({suppression_source}). Lift that first, or correct the address"
        )
    new_address = request.destination is not None
    if delivery.accepted and not (delivery.bounce_cause or request.new_copy):
        raise delivery.build_transition_error("the provider already has it. Ask for a new copy to send it again")
    due_at, expires_at = max(request.due_at, delivery.intent.send_at or 0), request.expires_at
    if expires_at is None and delivery.fixed_expiry:
        expires_at = delivery.expires_at
    if expires_at is not None and expires_at <= due_at:
        raise delivery.build_transition_error(
            f"it would be past its expiry. Give an expires_at after {to_datetime(due_at):%Y-%m-%dT%H:%M:%SZ}"
        )
    if not request.new_copy and fallback.has_active_sibling(delivery, chain):
        raise delivery.build_transition_error(
            "another of its targets has it or is being tried. Ask for a new copy to send both"
        )
    return ev.RetryAuthorized(
        actor=request.actor,
        due_at=due_at,
        expires_at=expires_at or due_at + delivery.intent.retry.expire_after_ms,
        fixed_expiry=expires_at is not None,
        edition=delivery.generation + (delivery.accepted or request.new_copy or new_address),
        new_address=new_address,
        destination=request.destination or "",
        command=request.command,
        arguments=request.arguments,
        pace=request.pace,
        step_deadline=fallback.compute_retry_deadline(delivery, chain, due_at),
    )
