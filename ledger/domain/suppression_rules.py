"""The rules for adding and lifting suppressions. Each function returns the events for a recipient's stream."""

from typing import Any, Literal, NamedTuple

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.errors import SendbookError
from sendbook.ledger.domain.fallback import SYSTEM_ACTOR
from sendbook.ledger.domain.recipient import (
    HARD_BOUNCE,
    MANUAL,
    OPTED_OUT,
    RECIPIENT_ACTOR,
    ChannelTraits,
    Recipient,
    SuppressionEntry,
    SuppressionKey,
    SuppressionScope,
    is_same_category,
)


class OperatorSuppressionError(SendbookError):
    """A tenant tried to lift only suppressions that the ledger's operator added."""


class Evidence(NamedTuple):
    """A provider's report about a recipient on `channel`. A `category` of None concerns all categories.

    `occurred_at` is None if the provider gave no time. Such a report is newer than all that were recorded before it.
    """

    channel: ChannelTraits
    tenant: str | None
    category: str | None = None
    occurred_at: int | None = None
    all_tenants: bool = False


class LiftFilter(NamedTuple):
    """Selects suppressions. `category` must be equal, and any other field that is None matches every value.

    Without `tenant`, it selects those that name no tenant. `position` selects one entry, whatever the omitted fields.
    """

    tenant: str | None = None
    all_tenants: bool | None = None
    category: str | None = None
    medium: Medium | None = None
    channel: str | None = None
    source: str | None = None
    position: int | None = None

    def matches_entry(self, entry: SuppressionEntry) -> bool:
        scope = entry.scope
        optional_pairs = (
            (self.tenant, scope.tenant),
            (self.all_tenants, scope.all_tenants),
            (self.medium, scope.medium),
            (self.channel, scope.channel),
            (self.source, entry.source),
            (self.position, entry.position),
        )
        if any(expected not in (None, actual) for expected, actual in optional_pairs):
            return False
        has_category = is_same_category(self.category, scope.category)
        if self.position is not None:
            return has_category or self.category is None
        return has_category and self.tenant == scope.tenant


def suppress_recipient(recipient: Recipient, key: SuppressionKey, actor: str) -> list[ev.Event]:
    """Add the suppression `key`, unless it exists."""
    if _find_entry(recipient, key):
        return []
    return [ev.RecipientSuppressed(actor=actor, **_get_event_fields(key))]


def lift_suppressions(recipient: Recipient, lift_filter: LiftFilter, actor: str, as_tenant: bool) -> list[ev.Event]:
    """Lift the suppressions that match `lift_filter`. With `as_tenant`, keep those that the operator added."""
    return [
        _build_lift_event(entry, actor)
        for entry in recipient.suppressions
        if lift_filter.matches_entry(entry) and (not as_tenant or can_tenant_lift(entry.key, entry.actor))
    ]


def can_tenant_lift(key: SuppressionKey, actor: str) -> bool:
    """Return True if the tenant itself, a provider's report or the recipient caused the suppression."""
    return key.origin == "tenant" or (key.source != MANUAL and actor in (SYSTEM_ACTOR, RECIPIENT_ACTOR))


def build_evidence_key(source: str, evidence: Evidence, is_email: bool = False) -> SuppressionKey:
    """Return the suppression that `evidence` justifies. `is_email` marks bounce mail, which proves the medium.

    An opt-out covers its channel and group. A bounce or complaint covers its medium, or its channel if it has none.
    """
    channel = evidence.channel
    scope = SuppressionScope(
        evidence.tenant, None if source == HARD_BOUNCE else evidence.category, evidence.all_tenants
    )
    if source == OPTED_OUT:
        scope = scope._replace(channel=channel.name, suppression_group=channel.suppression_group)
        return SuppressionKey(scope, source, "provider")
    if channel.medium:
        return SuppressionKey(scope._replace(medium=channel.medium), source)
    return SuppressionKey(scope._replace(medium="email" if is_email else None, channel=channel.name), source)


def record_evidence(recipient: Recipient, key: SuppressionKey, evidence: Evidence, now_ms: int) -> list[ev.Event]:
    """Add the suppression `key`, unless `evidence` is stale. A newer opt-out replaces its entry, to keep its time."""
    if _is_stale(recipient, key, evidence):
        return []
    if key.origin != "provider":
        return suppress_recipient(recipient, key, SYSTEM_ACTOR)
    occurred_at = evidence.occurred_at or now_ms
    if (entry := _find_entry(recipient, key)) and occurred_at <= (entry.occurred_at or 0):
        return []
    return [ev.RecipientSuppressed(actor=SYSTEM_ACTOR, occurred_at=occurred_at, **_get_event_fields(key))]


def has_suppression(recipient: Recipient, key: SuppressionKey) -> bool:
    return _find_entry(recipient, key) is not None


def record_opt_in(recipient: Recipient, evidence: Evidence, now_ms: int) -> list[ev.Event]:
    """Lift the provider's earlier opt-outs on the channel and its group, in every category, and keep the time.

    If `evidence.tenant` is None, this applies to all tenants.
    """
    channel, occurred_at = evidence.channel, evidence.occurred_at
    opt_in = ev.OptInRecorded(
        occurred_at=occurred_at or now_ms,
        tenant=evidence.tenant,
        channel=channel.name,
        suppression_group=channel.suppression_group,
    )
    lift_events: list[ev.Event] = [
        _build_lift_event(entry, SYSTEM_ACTOR, "opted-in")
        for entry in recipient.suppressions
        if entry.key.origin == "provider"
        and evidence.tenant in (None, entry.scope.tenant)
        and channel.shares_opt_outs_with(entry.scope.channel, entry.scope.suppression_group)
        and (occurred_at is None or (entry.occurred_at or 0) <= occurred_at)
    ]
    return lift_events if opt_in in recipient.opt_ins else [opt_in, *lift_events]


def lift_provisional_opt_out(recipient: Recipient, receipt_identity: bytes) -> list[ev.Event]:
    """Lift the suppression that the receipt caused while it was unmatched, if it is still in force."""
    entries = [entry for entry in recipient.suppressions if entry.key.receipt == receipt_identity]
    return [_build_lift_event(entry, SYSTEM_ACTOR, "receipt-matched") for entry in entries]


def _is_stale(recipient: Recipient, key: SuppressionKey, evidence: Evidence) -> bool:
    """Return True if `evidence` precedes a lifting or an opt-in, as when a token is registered again after a bounce."""
    if (occurred_at := evidence.occurred_at) is None:
        return False
    was_lifted = any(
        occurred_at < lifted_at and lifted.source == key.source and lifted.scope.includes_scope(key.scope)
        for lifted, lifted_at in recipient.lifted_at.items()
    )
    has_opted_in = key.origin == "provider" and any(
        occurred_at < opt_in.occurred_at
        and opt_in.tenant in (None, key.scope.tenant)
        and evidence.channel.shares_opt_outs_with(opt_in.channel, opt_in.suppression_group)
        for opt_in in recipient.opt_ins
    )
    return was_lifted or has_opted_in


def _find_entry(recipient: Recipient, key: SuppressionKey) -> SuppressionEntry | None:
    """Return the entry that has `key`, ignoring the case of the category."""
    for entry in recipient.suppressions:
        scope = key.scope._replace(category=entry.scope.category)
        if entry.key == key._replace(scope=scope) and is_same_category(key.scope.category, scope.category):
            return entry
    return None


def _get_event_fields(key: SuppressionKey) -> dict[str, Any]:
    return {**key.scope._asdict(), "source": key.source, "origin": key.origin, "receipt": key.receipt}


def _build_lift_event(
    entry: SuppressionEntry, actor: str, cause: Literal["opted-in", "receipt-matched"] | None = None
) -> ev.SuppressionLifted:
    return ev.SuppressionLifted(actor=actor, cause=cause, **_get_event_fields(entry.key))
