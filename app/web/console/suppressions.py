"""The suppressions page, and its add and lift forms."""

from typing import Any

from starlette.responses import Response

from sendbook.config import get_group_channels
from sendbook.ledger.domain.recipient import ChannelTraits
from sendbook.ledger.domain.suppression_rules import can_tenant_lift
from sendbook.projections.queries.search import SearchQuery
from sendbook.projections.queries.status import DeliveryStatus
from sendbook.projections.queries.suppressions import Suppression
from sendbook.web.console.context import AuthenticatedContext
from sendbook.web.console.pagination import PAGE_SIZE, paginate_rows

_PAGE_PATH = "/suppressions"


def render_suppressions(context: AuthenticatedContext) -> Response:
    address, after = context.params.get("to"), SearchQuery.parse(context.get_params("after")).after
    suppressions = context.ledger.suppressions(address, tenant=context.tenant, after=after, limit=PAGE_SIZE + 1)
    rows, next_cursor = paginate_rows(suppressions)
    liftable_cursors = {row.cursor for row in rows if not context.tenant or can_tenant_lift(row.to_key(), row.actor)}
    return context.render_template(
        "suppressions.html", rows=rows, next_cursor=next_cursor, liftable_cursors=liftable_cursors
    )


def add_suppression(context: AuthenticatedContext) -> Response:
    if context.ledger.suppress(**_build_arguments(context)) == "already-suppressed":
        return context.redirect_to(_PAGE_PATH, "That address was already suppressed.", "info")
    return context.redirect_to(_PAGE_PATH, "Suppressed. This also stops messages that are still waiting.")


def lift_suppression(context: AuthenticatedContext) -> Response:
    """Lift the suppression of one row, which `cursor` identifies."""
    if all_tenants := "all_tenants" in context.params:
        context.require_whole_ledger()
    selection = context.get_params("source", "cursor")
    result = context.ledger.unsuppress(**_build_arguments(context), **selection, all_tenants=all_tenants or None)
    if result == "not-suppressed":
        warning = " It has another suppression." if result.remaining else ""
        message = f"That address had no such suppression, so nothing changed.{warning}"
        return context.redirect_to(_PAGE_PATH, message, "warning")
    if result.remaining:
        return context.redirect_to(_PAGE_PATH, "Lifted, but the address has another suppression.", "warning")
    return context.redirect_to(_PAGE_PATH, "Lifted. Messages that it stopped are sent only if you retry them.")


def list_applicable_suppressions(context: AuthenticatedContext, delivery: DeliveryStatus) -> list[Suppression]:
    """Return the suppressions that would block `delivery`."""
    if not delivery.to:
        return []
    channels, traits = context.ledger.channels, ChannelTraits(delivery.channel)
    if channel := channels.get(delivery.channel):
        group = channel.suppression_group
        group_channels = get_group_channels(channels, group)
        traits = ChannelTraits(delivery.channel, channel.medium, group, group_channels, channel.uses_address)
    return [
        suppression
        for suppression in context.ledger.suppressions(delivery.to, tenant=context.tenant)
        if suppression.to_key().covers_message(delivery.tenant, delivery.category, traits)
    ]


def _build_arguments(context: AuthenticatedContext) -> dict[str, Any]:
    scope = context.get_params("category", "medium", "channel") | {"tenant": context.resolve_tenant()}
    return context.require_params("to") | scope | context.audit_info | {"as_tenant": context.tenant is not None}
