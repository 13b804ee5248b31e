"""Adds, lifts and checks suppressions."""

from collections.abc import Iterable, Sequence

from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.channel_policy import ChannelPolicy
from sendbook.commands.moved_ledger import require_active_ledger
from sendbook.commands.unit_of_work import UnitOfWork, run_command
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain import suppression_rules
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.errors import quote_value
from sendbook.ledger.domain.recipient import ChannelTraits, Recipient, SuppressionKey
from sendbook.ledger.domain.suppression_rules import Evidence, LiftFilter, OperatorSuppressionError
from sendbook.ledger.store.store import Store


def get_channel_traits(name: str | None, policy: ChannelPolicy | None, medium: Medium | None = None) -> ChannelTraits:
    """Return the traits of the channel `name`. A delivery's stored `medium` takes precedence over the policy's.

    `policy` is None if this process has not configured the channel, which is then assumed to send to the address.
    """
    if policy is None:
        return ChannelTraits(name, medium)
    return ChannelTraits(
        name, medium or policy.medium, policy.suppression_group, policy.group_channels, policy.uses_address
    )


def find_suppression_source(delivery: Delivery, recipient: Recipient, policy: ChannelPolicy | None) -> str | None:
    """Return the source of the suppression that blocks `delivery`, or None. The allow-list is a separate check."""
    if not recipient.suppressions:
        return None
    intent = delivery.intent
    channel = get_channel_traits(intent.channel, policy, intent.medium)
    return recipient.get_suppression_source(intent.tenant, intent.category, channel=channel)


def load_recipient(unit_of_work: UnitOfWork, to: str) -> Recipient:
    return unit_of_work.load_aggregate(Recipient, unit_of_work.store.id_factory.compute_recipient_id(to))


def suppress_addresses(store: Store, addresses: Sequence[str], key: SuppressionKey, audit_info: AuditInfo) -> bool:
    """Return False if all `addresses` already had this suppression."""

    def decide_events(unit_of_work: UnitOfWork) -> bool:
        require_active_ledger(unit_of_work)
        for to in addresses:
            recipient = load_recipient(unit_of_work, to)
            for event in suppression_rules.suppress_recipient(recipient, key, audit_info.actor):
                unit_of_work.append_with_personal_data(recipient, event, {**audit_info.personal_data, "to": to})
        return bool(unit_of_work.pending_events)

    return run_command(store, decide_events)


def lift_suppressions(
    store: Store, addresses: Sequence[str], lift_filter: LiftFilter, audit_info: AuditInfo, as_tenant: bool
) -> bool:
    """Return False if no suppression of `addresses` matches `lift_filter`.

    With `as_tenant`, the operator's suppressions stay. Raise OperatorSuppressionError if only those match.
    """
    recipient_ids = [store.id_factory.compute_recipient_id(to) for to in addresses]

    def decide_events(unit_of_work: UnitOfWork) -> bool:
        require_active_ledger(unit_of_work)
        recipients = unit_of_work.load_aggregates(Recipient, recipient_ids).values()
        for recipient in recipients:
            for event in suppression_rules.lift_suppressions(recipient, lift_filter, audit_info.actor, as_tenant):
                unit_of_work.append_with_personal_data(recipient, event, audit_info.personal_data)
        if unit_of_work.pending_events:
            return True
        if any(lift_filter.matches_entry(entry) for recipient in recipients for entry in recipient.suppressions):
            raise OperatorSuppressionError(
                f"the operator added this suppression, so a key of the tenant {quote_value(lift_filter.tenant or '')}"
                " cannot lift it. Ask the operator."
            )
        return False

    return run_command(store, decide_events)


def build_delivery_evidence(
    delivery: Delivery, policy: ChannelPolicy | None, occurred_at_ms: int | None, all_categories: bool
) -> Evidence:
    """Return the evidence that a provider's report on `delivery` gives."""
    intent = delivery.intent
    channel = get_channel_traits(intent.channel, policy, intent.medium)
    return Evidence(channel, intent.tenant, None if all_categories else intent.category, occurred_at_ms)


def append_recipient_events(
    unit_of_work: UnitOfWork, recipient: Recipient, events: Iterable[ev.Event], to: str | None
) -> None:
    """Append `events`, and store `to` with each new suppression. Pass None for an address that was erased."""
    for event in events:
        is_suppression = isinstance(event, ev.RecipientSuppressed)
        unit_of_work.append_with_personal_data(recipient, event, {"to": to} if to and is_suppression else None)


def suppress_on_evidence(
    unit_of_work: UnitOfWork,
    delivery: Delivery,
    to: str,
    source: str,
    occurred_at_ms: int | None,
    all_categories: bool,
    policy: ChannelPolicy,
) -> None:
    """Suppress `to` after the outcome of an attempt. If `delivery` was erased, `to` is not stored again."""
    recipient = load_recipient(unit_of_work, to)
    evidence = build_delivery_evidence(delivery, policy, occurred_at_ms, all_categories)
    key = suppression_rules.build_evidence_key(source, evidence)
    events = suppression_rules.record_evidence(recipient, key, evidence, unit_of_work.now_ms)
    append_recipient_events(unit_of_work, recipient, events, None if delivery.erased else to)
