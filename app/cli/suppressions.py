"""The `suppress`, `unsuppress` and `suppressions` commands."""

from typing import Annotated

import typer

from sendbook.cli import context, output, parameters
from sendbook.cli.parameters import build_option
from sendbook.ledger.domain.addresses import Medium
from sendbook.projections.queries.suppressions import Suppression

_Address = Annotated[str | None, typer.Argument(metavar="ADDRESS", help="The recipient.")]
_To = Annotated[str | None, build_option("The same as ADDRESS.", "ADDRESS")]
_Tenant = Annotated[str | None, build_option("For this tenant only.", "NAME")]
_AllTenants = Annotated[
    bool | None,
    typer.Option(
        "--all-tenants/--no-tenant", help="For every tenant, or for messages that have none.", show_default=False
    ),
]
_Category = Annotated[str | None, build_option("In this category only.", "NAME")]
_Medium = Annotated[Medium | None, typer.Option(help="For this medium only.", show_default=False)]
_Channel = Annotated[str | None, build_option("On this channel only.", "NAME")]
_RESULT_MESSAGES = frozendict(
    {
        "suppressed": "Suppressed {}.",
        "already-suppressed": "Nothing was changed: {} was suppressed already.",
        "lifted": "Lifted the suppression of {}. What it stopped is sent only if you retry it.",
        "not-suppressed": "Nothing was changed: {} has no suppression of that scope.",
    }
)


def suppress_address(
    address: _Address = None,
    to: _To = None,
    tenant: _Tenant = None,
    all_tenants: _AllTenants = None,
    category: _Category = None,
    medium: _Medium = None,
    channel: _Channel = None,
    actor: parameters.Actor = None,
    reason: parameters.Reason = None,
) -> None:
    """Stop sending to an address, also what is queued for it. By default, for every tenant and channel."""
    to = _require_one_address(address, to)
    with context.open_ledger_for_address(to, create=context.is_create_allowed()) as ledger:
        result = ledger.suppress(
            to,
            tenant=tenant,
            all_tenants=all_tenants,
            category=category,
            medium=medium,
            channel=channel,
            actor=actor,
            reason=reason,
        )
    output.print_result({"result": result}, _RESULT_MESSAGES[result].format(to))


def unsuppress_address(
    address: _Address = None,
    to: _To = None,
    tenant: _Tenant = None,
    all_tenants: _AllTenants = None,
    category: _Category = None,
    medium: _Medium = None,
    channel: _Channel = None,
    source: Annotated[str | None, build_option("From this source only, such as hard-bounce.", "NAME")] = None,
    cursor: Annotated[int | None, build_option("Only the suppression that has this cursor.", "N")] = None,
    actor: parameters.Actor = None,
    reason: parameters.Reason = None,
) -> None:
    """Lift an address's suppressions of exactly this tenant and category, and list those that remain."""
    to = _require_one_address(address, to)
    with context.open_ledger_for_address(to) as ledger:
        result = ledger.unsuppress(
            to,
            tenant=tenant,
            all_tenants=all_tenants,
            category=category,
            medium=medium,
            channel=channel,
            source=source,
            cursor=cursor,
            actor=actor,
            reason=reason,
        )
    fields: dict[str, object] = {"result": str(result)}
    lines = [_RESULT_MESSAGES[result].format(to)]
    if result.remaining:
        fields |= {"still_suppressed": True, "remaining": result.remaining}
        lines += ["The address is still suppressed. Lift one of these with the option shown:"]
        lines += map(_describe_remaining_suppression, result.remaining)
    output.print_result(fields, *lines)


def _describe_remaining_suppression(suppression: Suppression) -> str:
    tenants = f"tenant {suppression.tenant}" if suppression.tenant else "messages with no tenant"
    categories = f"category {suppression.category}" if suppression.category else "every category"
    scope = f"{'every tenant' if suppression.all_tenants else tenants}, {categories}, {suppression.describe_channels()}"
    return f"  --cursor {suppression.cursor}  {suppression.source}: {scope}"


def _require_one_address(address: str | None, to: str | None) -> str:
    """Return whichever of the ADDRESS argument and the --to option is set."""
    if (address is None) == (to is None):
        raise typer.BadParameter("give one address.")
    return address or to or ""


def list_suppressions(
    to: Annotated[str | None, build_option("Only this recipient's.", "ADDRESS")] = None,
    tenant: parameters.Tenant = None,
    limit: parameters.Limit = None,
) -> None:
    """List the suppressions in force, newest first."""
    empty_text = "No address is suppressed."
    if tenant:
        empty_text = "No suppression names this tenant. Omit --tenant to include those that cover every tenant."
    with context.open_ledger_for_address(to) as ledger:
        output.print_listing(ledger.suppressions(to, tenant=tenant), _build_suppression_row, empty_text, limit)


def _build_suppression_row(suppression: Suppression) -> output.TableRow:
    return {
        "To": suppression.to or "(erased)",
        "Tenant": "(all)" if suppression.all_tenants else suppression.tenant or "(none)",
        "Category": suppression.category or "(all)",
        "Medium": suppression.medium or (None if suppression.channel else "(all)"),
        "Channel": _format_channel(suppression),
        "Source": suppression.source,
        "Since": suppression.at,
        "Actor": suppression.actor,
        "Reason": suppression.reason,
    }


def _format_channel(suppression: Suppression) -> str | None:
    if suppression.suppression_group:
        return f"{suppression.channel} (group {suppression.suppression_group})"
    return suppression.channel or (None if suppression.medium else "(all)")
