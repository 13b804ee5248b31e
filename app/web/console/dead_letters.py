"""The dead-letter pages: groups by channel and cause, a preview of one group, and its bulk retry or discard."""

from collections import Counter
from typing import Any

from starlette.responses import Response

from sendbook.commands.bulk import BulkResult
from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.web.console.context import AuthenticatedContext
from sendbook.web.console.delivery import parse_expiry
from sendbook.web.console.formatting import format_count

# The error codes and the listed deliveries come from this many of the oldest.
PREVIEW_SAMPLE_SIZE = 100
_MAX_LISTED_DELIVERIES = 10


def render_dead_letters(context: AuthenticatedContext) -> Response:
    groups = context.ledger.dead_letters(tenant=context.resolve_tenant())
    return context.render_template("dead_letters.html", groups=groups)


def preview_group(context: AuthenticatedContext) -> Response:
    """Return a summary of one group, with forms that retry or discard it."""
    ledger, filters = context.ledger, _get_group_filters(context)
    preview = ledger.cancel_all(**filters, preview=True)
    sample = list(ledger.list(**filters, status="failed", limit=PREVIEW_SAMPLE_SIZE)) if preview.matched else []
    newest = next(ledger.list(**filters, status="failed", limit=1, newest_first=True), None) if sample else None
    if newest is None:
        return context.redirect_to("/dead-letters", "No dead letters are left in that group.", "info")
    error_counts = Counter(delivery.attempt_log[-1].code for delivery in sample if delivery.attempt_log)
    return context.render_template(
        "dead_letter_preview.html",
        selection=filters | {"position": preview.position},
        group_size=preview.matched,
        first_recorded_at=sample[0].recorded_at,
        last_recorded_at=newest.recorded_at,
        sample_size=len(sample),
        listed_deliveries=sample[:_MAX_LISTED_DELIVERIES],
        may_have_arrived_count=preview.may_have_arrived,
        error_counts=[(code, count) for code, count in error_counts.most_common(5) if code],
        holds=[
            hold
            for hold in context.list_holds()
            if hold.channel in (ALL_CHANNELS, filters["channel"]) and not hold.destination
        ][:3],
    )


def retry_group(context: AuthenticatedContext) -> Response:
    arguments = _get_previewed_filters(context) | context.get_params("per_second") | context.audit_info
    result = context.ledger.retry_all(**arguments, expires_at=parse_expiry(context))
    return _redirect_with_summary(context, result, result.results["retrying"], "queued again")


def discard_group(context: AuthenticatedContext) -> Response:
    result = context.ledger.cancel_all(**_get_previewed_filters(context), **context.audit_info)
    cancelled_count = result.results["stopped"] + result.results["may-still-arrive"]
    return _redirect_with_summary(context, result, cancelled_count, "discarded")


def _get_group_filters(context: AuthenticatedContext) -> dict[str, Any]:
    return context.require_params("channel", "cause") | {"tenant": context.resolve_tenant()}


def _get_previewed_filters(context: AuthenticatedContext) -> dict[str, Any]:
    return _get_group_filters(context) | context.require_params("position")


def _redirect_with_summary(
    context: AuthenticatedContext, result: BulkResult, changed_count: int, verb: str
) -> Response:
    """Redirect with a notice. A browser shows only the second response of a double click, so it must be complete."""
    repeated_count = result.results["already-retried"] + result.results["already-cancelled"]
    counts = [(changed_count, verb)] if changed_count or not repeated_count else []
    counts += [(repeated_count, f"already {verb}")] if repeated_count else []
    notice = " ".join(f"{format_count(count, 'delivery', 'deliveries')} {text}." for count, text in counts)
    if stale_count := result.results["changed"]:
        notice += f" {stale_count:,} left unchanged: its status has changed since the preview."
    notice += "".join(f" {count:,} left unchanged: {reason}." for reason, count in result.refusals.most_common(3))
    is_complete = 0 < changed_count + repeated_count == result.matched
    return context.redirect_to("/dead-letters", notice, "success" if is_complete else "warning")
