"""Records intents. A repeated idempotency key is a duplicate or a conflict, and sends nothing in either case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.moved_ledger import require_active_ledger
from sendbook.commands.unit_of_work import PendingCommit, UnitOfWork
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.domain.budget import compute_chain_expiries, compute_step_deadline, omit_default_deadline
from sendbook.ledger.domain.content import (
    SALT_BYTES,
    PersonalData,
    compute_content_digest,
    compute_fingerprint,
    encode_message,
    pack_personal_data,
)
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.errors import Conflict, InvalidInput
from sendbook.ledger.domain.fallback import SYSTEM_ACTOR
from sendbook.ledger.domain.identity import IdFactory, get_delivery_id, get_notification_id
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.retry import RetryProfile
from sendbook.ledger.domain.times import to_ms
from sendbook.ledger.store.store import Store

# One salt for the message, and one for the personal data of the first target.
_SALT_BYTES_PER_INTENT = 2 * SALT_BYTES
# Constructs a NamedTuple without its Python-level `__new__`, which is too slow to call for each row.
_new_tuple = tuple.__new__


class Sent(NamedTuple):
    """`id` is the delivery's, or the notification's if it has several targets. Any `id` parameter accepts either."""

    id: str
    duplicate: bool


class Routing(NamedTuple):
    """One target, as its channel has validated it.

    The field order is fixed: the inbox column `routing` stores this as a JSON array, and the fingerprint reads the
    first two fields by index.
    """

    channel: str
    to: str | None
    destination: str | None
    retry_profile: RetryProfile
    medium: Medium | None = None


@dataclass(slots=True)
class Intent:
    """A validated notification that is ready to record. `routing` has one entry for each target.

    `restored_since_ms` is set if it comes from the inbox of a restored ledger.
    """

    notification: Notification
    first_delivery_id: bytes
    routing: list[Routing]
    encoded_message: bytes
    fingerprint: str
    restored_since_ms: int | None = None

    @property
    def id(self) -> str:
        return (self.first_delivery_id if len(self.routing) == 1 else get_notification_id(self.first_delivery_id)).hex()


def route_notification(notification: Notification, policies: ChannelPolicies) -> list[Routing]:
    """Return the routing of each target. Raise InvalidInput if its channel is unknown or rejects it.

    Content that no target would send is also rejected.
    """
    routing = []
    unsent_fields: Mapping[str, str] | None = None
    for target in notification.targets or (notification,):
        channel = target.channel or ""
        policy = policies[channel]
        to = policy.validate_target(target.to, notification)
        routing.append(_new_tuple(Routing, (channel, to, policy.get_destination(to), policy.retry, policy.medium)))
        if unsent_fields is None:
            unsent_fields = policy.get_unsent_fields(notification)
        elif unsent_fields:
            omitted_fields = policy.get_unsent_fields(notification)
            unsent_fields = {name: reason for name, reason in unsent_fields.items() if name in omitted_fields}
    if unsent_fields:
        name, reason = next(iter(unsent_fields.items()))
        raise InvalidInput(f"{name}: no target would send it, because {reason}. Remove it, or add a target that does.")
    return routing


def prepare_intent(notification: Notification, routing: list[Routing], id_factory: IdFactory) -> Intent:
    encoded_message = encode_message(notification)
    first_delivery_id = get_delivery_id(id_factory.compute_notification_id(notification.tenant, notification.key), 0)
    fingerprint = compute_fingerprint(notification, routing, encoded_message)
    return Intent(notification, first_delivery_id, routing, encoded_message, fingerprint)


def prepare_commit(store: Store, intents: Sequence[Intent]) -> PendingCommit[list[Sent | Conflict]]:
    return PendingCommit(store, lambda unit_of_work: record_intents(unit_of_work, intents))


def record_intents(unit_of_work: UnitOfWork, intents: Sequence[Intent]) -> list[Sent | Conflict]:
    """Append the events of `intents`, and return a result for each."""
    # Most keys are new, so the first run reads nothing. A key that exists makes the append conflict.
    fingerprints = _load_fingerprints(unit_of_work, intents) if unit_of_work.is_conflict_retry else {}
    require_active_ledger(unit_of_work)
    salts = unit_of_work.store.random.randbytes(_SALT_BYTES_PER_INTENT * len(intents))
    results: list[Sent | Conflict] = []
    for index, intent in enumerate(intents):
        delivery_id = intent.first_delivery_id
        if delivery_id in fingerprints:
            results.append(_record_repeated_key(unit_of_work, intent, fingerprints[delivery_id]))
        else:
            offset = index * _SALT_BYTES_PER_INTENT
            _record_new_intent(unit_of_work, intent, salts[offset : offset + _SALT_BYTES_PER_INTENT])
            fingerprints[delivery_id] = intent.fingerprint
            results.append(_new_tuple(Sent, (intent.id, False)))
    return results


def _load_fingerprints(unit_of_work: UnitOfWork, intents: Sequence[Intent]) -> dict[bytes, str | bytes | None]:
    """Return the stored fingerprint of each key that exists, by first delivery ID. After erasure it is its digest."""
    store = unit_of_work.store
    deliveries = unit_of_work.load_aggregates(Delivery, [intent.first_delivery_id for intent in intents])
    data_by_id = store.content.load_personal_data([delivery for delivery in deliveries.values() if delivery.version])
    # Prefetch the streams of `_record_repeated_key` and `require_active_ledger`.
    repeats_stream_ids = [store.id_factory.compute_repeats_stream_id(id) for id in data_by_id]
    unit_of_work.load_aggregates(LastEventAggregate, [*repeats_stream_ids, store.cached_global_pause.id])
    return {
        id: deliveries[id].erased_fingerprint if deliveries[id].erased else personal_data.get("fingerprint")
        for id, personal_data in data_by_id.items()
    }


def _record_repeated_key(
    unit_of_work: UnitOfWork, intent: Intent, stored_fingerprint: str | bytes | None
) -> Sent | Conflict:
    """Record a duplicate or a conflict. A format 1 erasure kept no `stored_fingerprint`, so it is a duplicate."""
    id_factory = unit_of_work.store.id_factory
    if isinstance(stored_fingerprint, bytes):
        is_duplicate = stored_fingerprint == id_factory.compute_fingerprint_digest(intent.fingerprint)
    else:
        is_duplicate = stored_fingerprint in (None, intent.fingerprint)
    event_class = ev.DuplicateIgnored if is_duplicate else ev.ConflictRefused
    event = event_class(
        notification=get_notification_id(intent.first_delivery_id).hex(),
        channel=intent.routing[0].channel,
        tenant=intent.notification.tenant,
    )
    stream_id = id_factory.compute_repeats_stream_id(intent.first_delivery_id)
    unit_of_work.append_event(unit_of_work.load_aggregate(LastEventAggregate, stream_id), event)
    return Sent(intent.id, True) if is_duplicate else Conflict(intent.id, intent.notification.key)


def _record_new_intent(unit_of_work: UnitOfWork, intent: Intent, salts: bytes) -> None:
    """Create a delivery for each target. The message is stored once, with the first."""
    message_blob = salts[:SALT_BYTES] + intent.encoded_message
    shared_fields = _build_shared_fields(intent.notification, len(intent.routing))
    shared_fields["size"], shared_fields["message_digest"] = len(message_blob), compute_content_digest(message_blob)
    step_fields = _build_step_fields(intent, shared_fields, unit_of_work.now_ms) if "fallback" in shared_fields else ()
    for index, (channel, to, destination, retry_profile, medium) in enumerate(intent.routing):
        personal_data = _build_personal_data(intent, to, index)
        salt = unit_of_work.store.random.randbytes(SALT_BYTES) if index else salts[SALT_BYTES:]
        personal_data_blob = pack_personal_data(personal_data, salt)
        digest = compute_content_digest(personal_data_blob)
        fields = {"channel": channel, "profile": retry_profile, "digest": digest, **shared_fields}
        if index:
            fields["index"] = index
        if step_fields:
            fields |= step_fields[index]
        elif "expires_at" not in fields:
            fields["expires_at"] = max(unit_of_work.now_ms, fields.get("send_at", 0)) + retry_profile.expire_after_ms
        if destination:
            id_factory = unit_of_work.store.id_factory
            fields["destination"] = id_factory.compute_destination_digest(intent.notification.tenant, destination)
        if medium:
            fields["medium"] = medium
        delivery_id = get_delivery_id(intent.first_delivery_id, index) if index else intent.first_delivery_id
        delivery = unit_of_work.track_aggregate(Delivery(delivery_id))
        unit_of_work.append_event(delivery, ev.IntentRecorded.from_fields(fields))
        unit_of_work.attach_content(personal_data_blob, None if index else message_blob)
        unit_of_work.new_personal_data[delivery_id] = personal_data
        if intent.restored_since_ms is not None:
            _mark_restored_intent(unit_of_work, delivery, intent.restored_since_ms)


def _mark_restored_intent(unit_of_work: UnitOfWork, delivery: Delivery, since_ms: int) -> None:
    """Mark a delivery from a restored inbox, unless this ledger has taken over before its `send_at`."""
    send_at = delivery.intent.send_at or 0
    pause = unit_of_work.load_aggregate(LastEventAggregate, unit_of_work.store.cached_global_pause.id).event
    if send_at <= unit_of_work.now_ms or (isinstance(pause, ev.ChannelPaused) and pause.restored):
        unit_of_work.append_event(delivery, ev.DeliveryRestored(actor=SYSTEM_ACTOR, since=max(since_ms, send_at)))


def _build_shared_fields(notification: Notification, target_count: int) -> dict[str, Any]:
    """Return the event fields that all targets share. Defaults are omitted, since each field takes time to validate."""
    fields: dict[str, Any] = {}
    if notification.tenant or notification.kind or notification.category or notification.priority:
        fields = {
            "tenant": notification.tenant,
            "kind": notification.kind,
            "category": notification.category,
            "priority": notification.priority,
        }
    if target_count > 1:
        fields["targets"] = target_count
    if notification.ordering_key:
        fields["ordered"] = True
    if notification.send_at:
        fields["send_at"] = to_ms(notification.send_at)
    if notification.expires_at:
        fields |= {"expires_at": to_ms(notification.expires_at), "fixed_expiry": True}
    if notification.fallback:
        fields["fallback"] = "even-if-uncertain" if notification.fallback_if_uncertain else "if-not-arrived"
    return fields


def _build_step_fields(intent: Intent, shared_fields: dict[str, Any], now_ms: int) -> list[dict[str, Any]]:
    """Return the expiry and the time budget of each step of a fallback chain."""
    start_at = max(now_ms, shared_fields.get("send_at", 0))
    timeouts_ms = [to_ms(target.timeout) if target.timeout else None for target in intent.notification.targets]
    if "expires_at" in shared_fields:
        expiries = [shared_fields["expires_at"]] * len(timeouts_ms)
    else:
        lifetimes_ms = [routing.retry_profile.expire_after_ms for routing in intent.routing]
        expiries = compute_chain_expiries(start_at, zip(lifetimes_ms, timeouts_ms, strict=True))
    steps = [{"expires_at": at, "timeout_ms": timeout_ms} for at, timeout_ms in zip(expiries, timeouts_ms, strict=True)]
    if len(steps) > 1:
        deadline = compute_step_deadline(start_at, expiries[1], len(steps), timeouts_ms[0])
        steps[0]["step_deadline"] = omit_default_deadline(deadline, start_at, expiries[0], len(steps))
    return steps


def _build_personal_data(intent: Intent, to: str | None, target_index: int) -> PersonalData:
    notification = intent.notification
    personal_data: PersonalData = {"key": notification.key}
    if not target_index:
        personal_data["fingerprint"] = intent.fingerprint
    if to is not None:
        personal_data["to"] = to
    if notification.ref is not None:
        personal_data["ref"] = notification.ref
    if notification.ordering_key is not None:
        personal_data["ordering_key"] = notification.ordering_key
        personal_data["sequence"] = notification.sequence or 0
    if notification.traceparent is not None:
        personal_data["traceparent"] = notification.traceparent
    return personal_data
