"""Step 3 of the dispatch cycle: starts attempts on leased deliveries.

Cancellation, suppression, expiry, pauses and breakers are all checked in the commit that starts the attempt.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.dispatch.circuit_breaker import UNLIMITED, get_attempt_limits, load_flow_control, record_probe
from sendbook.commands.dispatch.claim import Claim, SlotKind
from sendbook.commands.dispatch.crash_isolation import CrashIsolation, IsolationPlan
from sendbook.commands.dispatch.overdue import process_overdue_delivery
from sendbook.commands.suppress import find_suppression_source, get_channel_traits
from sendbook.commands.unit_of_work import UnitOfWork
from sendbook.commands.unsubscribe import create_unsubscribe_token
from sendbook.ledger.domain import attempts, fallback
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.bounce_key import get_bounce_tag
from sendbook.ledger.domain.content import PersonalData, fill_message, unpack_personal_data
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.identity import get_delivery_id
from sendbook.ledger.domain.lifecycle import DECIDING, WAITING
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.recipient import NOT_ALLOWED, Recipient
from sendbook.ledger.store.content import merge_personal_data
from sendbook.ledger.store.rows import ContentRow, LogRow
from sendbook.ledger.store.schedule import get_partition_key
from sendbook.ledger.store.store import Store

# Concurrency alone bounds the memory of messages up to this size, so they are exempt from the in-flight byte limit.
_MAX_SMALL_MESSAGE_BYTES = 16 * 1024


class LeasedRows(NamedTuple):
    """The ready rows that a cycle has leased, by first position."""

    first_positions: list[int]
    slot_kinds: Mapping[int, SlotKind]
    isolation_plan: IsolationPlan


@dataclass
class AttemptStarter:
    policies: ChannelPolicies
    owner: int
    public_url: str | None
    crash_isolation: CrashIsolation

    def start_attempts(
        self, unit_of_work: UnitOfWork, leased: LeasedRows, active_claims: Collection[Claim], max_bytes: int
    ) -> list[Claim]:
        """Return a claim for each leased delivery that may be sent or looked up now, and release the other leases."""
        store, (first_positions, slot_kinds, plan) = unit_of_work.store, leased
        log_rows, content_rows = store.content.select_streams_with_content(first_positions, _MAX_SMALL_MESSAGE_BYTES)
        deliveries = self._select_due_deliveries(unit_of_work, log_rows)
        deliveries = self.crash_isolation.select_deliveries(plan, deliveries, slot_kinds, unit_of_work.now_ms)
        deliveries = _limit_bytes_in_flight(deliveries, slot_kinds, active_claims, max_bytes)
        attempt_limits = _load_attempt_limits(unit_of_work, deliveries)
        contents = _load_contents(store, deliveries, content_rows)
        addresses = {personal_data.get("to") for personal_data, _ in contents}
        recipient_ids = {to: store.id_factory.compute_recipient_id(to) for to in addresses if to}
        recipients = unit_of_work.load_aggregates(Recipient, recipient_ids.values())
        claims = []
        for delivery, (personal_data, message_blob) in zip(deliveries, contents, strict=True):
            if message_blob is None:
                # If a concurrent erasure removed it, the append conflicts. Otherwise the database is damaged.
                unit_of_work.append_event(delivery, attempts.build_dead_letter(delivery, "content-missing"))
                continue
            limits = attempt_limits[delivery.intent.channel]
            limit = min(limits[""], limits[delivery.destination]) if delivery.destination else limits[""]
            is_probe = limit < UNLIMITED
            recipient = recipients[recipient_ids[personal_data["to"]]] if "to" in personal_data else None
            if limit and self._start_attempt(unit_of_work, delivery, personal_data, recipient, is_probe):
                claims.append(self._build_claim(store, delivery, personal_data, message_blob))
                if is_probe:
                    self._record_probes(unit_of_work, delivery, limits)
        for claim in claims if slot_kinds or plan.started else ():
            claim.slot_kind = slot_kinds.get(claim.first_position)
            claim.isolation = plan.started.get(claim.first_position)
        return claims

    def _select_due_deliveries(self, unit_of_work: UnitOfWork, log_rows: list[LogRow]) -> list[Delivery]:
        """Track the deliveries in `log_rows`, and return those that are due."""
        leased_deliveries = unit_of_work.store.repository.reconstruct_deliveries(log_rows).values()
        due_deliveries = []
        for delivery in map(unit_of_work.track_aggregate, leased_deliveries):
            unit_of_work.release_lease(delivery)  # The commit keeps the lease of one whose attempt then starts.
            if delivery.phase is not WAITING:
                process_overdue_delivery(unit_of_work, self.policies, delivery)
            if delivery.is_scheduled and unit_of_work.now_ms >= delivery.due_at:
                due_deliveries.append(delivery)
        return due_deliveries

    def _record_probes(self, unit_of_work: UnitOfWork, delivery: Delivery, limits: dict[str, int]) -> None:
        """Record a probe of each open breaker that holds `delivery`, and allow no second one."""
        channel = delivery.intent.channel
        for destination in ("", delivery.destination):
            if limits[destination] == 1:
                record_probe(unit_of_work, channel, destination, self.policies[channel].breaker_cooldown_ms)
                limits[destination] = 0

    def _start_attempt(
        self,
        unit_of_work: UnitOfWork,
        delivery: Delivery,
        personal_data: PersonalData,
        recipient: Recipient | None,
        is_probe: bool,
    ) -> bool:
        """Return True if an attempt or a lookup starts, or False if a rule ends the delivery instead."""
        if delivery.phase is DECIDING:
            unit_of_work.retain_lease(delivery)  # A lookup is due. It has no event until its result is recorded.
            return True
        policy = self.policies[delivery.intent.channel]
        suppression_source: str | None
        if policy.allow_only is not None and not policy.allows_delivery(
            delivery.intent.channel, personal_data.get("to")
        ):
            suppression_source = NOT_ALLOWED
        else:
            suppression_source = find_suppression_source(delivery, recipient, policy) if recipient else None
        event = attempts.start_attempt(delivery, unit_of_work.now_ms, policy.capabilities, suppression_source, is_probe)
        if suppression_source and recipient and isinstance(event, ev.Suppressed):
            channel = get_channel_traits(delivery.intent.channel, policy, delivery.intent.medium)
            event = fallback.scope_suppression(event, delivery, recipient, channel)
        unit_of_work.append_event(delivery, event)
        return delivery.in_flight is not None

    def _build_claim(self, store: Store, delivery: Delivery, personal_data: PersonalData, message_blob: bytes) -> Claim:
        intent, attempt = delivery.intent, delivery.attempts[-1]
        message = Message(
            delivery.id.hex(),
            delivery.handoff_key,
            attempt.number,
            intent.channel,
            personal_data["key"],
            personal_data.get("to"),
            kind=intent.kind,
            tenant=intent.tenant,
            category=intent.category,
            priority=intent.priority,
            recorded_at_ms=delivery.recorded_at,
            started_at_ms=attempt.started_at,
            expires_at_ms=delivery.expires_at,
            traceparent=personal_data.get("traceparent"),
        )
        message.bounce_tag = get_bounce_tag(store.id_factory, delivery)
        if self.public_url and intent.category and message.to:
            token = create_unsubscribe_token(store.id_factory, delivery.id, message.to, intent)
            message.unsubscribe_url = f"{self.public_url}/unsubscribe/{token}"
        is_lookup = delivery.in_flight is None
        return Claim(
            fill_message(message, message_blob),
            is_lookup,
            delivery.id,
            delivery.first_position,
            self.owner,
            get_partition_key(delivery),
            delivery.destination,
            intent.size if intent.size > _MAX_SMALL_MESSAGE_BYTES else 0,
            delivery,
            delivery.release_count,
        )


def _limit_bytes_in_flight(
    deliveries: list[Delivery], slot_kinds: Mapping[int, SlotKind], active_claims: Collection[Claim], max_bytes: int
) -> list[Delivery]:
    """Return the deliveries that fit, where `max_bytes` bounds the large messages in flight.

    Destinations that are slow or unknown may use half of it. Each channel may always have one large message for each
    kind of slot, so that none starves.
    """
    large_deliveries = [delivery for delivery in deliveries if delivery.intent.size > _MAX_SMALL_MESSAGE_BYTES]
    if not large_deliveries:
        return deliveries
    used_bytes = sum(claim.size for claim in active_claims)
    occupied = {(claim.message.channel, claim.slot_kind) for claim in active_claims if claim.size}
    excluded = set()
    for delivery in large_deliveries:
        channel, slot_kind = delivery.intent.channel, slot_kinds.get(delivery.first_position)
        if used_bytes >= (max_bytes // 2 if slot_kind else max_bytes) and (channel, slot_kind) in occupied:
            excluded.add(delivery)
        else:
            occupied.add((channel, slot_kind))
            used_bytes += delivery.intent.size
    return [delivery for delivery in deliveries if delivery not in excluded]


def _load_attempt_limits(unit_of_work: UnitOfWork, deliveries: list[Delivery]) -> dict[str, dict[str, int]]:
    """Return the attempt limits for `deliveries`, by channel and destination."""
    destinations = defaultdict(set)
    for delivery in deliveries:
        destinations[delivery.intent.channel].add(delivery.destination)
    load_flow_control(unit_of_work, destinations)
    return {channel: get_attempt_limits(unit_of_work, channel, destinations[channel]) for channel in destinations}


def _load_contents(
    store: Store, deliveries: list[Delivery], content_rows: dict[int, ContentRow]
) -> list[tuple[PersonalData, bytes | None]]:
    """Return each delivery's personal data and message blob. The blob is None if either is missing.

    `content_rows` holds the rows that were read with the streams, and is extended with the rest.
    """
    message_positions = _find_message_positions(store, deliveries)
    missing_positions = {
        position
        for position in message_positions
        if position not in content_rows or content_rows[position].message is None
    }
    missing_positions |= {delivery.address_position for delivery in deliveries if delivery.retry_command_digests}
    content_rows |= store.content.select_rows(missing_positions)
    data_by_position = {
        position: unpack_personal_data(row.personal_data) for position, row in content_rows.items() if row.personal_data
    }
    contents = []
    for delivery, position in zip(deliveries, message_positions, strict=True):
        personal_data = merge_personal_data(delivery, data_by_position)
        has_content = position in content_rows and "key" in personal_data
        contents.append((personal_data, content_rows[position].message if has_content else None))
    return contents


def _find_message_positions(store: Store, deliveries: list[Delivery]) -> list[int]:
    """Return the position of each delivery's message, which is stored with the first delivery of its notification."""
    first_ids = {delivery.id: get_delivery_id(delivery.id, 0) for delivery in deliveries if delivery.intent.index}
    rows = store.recorder.select_streams(set(first_ids.values()), last=1)
    position_by_id = {row.stream_id: row.first_position for row in rows}
    return [
        position_by_id[first_ids[delivery.id]] if delivery.intent.index else delivery.first_position
        for delivery in deliveries
    ]
