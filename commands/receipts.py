"""Records receipts. One that matches no delivery is stored, and matched once its provider ID is recorded."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sendbook.commands.address_history import AddressHistory, is_same_address, load_address_histories
from sendbook.commands.moved_ledger import require_active_ledger
from sendbook.commands.receipt_effects import (
    Policies,
    ReceiptEffect,
    build_matched_effect,
    build_unmatched_effect,
    narrow_opt_out,
)
from sendbook.commands.receipt_matching import ReceiptMatch, find_deliveries, get_provider_id
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS, UnitOfWork, run_command
from sendbook.ledger.domain import attempts, receipt_rules
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.domain.content import PersonalData
from sendbook.ledger.domain.data_subject import extract_addresses
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.fallback import SYSTEM_ACTOR
from sendbook.ledger.domain.identity import IdFactory
from sendbook.ledger.domain.outcome import clean_code, clean_text
from sendbook.ledger.domain.receipt import Receipt
from sendbook.ledger.domain.recipient import Recipient
from sendbook.ledger.domain.times import to_ms
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.unmatched_receipts import list_matchable_receipts

_MAX_DETAIL_CHARS = 500
_MAX_UNREADABLE_DETAIL_CHARS = 4000


class ReceiptResult(NamedTuple):
    """`id` is the matched delivery. `suppresses` is True if the receipt is a reason to suppress an address."""

    result: Literal["recorded", "duplicate", "unmatched"]
    id: str | None
    suppresses: bool


class _Entry(NamedTuple):
    receipt: Receipt
    fields: ev.ReceiptEventBase
    match: ReceiptMatch | None


def record_receipts(
    store: Store, policies: Policies, view_runner: ViewRunner, receipts: Sequence[Receipt]
) -> list[ReceiptResult]:
    """Record `receipts` in one commit, and return a result for each."""
    event_fields = [_build_event_fields(store.id_factory, receipt) for receipt in receipts]
    matches = find_deliveries(store, policies, view_runner, receipts, [fields.identity for fields in event_fields])
    entries = list(map(_Entry, receipts, event_fields, matches, strict=True))
    return run_command(store, lambda unit_of_work: _ReceiptRecorder(unit_of_work, policies).record_entries(entries))


def match_pending_receipts(store: Store, policies: Policies = frozendict()) -> int:
    """Apply the unmatched receipts for which the views have found a delivery. Return the number applied.

    Without `policies`, evidence about a delivery that has no stored medium covers only its channel.
    """
    if not (matchable := list_matchable_receipts(store, MAX_BATCH_ITEMS)):
        return 0
    return run_command(store, lambda unit_of_work: _ReceiptRecorder(unit_of_work, policies).match_pending(matchable))


@dataclass
class _ReceiptRecorder:
    unit_of_work: UnitOfWork
    policies: Policies

    def record_entries(self, entries: list[_Entry]) -> list[ReceiptResult]:
        unit_of_work = self.unit_of_work
        require_active_ledger(unit_of_work)
        matched = [(fields, match.delivery) for _, fields, match in entries if match]
        unmatched = [entry for entry in entries if not entry.match]
        # Appending mutates the matched aggregates, so a run after a version conflict must read their streams.
        if not unit_of_work.is_conflict_retry:
            for _, delivery in matched:
                unit_of_work.track_aggregate(delivery)
        deliveries = unit_of_work.load_aggregates(Delivery, [delivery.id for _, delivery in matched])
        histories = self._load_histories(
            [deliveries[delivery.id] for fields, delivery in matched if receipt_rules.concerns_recipient(fields)]
        )
        # Prefetch the streams that `_record_unmatched` needs.
        unit_of_work.load_aggregates(LastEventAggregate, [entry.fields.identity for entry in unmatched])
        self._load_recipients(entry.receipt.to for entry in unmatched)
        results = []
        for receipt, fields, match in entries:
            if match:
                delivery, history = deliveries[match.delivery.id], histories.get(match.delivery.id)
                results.append(self._record_matched(receipt, fields, delivery, match.generation, history))
            else:
                results.append(self._record_unmatched(receipt, fields))
        return results

    def match_pending(self, matchable: list[tuple[bytes, int]]) -> int:
        """Apply each (receipt stream ID, delivery first position) that is still unmatched. Return their count."""
        unit_of_work = self.unit_of_work
        streams = unit_of_work.load_aggregates(LastEventAggregate, [stream_id for stream_id, _ in matchable])
        deliveries = unit_of_work.load_deliveries_at({first_position for _, first_position in matchable})
        delivery_by_position = {delivery.first_position: delivery for delivery in deliveries}
        positions = [stream.position for stream in streams.values()]
        data_by_position = unit_of_work.store.content.load_personal_data_at(positions)
        histories = self._load_histories(deliveries)
        matched_count = 0
        for stream_id, first_position in matchable:
            stream, delivery = streams[stream_id], delivery_by_position[first_position]
            if isinstance(fields := stream.event, ev.ReceiptUnmatched):
                # The content moves to the delivery, so that erasing the delivery removes it.
                receipt_data = data_by_position.get(stream.position, {})
                self._apply_pending(fields, receipt_data, stream.recorded_at_ms, delivery, histories[delivery.id])
                unit_of_work.write_set.content_erasures[stream.position] = False
                unit_of_work.append_event(stream, ev.ReceiptMatched(delivery=delivery.id.hex()))
                unit_of_work.append_event(stream, ev.ContentErased(actor=SYSTEM_ACTOR, cause="moved"))
                matched_count += 1
        return matched_count

    def _record_matched(
        self,
        receipt: Receipt,
        fields: ev.ReceiptEventBase,
        delivery: Delivery,
        generation: int | None,
        history: AddressHistory | None,
    ) -> ReceiptResult:
        fields = self._distinguish_wider_repeat(fields, delivery.receipts.get(fields.identity))
        effect = None
        if history:
            generation = generation or receipt_rules.resolve_generation(delivery, fields.provider_id)
            # After an erasure only the receipt has the address, and the sender of a mail could name any.
            to = history.get(generation) or (None if receipt.is_bounce_mail else receipt.to)
            occurred_at = receipt_rules.get_evidence_time(delivery, fields, generation)
            effect = build_matched_effect(
                self.policies, delivery, fields, to, occurred_at, is_bounce_mail=receipt.is_bounce_mail
            )
        is_new = self._append_to_delivery(delivery, fields, _build_personal_data(receipt), generation)
        is_new = is_new or self._is_new_occurrence(receipt, effect)
        if is_new and effect:
            effect.append_events(self.unit_of_work, stores_address=not delivery.erased)
        return ReceiptResult("recorded" if is_new else "duplicate", delivery.id.hex(), bool(effect and effect.key))

    def _record_unmatched(self, receipt: Receipt, fields: ev.ReceiptEventBase) -> ReceiptResult:
        """Store `receipt` in its own stream, and apply an opt-out or opt-in to its address."""
        unit_of_work = self.unit_of_work
        earlier_event = unit_of_work.load_aggregate(LastEventAggregate, fields.identity).event
        fields = self._distinguish_wider_repeat(fields, earlier_event)
        stream = unit_of_work.load_aggregate(LastEventAggregate, fields.identity)
        effect = build_unmatched_effect(self.policies, receipt, fields)
        suppresses = bool(effect and effect.key)
        if stream.version and not self._is_new_occurrence(receipt, effect):
            return ReceiptResult("duplicate", None, suppresses)
        personal_data = _build_personal_data(receipt)
        mentioned_addresses = extract_addresses("\n".join(map(str, personal_data.values())))
        recipients = self._load_recipients([receipt.to, *mentioned_addresses])
        is_erased = any(recipient.is_erased(receipt.tenant) for recipient in recipients)
        if not stream.version:
            unmatched_event = ev.ReceiptUnmatched(**dict(fields), channel=receipt.channel, tenant=receipt.tenant)
            unit_of_work.append_with_personal_data(stream, unmatched_event, None if is_erased else personal_data)
        if effect:
            effect.append_events(unit_of_work, stores_address=not is_erased)
        return ReceiptResult("unmatched", None, suppresses)

    def _apply_pending(
        self,
        fields: ev.ReceiptUnmatched,
        receipt_data: PersonalData,
        recorded_at_ms: int,
        delivery: Delivery,
        history: AddressHistory,
    ) -> None:
        generation = receipt_rules.resolve_generation(delivery, fields.provider_id)
        is_new = self._append_to_delivery(delivery, fields, receipt_data, generation)
        named_address, stores_address = receipt_data.get("to"), not delivery.erased
        to = history.get(generation) or named_address
        occurred_at = receipt_rules.get_evidence_time(delivery, fields, generation) or recorded_at_ms
        if not (effect := build_matched_effect(self.policies, delivery, fields, to, occurred_at)):
            return
        if fields.kind == "opted-out":
            named_effect = effect._replace(to=named_address or effect.to)
            narrow_opt_out(self.unit_of_work, named_effect, fields.identity, stores_address=stores_address)
        # An opt-out or opt-in took effect on `named_address` when it arrived, and may have been reversed since.
        was_applied = fields.kind in receipt_rules.CONSENT_RECEIPT_KINDS and is_same_address(to, named_address)
        if is_new and not was_applied:
            effect.append_events(self.unit_of_work, stores_address=stores_address)

    def _append_to_delivery(
        self, delivery: Delivery, fields: ev.ReceiptEventBase, receipt_data: PersonalData, generation: int | None
    ) -> bool:
        """Append the receipt and the events that follow from it. Return False if the delivery already has it."""
        if not (events := receipt_rules.record_receipt(delivery, fields, generation)):
            return False
        receipt_event, *subsequent_events = events
        detail_data: PersonalData | None = {"detail": receipt_data["detail"]} if "detail" in receipt_data else None
        self.unit_of_work.append_with_personal_data(delivery, receipt_event, detail_data)
        for event in subsequent_events:
            self.unit_of_work.append_event(delivery, event)
        if acknowledgement := attempts.acknowledge_delivery(delivery):
            self.unit_of_work.append_event(delivery, acknowledgement)
        return True

    def _is_new_occurrence(self, receipt: Receipt, effect: ReceiptEffect | None) -> bool:
        """Return True if a receipt that equals an earlier one must be applied again.

        Without a time or an event ID, a recipient's second request looks like the first. A message bounces only once.
        """
        if effect is None or receipt.event_id or receipt.occurred_at or receipt.kind == "bounced":
            return False
        return effect.changes_suppressions(self.unit_of_work)

    def _distinguish_wider_repeat(self, fields: ev.ReceiptEventBase, earlier: ev.Event | None) -> ev.ReceiptEventBase:
        """Give `fields` its own identity if it adds `all_categories`, which the stored identity omits, to `earlier`."""
        if not (fields.all_categories and isinstance(earlier, ev.ReceiptEventBase) and not earlier.all_categories):
            return fields
        if fields.kind not in ("opted-out", "complained"):
            return fields
        identity = self.unit_of_work.store.id_factory.compute_digest("receipt-all-categories", fields.identity.hex())
        return fields.model_copy(update={"identity": identity})

    def _load_histories(self, deliveries: Collection[Delivery]) -> dict[bytes, AddressHistory]:
        """Return the address history of each delivery by its ID, and prefetch their recipients."""
        histories = load_address_histories(self.unit_of_work.store, deliveries)
        self._load_recipients(*history.values() for history in histories.values())
        return histories

    def _load_recipients(self, addresses: Iterable[str | None]) -> Collection[Recipient]:
        recipient_ids = [self.unit_of_work.store.id_factory.compute_recipient_id(to) for to in addresses if to]
        return self.unit_of_work.load_aggregates(Recipient, recipient_ids).values()


def _build_event_fields(id_factory: IdFactory, receipt: Receipt) -> ev.ReceiptEventBase:
    occurred_at_ms = to_ms(receipt.occurred_at) if receipt.occurred_at else None
    references = (receipt.tenant, receipt.channel, receipt.id, receipt.provider_id, receipt.to)
    occurrence = receipt.event_id or (occurred_at_ms, receipt.detail)
    # Format 1 reported a full mailbox as "undeliverable", and reading that bounce again must find a duplicate.
    cause = "undeliverable" if receipt.cause == "mailbox-full" else receipt.cause
    # The digest of this repr is stored, and detects duplicate receipts. The repr must stay the same byte for byte, so
    # do not change the order, nesting or types of these values (a NamedTuple has a different repr).
    identity_text = repr((references, receipt.kind, cause, receipt.code, occurrence))
    return ev.ReceiptEventBase(
        kind=receipt.kind,
        identity=id_factory.compute_digest("receipt", identity_text),
        cause=receipt.cause,
        code=clean_code(receipt.code),
        provider_id=get_provider_id(receipt),
        occurred_at=occurred_at_ms,
        all_categories=receipt.all_categories,
    )


def _build_personal_data(receipt: Receipt) -> PersonalData:
    personal_data: PersonalData = {}
    max_chars = _MAX_UNREADABLE_DETAIL_CHARS if receipt.kind == "unreadable" else _MAX_DETAIL_CHARS
    if detail := clean_text(receipt.detail, max_chars):
        personal_data["detail"] = detail
    if receipt.to:
        personal_data["to"] = receipt.to
    if receipt.id:
        personal_data["id"] = receipt.id
    return personal_data
