"""Converts a delivery's history to the timeline entries and the five stages on its page."""

from collections.abc import Sequence
from typing import NamedTuple

from sendbook.projections.queries.history import HistoryLine
from sendbook.projections.queries.status import DeliveryStatus
from sendbook.web.console.status_explanations import Badge, Severity

EVENT_BADGES = frozendict(
    {
        "intent-recorded": Badge("Intent", "info"),
        "duplicate-ignored": Badge("Duplicate", "neutral"),
        "conflict-refused": Badge("Conflict", "warning"),
        "attempt-started": Badge("Attempt", "info"),
        "attempt-released": Badge("Not sent", "neutral"),
        "attempt-failed": Badge("Attempt failed", "error"),
        "attempt-uncertain": Badge("No clear answer", "warning"),
        "lookup-recorded": Badge("Lookup", "neutral"),
        "sink-accepted": Badge("Acceptance", "success"),
        "acknowledged": Badge("Acknowledgement", "success"),
        "retry-scheduled": Badge("Wait", "neutral"),
        "receipt-recorded": Badge("Receipt", "info"),
        "dead-lettered": Badge("Dead letter", "error"),
        "expired": Badge("Expiry", "error"),
        "suppressed": Badge("Suppression", "warning"),
        "cancelled": Badge("Cancellation", "warning"),
        "retry-authorized": Badge("Manual retry", "info"),
        "fallback-started": Badge("Fallback", "info"),
        "step-extended": Badge("More time", "neutral"),
        "delivery-restored": Badge("Restored", "warning"),
        "content-erased": Badge("Erasure", "neutral"),
        "held": Badge("Held now", "warning"),
    }
)
# In descending order of precedence.
_RECEIPT_BADGES = frozendict(
    {
        "bounced": Badge("Bounced", "error"),
        "delivered": Badge("Delivered", "success"),
        "complained": Badge("Reported as spam", "warning"),
        "opted-out": Badge("Opted out", "warning"),
        "opted-in": Badge("Opted in", "info"),
        "delayed": Badge("Delayed", "warning"),
        "accepted": Badge("Accepted only", "info"),
        "unreadable": Badge("Unreadable", "neutral"),
    }
)


class TimelineEntry(NamedTuple):
    """`receipt_kind` is set only if `line` records a receipt for the delivery's current generation."""

    line: HistoryLine
    receipt_kind: str | None

    @property
    def badge(self) -> Badge:
        label, severity = EVENT_BADGES[self.line.type]
        return Badge(label, _RECEIPT_BADGES[self.receipt_kind].severity if self.receipt_kind else severity)


class Stage(NamedTuple):
    """`severity` is None for a stage that was not reached."""

    name: str
    text: str = "None"
    severity: Severity | None = None


def build_stages(delivery: DeliveryStatus, entries: Sequence[TimelineEntry]) -> list[Stage]:
    """Return the five stages, from the entries since the last manual retry, so that earlier receipts don't count."""
    retry_indexes = (index for index, entry in enumerate(entries) if entry.line.type == "retry-authorized")
    current_entries = entries[max(retry_indexes, default=0) :]
    event_types = [entry.line.type for entry in current_entries]
    attempt_count = event_types.count("attempt-started") - event_types.count("attempt-released")
    is_acknowledged = "acknowledged" in event_types
    return [
        Stage("Intent", "Recorded", "success"),
        Stage("Attempt", f"{attempt_count} started", "success") if attempt_count else Stage("Attempt"),
        _build_acceptance_stage(delivery, event_types, attempt_count),
        Stage("Acknowledgement", "No more attempts", "success") if is_acknowledged else Stage("Acknowledgement"),
        _build_receipt_stage({entry.receipt_kind for entry in current_entries}),
    ]


def _build_acceptance_stage(delivery: DeliveryStatus, event_types: list[str], attempt_count: int) -> Stage:
    if "sink-accepted" in event_types:
        return Stage("Acceptance", "The provider took it", "success")
    if not attempt_count:
        return Stage("Acceptance")
    if delivery.may_have_arrived:
        return Stage("Acceptance", "Unknown", "warning")
    if delivery.cause is None:
        return Stage("Acceptance", "Not yet", "warning")
    return Stage("Acceptance", "Not accepted", "error")


def _build_receipt_stage(receipt_kinds: set[str | None]) -> Stage:
    """Return the stage for the receipt kind with the highest precedence, because receipts arrive in any order."""
    for receipt_kind, badge in _RECEIPT_BADGES.items():
        if receipt_kind in receipt_kinds:
            return Stage("Receipt", badge.label, badge.severity)
    return Stage("Receipt")
