"""Decides how a receipt changes the suppressions of its recipient."""

from collections.abc import Mapping
from typing import NamedTuple

from sendbook.commands.channel_policy import ChannelPolicy
from sendbook.commands.suppress import (
    append_recipient_events,
    build_delivery_evidence,
    get_channel_traits,
    load_recipient,
)
from sendbook.commands.unit_of_work import UnitOfWork
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain import receipt_rules, suppression_rules
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.receipt import Receipt
from sendbook.ledger.domain.recipient import HARD_BOUNCE, OPTED_OUT, Recipient, SuppressionKey
from sendbook.ledger.domain.suppression_rules import Evidence

type Policies = Mapping[str, ChannelPolicy]


class ReceiptEffect(NamedTuple):
    """What a receipt states about the address `to`. `key` is the suppression that it causes, or None for an opt-in."""

    to: str
    evidence: Evidence
    key: SuppressionKey | None

    def changes_suppressions(self, unit_of_work: UnitOfWork) -> bool:
        """Return True if applying the effect would add or lift a suppression, and not only update a time."""
        recipient = load_recipient(unit_of_work, self.to)
        if self.key and suppression_rules.has_suppression(recipient, self.key):
            return False
        events = self._decide_events(recipient, unit_of_work.now_ms)
        return any(isinstance(event, ev.RecipientSuppressed | ev.SuppressionLifted) for event in events)

    def append_events(self, unit_of_work: UnitOfWork, *, stores_address: bool) -> None:
        recipient = load_recipient(unit_of_work, self.to)
        events = self._decide_events(recipient, unit_of_work.now_ms)
        append_recipient_events(unit_of_work, recipient, events, self.to if stores_address else None)

    def _decide_events(self, recipient: Recipient, now_ms: int) -> list[ev.Event]:
        if self.key is None:
            return suppression_rules.record_opt_in(recipient, self.evidence, now_ms)
        return suppression_rules.record_evidence(recipient, self.key, self.evidence, now_ms)


def build_matched_effect(
    policies: Policies,
    delivery: Delivery,
    fields: ev.ReceiptEventBase,
    to: str | None,
    occurred_at_ms: int | None,
    *,
    is_bounce_mail: bool = False,
) -> ReceiptEffect | None:
    """Return the effect on `to` of a receipt for `delivery`, or None if it has none."""
    if to is None or not receipt_rules.concerns_recipient(fields):
        return None
    policy = policies.get(delivery.intent.channel)
    evidence = build_delivery_evidence(delivery, policy, occurred_at_ms, fields.all_categories)
    if (source := receipt_rules.get_suppression_source(fields)) is None:
        return ReceiptEffect(to, evidence, None)
    if source == HARD_BOUNCE and not (evidence.channel.uses_address or evidence.channel.medium or is_bounce_mail):
        return None  # `to` is only an identifier on this channel, so the bounce proves nothing about it.
    return ReceiptEffect(to, evidence, suppression_rules.build_evidence_key(source, evidence, is_bounce_mail))


def build_unmatched_effect(policies: Policies, receipt: Receipt, fields: ev.ReceiptEventBase) -> ReceiptEffect | None:
    """Return the effect of an opt-out or opt-in that names an address. Anyone can forge a bounce, so it has none."""
    if receipt.to is None or receipt.kind not in receipt_rules.CONSENT_RECEIPT_KINDS:
        return None
    channel = get_channel_traits(receipt.channel, policies.get(receipt.channel or ""))
    evidence = Evidence(channel, receipt.tenant, None, fields.occurred_at, all_tenants=receipt.tenant is None)
    if receipt.kind == "opted-in":
        return ReceiptEffect(receipt.to, evidence, None)
    key = suppression_rules.build_evidence_key(OPTED_OUT, evidence)
    # Only a receipt with a provider ID can be matched later, which narrows its own suppression and no other.
    return ReceiptEffect(receipt.to, evidence, key._replace(receipt=fields.identity) if fields.provider_id else key)


def narrow_opt_out(unit_of_work: UnitOfWork, effect: ReceiptEffect, identity: bytes, *, stores_address: bool) -> None:
    """Replace the suppression that an unmatched opt-out caused with `effect`, unless it has been lifted."""
    recipient = load_recipient(unit_of_work, effect.to)
    if lift_events := suppression_rules.lift_provisional_opt_out(recipient, identity):
        append_recipient_events(unit_of_work, recipient, lift_events, None)
        effect.append_events(unit_of_work, stores_address=stores_address)
