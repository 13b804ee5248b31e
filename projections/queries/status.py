"""Builds the public status of a delivery. It comes from the delivery's stream and not a view, so it is never stale."""

from collections.abc import Collection
from datetime import datetime

from pydantic import BaseModel

from sendbook.ledger.domain.attempt import Attempt
from sendbook.ledger.domain.content import PersonalData
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.delivery_state import get_bounce_party
from sendbook.ledger.domain.fallback import get_representative_step
from sendbook.ledger.domain.identity import get_notification_id
from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.domain.outcome import OutcomeKind, Party
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.wait_reasons import HOLD_REASONS, WaitingFor, WaitReason, get_wait_reasons


class AttemptRecord(BaseModel, frozen=True, defer_build=True):
    """`outcome` and `ended_at` are None while the attempt is in flight. `party` is the one at fault, if known."""

    number: int
    scheduled_at: datetime
    started_at: datetime
    ended_at: datetime | None
    outcome: OutcomeKind | None
    party: Party | None
    code: str | None
    provider_id: str | None


class DeliveryStatus(BaseModel, frozen=True, defer_build=True):
    """`key`, `to` and `ref` are None once erased. `cause` is set if the delivery ended without success.

    `party` is the one at fault for the latest failure, if known. `fallback_at` is when the next fallback target opens.
    """

    id: str
    notification_id: str
    key: str | None
    channel: str
    to: str | None
    status: Status
    cause: str | None
    party: Party | None
    waiting_for: WaitingFor | None
    waiting_until: datetime | None
    attempts: int
    dead_letter: bool
    may_be_duplicated: bool
    may_have_arrived: bool
    tenant: str | None
    kind: str | None
    category: str | None
    ref: str | None
    priority: int
    targets: int
    handoff_key: str
    provider_id: str | None
    recorded_at: datetime
    updated_at: datetime
    expires_at: datetime
    fallback_at: datetime | None
    erased: bool
    attempt_log: tuple[AttemptRecord, ...]
    cursor: int


def build_statuses(
    store: Store, deliveries: Collection[Delivery], now_ms: int, until: int = MAX_POSITION
) -> list[DeliveryStatus]:
    """Return the status of each delivery, with the holds as of the position `until`."""
    personal_data = store.content.load_personal_data(deliveries)
    waits = get_wait_reasons(store, deliveries, now_ms, until)
    return [_build_status(delivery, personal_data[delivery.id], waits.get(delivery.id)) for delivery in deliveries]


def get_display_status(delivery: Delivery, wait: WaitReason | None) -> Status:
    """Return the delivery's status, except that a queued delivery under a hold is shown as delayed."""
    status = delivery.status
    return Status.DELAYED if status is Status.QUEUED and wait and wait.reason in HOLD_REASONS else status


def _build_status(delivery: Delivery, personal_data: PersonalData, wait: WaitReason | None) -> DeliveryStatus:
    intent, status = delivery.intent, get_display_status(delivery, wait)
    return DeliveryStatus(
        id=delivery.id.hex(),
        notification_id=get_notification_id(delivery.id).hex(),
        key=personal_data.get("key"),
        channel=intent.channel,
        to=personal_data.get("to"),
        status=status,
        cause=delivery.cause,
        party=_get_party_at_fault(delivery),
        waiting_for=wait and wait.reason,
        waiting_until=to_datetime(wait.until_ms) if wait and wait.until_ms else None,
        attempts=len(delivery.attempts),
        dead_letter=status is Status.FAILED,
        may_be_duplicated=delivery.may_be_duplicated,
        may_have_arrived=delivery.may_have_arrived,
        tenant=intent.tenant,
        kind=intent.kind,
        category=intent.category,
        ref=personal_data.get("ref"),
        priority=intent.priority,
        targets=intent.targets,
        handoff_key=delivery.handoff_key,
        provider_id=next((attempt.provider_id for attempt in reversed(delivery.attempts) if attempt.provider_id), None),
        recorded_at=to_datetime(delivery.recorded_at),
        updated_at=to_datetime(delivery.updated_at),
        expires_at=to_datetime(delivery.expires_at),
        fallback_at=to_datetime(delivery.fallback_at) if delivery.fallback_at else None,
        erased=delivery.erased or not personal_data,
        attempt_log=tuple(map(_build_attempt_record, delivery.attempts)),
        cursor=delivery.first_position,
    )


def _get_party_at_fault(delivery: Delivery) -> Party | None:
    if delivery.bounce_cause:
        return get_bounce_party(delivery.bounce_cause)
    ended = [attempt for attempt in delivery.current_attempts if attempt.outcome]
    return ended[-1].party if ended and not delivery.accepted else None


def _build_attempt_record(attempt: Attempt) -> AttemptRecord:
    return AttemptRecord(
        number=attempt.number,
        scheduled_at=to_datetime(attempt.scheduled_at),
        started_at=to_datetime(attempt.started_at),
        ended_at=None if attempt.ended_at is None else to_datetime(attempt.ended_at),
        outcome=attempt.outcome,
        party=attempt.party,
        code=attempt.code,
        provider_id=attempt.provider_id,
    )


def get_primary_delivery(deliveries: list[Delivery]) -> Delivery:
    """Return the delivery that represents a notification: the step that stands for its chain, or else the first."""
    return get_representative_step(deliveries) if deliveries[0].intent.fallback else deliveries[0]
