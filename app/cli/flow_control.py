"""The `pause`, `resume` and `holds` commands."""

from typing import Annotated

import typer

from sendbook.cli import context, output, parameters
from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.projections.queries.holds import Hold
from sendbook.projections.queries.resume_text import describe_resume_effects
lazy from sendbook.client import Ledger

_Channel = Annotated[str, typer.Argument(metavar="CHANNEL", help="A channel's name, or '*' for all.")]
_RESULT_MESSAGES = frozendict(
    {
        "paused": "Paused {}. Sends that are in flight will finish.",
        "already-paused": "Nothing was changed: {} was paused already.",
        "resumed": "Resumed {}.",
        "not-paused": "Nothing was changed: there is no pause of {}. `sendbook holds` lists the pauses.",
    }
)


def pause_channel(channel: _Channel, actor: parameters.Actor = None, reason: parameters.Reason = None) -> None:
    """Hold a channel's deliveries on all workers. They spend no attempts, and can still expire."""
    create = context.is_create_allowed()
    result = context.query_ledger(lambda ledger: ledger.pause(channel, actor=actor, reason=reason), create=create)
    _print_pause_result(result, channel)


def resume_channel(channel: _Channel, actor: parameters.Actor = None, reason: parameters.Reason = None) -> None:
    """Undo a pause."""

    def resume(ledger: Ledger) -> tuple[str, list[Hold], list[Hold]]:
        holds_before = ledger.holds(masked=True)
        return ledger.resume(channel, actor=actor, reason=reason), holds_before, ledger.holds(masked=True)

    result, holds_before, holds_after = context.query_ledger(resume)
    notes = describe_resume_effects(channel, holds_before, holds_after)
    if result == "still-paused":
        output.print_result({"result": result}, *notes)
    else:
        _print_pause_result(result, channel, *notes)


def _print_pause_result(result: str, channel: str, *notes: str) -> None:
    message = _RESULT_MESSAGES[result].format("every channel" if channel == ALL_CHANNELS else channel)
    output.print_result({"result": result}, message, *notes)


def list_holds(tenant: parameters.Tenant = None, limit: parameters.Limit = None) -> None:
    """List the pauses, open breakers and missing workers that are holding deliveries back."""
    with context.open_ledger() as ledger:
        holds = ledger.holds(tenant=tenant)
    # Only its channel can name a destination that differs from the address.
    if unnamed_hold := next((hold for hold in holds if hold.destination and not hold.destination_name), None):
        with context.open_ledger_for_address(unnamed_hold.destination) as ledger:
            holds = ledger.holds(tenant=tenant)
    output.print_listing(holds, _build_hold_row, "Nothing is being held.", limit)


def _build_hold_row(hold: Hold) -> output.TableRow:
    return {
        "Channel": hold.channel,
        "Held by": "move to another database" if hold.moved else "no worker" if hold.kind == "worker" else hold.kind,
        "Destination": hold.destination_name or hold.destination,
        "Tenant": hold.tenant,
        "Since": hold.at,
        "Next probe": "next attempt" if hold.is_probe_due else hold.next_probe_at,
        "Expired": hold.expired or None,
        "Actor": hold.actor,
        "Reason": hold.reason,
    }
