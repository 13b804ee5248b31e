"""The `status`, `history`, `list` and `events` commands."""

import sys
from typing import Annotated

import typer
from pydantic_core import to_json

from sendbook.cli import context, output, parameters
from sendbook.cli.common_options import options
from sendbook.cli.parameters import build_option
from sendbook.ledger.domain.lifecycle import Status
from sendbook.projections.queries.status import AttemptRecord, DeliveryStatus

_ForRecipient = Annotated[bool, typer.Option("--for-recipient", help="Only what is safe to show one recipient.")]


def print_status(id: parameters.Id, tenant: parameters.Tenant = None, as_of: parameters.AsOf = None) -> None:
    """Show the status of a delivery, or of each delivery of a notification with several targets."""
    deliveries = context.query_ledger(lambda ledger: ledger.deliveries(id, tenant=tenant, as_of=as_of))
    for index, delivery in enumerate(deliveries):
        if index:
            output.print_text("")
        output.print_result(delivery)
        output.print_fields(_build_status_fields(delivery))
        if delivery.attempt_log:
            output.print_text("")
            output.print_table([_build_attempt_row(attempt) for attempt in delivery.attempt_log])


def _build_status_fields(delivery: DeliveryStatus) -> dict[str, object]:
    is_waiting_copy = delivery.may_have_arrived and delivery.status in (Status.QUEUED, Status.DELAYED)
    return {
        "ID": delivery.id,
        "Key": delivery.key,
        "Channel": delivery.channel,
        "To": delivery.to,
        "Tenant": delivery.tenant,
        "Ref": delivery.ref,
        "Status": delivery.status,
        "Cause": delivery.cause,
        "Party at fault": delivery.party,
        "Waiting for": delivery.waiting_for,
        "Waiting until": delivery.waiting_until,
        "Next target opens": delivery.fallback_at,
        "Attempts": delivery.attempts,
        "Dead letter": delivery.dead_letter or None,
        "May be duplicated": delivery.may_be_duplicated or None,
        "May have arrived": delivery.may_have_arrived if delivery.cause or is_waiting_copy else None,
        "Erased": delivery.erased or None,
        "Recorded": delivery.recorded_at,
        "Expires": delivery.expires_at,
    }


def _build_attempt_row(attempt: AttemptRecord) -> output.TableRow:
    return {
        "Attempt": attempt.number,
        "Started": attempt.started_at,
        "Outcome": attempt.outcome or "in flight",
        "Party": attempt.party,
        "Code": attempt.code,
        "Provider's ID": attempt.provider_id,
    }


def print_history(
    id: parameters.Id,
    tenant: parameters.Tenant = None,
    as_of: parameters.AsOf = None,
    for_recipient: _ForRecipient = False,
) -> None:
    """Tell what happened to a delivery, in plain words."""
    history = context.query_ledger(
        lambda ledger: ledger.history(id, tenant=tenant, as_of=as_of, for_recipient=for_recipient)
    )
    for line in history:
        output.print_result(line, f"{output.format_value(line.at)}  {line.text}")


def list_deliveries(
    status: Annotated[Status | None, typer.Option(help="Only with this status.", show_default=False)] = None,
    channel: parameters.Channel = None,
    tenant: parameters.Tenant = None,
    to: Annotated[str | None, build_option("Only to this recipient, however it was spelled.", "ADDRESS")] = None,
    key: Annotated[str | None, build_option("Only with this key.")] = None,
    ref: Annotated[str | None, build_option("Only with this business reference.")] = None,
    category: parameters.Category = None,
    cause: parameters.Cause = None,
    provider_id: Annotated[str | None, build_option("Only with this ID from the provider.")] = None,
    destination: Annotated[str | None, build_option("Only to this destination, as `holds` shows it.")] = None,
    since: parameters.Since = None,
    until: parameters.Until = None,
    after: Annotated[int | None, typer.Option(help="The cursor of the last delivery on the page before.")] = None,
    limit: parameters.Limit = None,
    newest_first: Annotated[bool, typer.Option("--newest-first", help="Start with the newest.")] = False,
) -> None:
    """List the deliveries that match every filter given, oldest first."""
    filters = dict(locals())  # The parameters are exactly the fields of SearchQuery.
    with context.open_ledger_for_address(to) as ledger:
        output.print_listing(ledger.list(**filters), _build_delivery_row, "No delivery matches.", limit)


def _build_delivery_row(delivery: DeliveryStatus) -> output.TableRow:
    return {
        "ID": delivery.id,
        "Key": delivery.key,
        "Tenant": delivery.tenant,
        "Channel": delivery.channel,
        "To": delivery.to,
        "Status": delivery.status,
        "Why": delivery.cause or delivery.waiting_for,
        "Attempts": delivery.attempts,
        "Recorded": delivery.recorded_at,
    }


def print_events(
    after: Annotated[int, typer.Option(help="Start after this position.", metavar="N")] = 0,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for new events, until Ctrl-C.")] = False,
) -> None:
    """Print the raw log, which holds no content."""
    with context.open_ledger() as ledger:
        for entry in ledger.events(after, follow=follow):
            if options.json:
                output.print_json(entry)
            else:
                recorded_at, payload = output.format_value(entry.at), to_json(entry.data).decode()
                output.print_text(f"{entry.position:>6}  {recorded_at}  {entry.stream}  {entry.type:<18}  {payload}")
            if follow:
                sys.stdout.flush()
