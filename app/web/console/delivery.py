"""The page of one delivery, with its status, timeline and message, and its cancel and retry forms."""

import json
import secrets
from datetime import UTC, datetime
from itertools import groupby

from starlette.responses import Response

from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.events import DeliveryRestored, ReceiptRecorded
from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.domain.times import parse_duration
from sendbook.projections.queries.history import HistoryLine
from sendbook.projections.queries.status import DeliveryStatus
from sendbook.web.console.context import AuthenticatedContext
from sendbook.web.console.pagination import PAGE_SIZE
from sendbook.web.console.status_explanations import MOVED_EXPLANATION, describe_status, has_uncertain_attempt
from sendbook.web.console.suppressions import list_applicable_suppressions
from sendbook.web.console.timeline import TimelineEntry, build_stages

MAX_DISPLAYED_CHARS = 5000
_OPEN_STATUSES = (Status.QUEUED, Status.SENDING, Status.DELAYED, Status.UNCERTAIN)
_ACCEPTED_STATUSES = (Status.SENT, Status.DELIVERED)
_CANCEL_NOTICES = frozendict(
    {
        "stopped": "Cancelled. It will not be sent.",
        "may-still-arrive": "Cancelled, but an attempt may already have been handed off, and may still arrive.",
        "too-late": "Too late to cancel: it had already been accepted, or had ended.",
    }
)


def render_delivery(context: AuthenticatedContext) -> Response:
    ledger, tenant, delivery = context.ledger, context.tenant, get_requested_delivery(context)
    lines = ledger.history(delivery.id, tenant=tenant, masked=not context.can_read_content)
    entries = [TimelineEntry(line, _get_receipt_kind(context, delivery, line)) for line in lines]
    targets = ledger.deliveries(delivery.notification_id, tenant=tenant) if delivery.targets > 1 else []
    is_open = delivery.status in _OPEN_STATUSES
    holds = ledger.holds(tenant=tenant, masked=True) if is_open else []
    is_moved = any(hold.moved for hold in holds)
    is_unserved = any((hold.kind, hold.channel) == ("worker", delivery.channel) for hold in holds)
    return context.render_template(
        "delivery.html",
        delivery=delivery,
        explanation=MOVED_EXPLANATION if is_moved else describe_status(delivery),
        has_no_worker=is_unserved and delivery.waiting_for != "worker",
        is_open=is_open,
        accepted_statuses=_ACCEPTED_STATUSES,
        active_target=_find_active_fallback_target(context, delivery) if targets and delivery.cause else None,
        is_moved=is_moved,
        is_restored=not has_uncertain_attempt(delivery) and any(line.type == DeliveryRestored.type for line in lines),
        stages=build_stages(delivery, entries),
        entries_by_day=[(day, list(group)) for day, group in groupby(entries, lambda entry: entry.line.at.date())],
        recipient_history=ledger.history(delivery.id, tenant=tenant, for_recipient=True),
        message_parts=_get_message_parts(context, delivery) if context.can_read_content else {},
        suppressions=list_applicable_suppressions(context, delivery),
        targets=targets[:PAGE_SIZE],
        # The idempotency key of the retry form, so that a double click or a reload sends no second copy.
        command_key=secrets.token_hex(16),
    )


def cancel_delivery(context: AuthenticatedContext) -> Response:
    delivery_id = get_requested_delivery(context).id
    result = context.ledger.cancel(delivery_id, tenant=context.tenant, **context.audit_info)
    path = f"/deliveries/{delivery_id}"
    return context.redirect_to(path, _CANCEL_NOTICES[result], "success" if result == "stopped" else "warning")


def retry_delivery(context: AuthenticatedContext) -> Response:
    delivery_id = get_requested_delivery(context).id
    if "to" in context.params:
        # Redirecting a message to an arbitrary address discloses its content.
        context.require_scope("content")
    retry = context.ledger.retry(
        delivery_id,
        tenant=context.tenant,
        to=context.params.get("to"),
        new_copy="new_copy" in context.params,
        expires_at=parse_expiry(context),
        command_key=context.params.get("command_key"),
        **context.audit_info,
    )
    path = f"/deliveries/{delivery_id}"
    if retry.result == "already-retried":
        return context.redirect_to(path, "That retry was already made, so nothing changed.", "info")
    return context.redirect_to(path, f"Queued again{' as a new copy' if retry.new_copy else ''}.")


def parse_expiry(context: AuthenticatedContext) -> datetime | None:
    """Return the current time plus the `expires_in` parameter, or None without that parameter."""
    if "expires_in" not in context.params:
        return None
    try:
        return datetime.now(UTC) + parse_duration(context.params["expires_in"])
    except ValueError as error:
        raise InvalidInput(f"expires_in: {error}.") from None


def get_requested_delivery(context: AuthenticatedContext) -> DeliveryStatus:
    """Return the delivery that the `id` path parameter identifies."""
    return context.ledger.status(context.request.path_params["id"], tenant=context.tenant)


def _find_active_fallback_target(context: AuthenticatedContext, delivery: DeliveryStatus) -> DeliveryStatus | None:
    """Return the target of the delivery's fallback chain that has the message or is being tried, if there is one."""
    [intent] = context.ledger.event_page(delivery.cursor - 1, 1).events
    if not intent.data.get("fallback"):
        return None
    target = context.ledger.status(delivery.notification_id, tenant=context.tenant)
    return None if target.cause else target


def _get_receipt_kind(context: AuthenticatedContext, delivery: DeliveryStatus, line: HistoryLine) -> str | None:
    """Return the kind of the receipt that `line` records, or None for other events and for earlier generations."""
    if line.type != ReceiptRecorded.type or line.position is None:
        return None
    [event] = context.ledger.event_page(line.position - 1, 1).events
    generation = int(delivery.handoff_key.partition("-")[2] or 1)
    return event.data["kind"] if event.data.get("edition", 1) == generation else None


def _get_message_parts(context: AuthenticatedContext, delivery: DeliveryStatus) -> dict[str, str]:
    """Return the truncated text of each non-empty part of the message, by heading."""
    message = context.ledger.message(delivery.id, tenant=context.tenant)
    if message is None:
        return {}
    parts = {
        "Subject": message.subject,
        "Body": message.body,
        "HTML source": message.html,
        "Data": None if message.data is None else json.dumps(message.data, ensure_ascii=False),
        "Attachments": "\n".join(f"{file.filename} ({len(file.content):,} bytes)" for file in message.attachments),
    }
    return {heading: _truncate_text(text) for heading, text in parts.items() if text}


def _truncate_text(text: str) -> str:
    omitted_chars = len(text) - MAX_DISPLAYED_CHARS
    return f"{text[:MAX_DISPLAYED_CHARS]}\n… and {omitted_chars:,} more characters" if omitted_chars > 0 else text
