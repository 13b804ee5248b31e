"""The `dead-letters` command, and `retry` and `cancel` for one delivery or in bulk."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from sendbook.cli import context, output, parameters
from sendbook.cli.parameters import build_option
from sendbook.commands.bulk import BulkResult
from sendbook.ledger.domain.lifecycle import Status
from sendbook.projections.queries.dead_letters import DeadLetterGroup

_Id = Annotated[str | None, typer.Argument(metavar="[ID]", help="An ID or key. With none, the filters choose.")]
_Status = Annotated[Status | None, typer.Option(help="Those with this status. By default, failed.", show_default=False)]
_Destination = Annotated[str | None, build_option("Only to this destination, as `holds` shows it.")]
_Preview = Annotated[bool, typer.Option("--preview", help="Only count those that match.")]
_Position = Annotated[str | None, build_option("Act only on those that the --preview with this position counted.")]
_CANCEL_MESSAGES = frozendict(
    {
        "stopped": "Stopped. It will not be sent.",
        "may-still-arrive": "No more attempts will be made, but one has been handed over and may still arrive.",
        "too-late": "Too late: it has already been sent, or has ended. Nothing was changed.",
    }
)


def list_dead_letters(
    channel: parameters.Channel = None, tenant: parameters.Tenant = None, limit: parameters.Limit = None
) -> None:
    """Count the failed deliveries by channel and cause. `list --status failed --cause C` shows a group."""
    with context.open_ledger() as ledger:
        groups = ledger.dead_letters(channel=channel, tenant=tenant)
        output.print_listing(groups, _build_group_row, "There are no dead letters.", limit)


def _build_group_row(group: DeadLetterGroup) -> output.TableRow:
    return {"Channel": group.channel, "Cause": group.cause, "Deliveries": group.deliveries}


def cancel_deliveries(
    id: _Id = None,
    tenant: parameters.Tenant = None,
    status: _Status = None,
    channel: parameters.Channel = None,
    cause: parameters.Cause = None,
    destination: _Destination = None,
    since: parameters.Since = None,
    until: parameters.Until = None,
    preview: _Preview = False,
    position: _Position = None,
    yes: parameters.Yes = False,
    actor: parameters.Actor = None,
    reason: parameters.Reason = None,
) -> None:
    """Stop a delivery, or all that match the filters. Cancelling a dead letter discards it."""
    filters = _validate_filters(
        id,
        preview,
        status=status,
        channel=channel,
        cause=cause,
        destination=destination,
        since=since,
        until=until,
        position=position,
    )
    if id is None:
        # The configured channels tell an unused channel from a mistyped one.
        with context.open_ledger_for_address(channel) as ledger:
            cancel_all = partial(ledger.cancel_all, tenant=tenant, actor=actor, reason=reason)
            _run_bulk_operation("cancel", cancel_all, filters, preview=preview, is_confirmed=yes)
        return
    result = context.query_ledger(lambda ledger: ledger.cancel(id, tenant=tenant, actor=actor, reason=reason))
    output.print_result({"result": result}, _CANCEL_MESSAGES[result])
    if result == "too-late":
        raise typer.Exit(1)


def retry_deliveries(
    id: _Id = None,
    to: Annotated[str | None, build_option("Send to this corrected address.", "ADDRESS")] = None,
    expires_at: Annotated[str | None, build_option("A new time after which not to send.", "TIME")] = None,
    new_copy: Annotated[bool, typer.Option("--new-copy", help="Send again what the provider has accepted.")] = False,
    command_key: Annotated[str | None, build_option("Repeating the command with this key never retries twice.")] = None,
    tenant: parameters.Tenant = None,
    status: _Status = None,
    channel: parameters.Channel = None,
    cause: parameters.Cause = None,
    destination: _Destination = None,
    since: parameters.Since = None,
    until: parameters.Until = None,
    per_second: Annotated[float, typer.Option(help="In bulk, how many fall due each second.")] = 100,
    preview: _Preview = False,
    position: _Position = None,
    yes: parameters.Yes = False,
    actor: parameters.Actor = None,
    reason: parameters.Reason = None,
) -> None:
    """Authorize new attempts for a delivery that has ended, or for all that match the filters."""
    filters = _validate_filters(
        id,
        preview,
        status=status,
        channel=channel,
        cause=cause,
        destination=destination,
        since=since,
        until=until,
        position=position,
    )
    if id is None and (to or new_copy or command_key):
        raise typer.BadParameter("--to, --new-copy and --command-key need an ID.")
    retry_options: dict[str, Any] = {"tenant": tenant, "expires_at": expires_at, "actor": actor, "reason": reason}
    with context.open_ledger("channels") as ledger:
        if id is None:
            retry_all = partial(ledger.retry_all, per_second=per_second, **retry_options)
            _run_bulk_operation("retry", retry_all, filters, preview=preview, is_confirmed=yes)
            return
        retried = ledger.retry(id, to=to, new_copy=new_copy, command_key=command_key, **retry_options)
    if retried.result == "already-retried":
        message = "It has been retried already. Nothing was changed."
    elif retried.new_copy:
        message = f"Retrying as a new copy, under the new handoff key {retried.handoff_key}."
    else:
        message = f"Retrying under the same handoff key {retried.handoff_key}."
    output.print_result(retried, message)


def _validate_filters(id: str | None, preview: bool, **filter_options: object) -> dict[str, object]:
    """Return the filters that are set. Require either `id` or a filter, and reject `id` with a filter or `preview`."""
    filters = {name: value for name, value in filter_options.items() if value is not None}
    if id is not None and (filters or preview):
        raise typer.BadParameter(f"--{next(iter(filters), 'preview')} is for many deliveries. Leave it or the ID out.")
    # A script whose ID variable is empty must not act on every dead letter.
    if id is None and not filters.keys() - {"position"}:
        raise typer.BadParameter("give an ID, or a filter such as --channel, --cause or --status failed.")
    return filters


def _run_bulk_operation(
    verb: str, operation: Callable[..., BulkResult], filters: dict[str, object], *, preview: bool, is_confirmed: bool
) -> None:
    """Count the deliveries that match `filters`, get confirmation, and apply `operation` to them."""
    selection = operation(preview=True, **filters)
    match_count, status = selection.matched, filters.get("status", Status.FAILED)
    preview_text = f"This would {verb} {output.pluralize(match_count, f'{status} delivery', f'{status} deliveries')}."
    if selection.may_have_arrived:
        preview_text += f" {selection.may_have_arrived:,} of them may have arrived."
    if not (preview or match_count):
        message = f"No {status} delivery matches. Nothing was changed."
        output.print_result({"result": "done", **vars(selection)}, message)
        return
    if preview:
        hint = [f"To {verb} no others, replace --preview with --position {selection.position}."] if match_count else []
        output.print_result({"result": "preview", **vars(selection)}, preview_text, *hint)
        return
    if not is_confirmed:
        context.require_confirmation(preview_text)
    with output.track_progress(verb.capitalize(), match_count) as on_progress:
        result = operation(progress=on_progress, **filters | {"position": selection.position})
    breakdown = output.format_counts(result.results.most_common())
    summary = f"{result.matched:,} matched{breakdown and ': '}{breakdown}."
    output.print_result({"result": "done", **vars(result)}, summary)
    for rejection_reason, count in result.refusals.most_common():
        output.print_stderr(f"{count:,} refused: {rejection_reason}.")
    if result.refusals:
        raise typer.Exit(1)
