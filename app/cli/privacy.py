"""The `erase` and `person` commands, which erase and export the data of one data subject."""

from functools import partial
from typing import Annotated

import typer

from sendbook.cli import context, output, parameters
from sendbook.cli.output import pluralize
from sendbook.cli.parameters import build_option
from sendbook.commands.erase import Erasure

_To = Annotated[list[str], build_option("The person's address. Repeat it for each one they have.", "ADDRESS")]
_Mentions = Annotated[
    bool, typer.Option("--mentions", help="Read all content, and also erase other deliveries that name the address.")
]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be erased, and change nothing.")]
_Position = Annotated[int | None, build_option("Erase only what the --dry-run with this position counted.", "N")]
_Reason = Annotated[str | None, build_option("Why. It is in the --json record, and is not stored.")]


def erase_subject_data(
    to: _To,
    tenant: parameters.Tenant = None,
    mentions: _Mentions = False,
    dry_run: _DryRun = False,
    position: _Position = None,
    actor: parameters.Actor = None,
    reason: _Reason = None,
    yes: parameters.Yes = False,
) -> None:
    """Erase a person's addresses and messages permanently, and cancel their pending sends."""
    with context.open_ledger_for_address(to) as ledger:
        run_erasure = partial(ledger.erase, to, tenant=tenant, mentions=mentions, actor=actor, reason=reason)
        if not (yes or dry_run):
            preview = run_erasure(preview=True, position=position)
            context.require_confirmation(f"This erases {_summarize_erasure(preview)}, and can't be undone.")
            position = preview.position
        erasure = run_erasure(preview=dry_run, position=position)
    summary = f"{'Would erase' if dry_run else 'Erased'} {_summarize_erasure(erasure)}."
    hint = [f"To erase nothing newer, replace --dry-run with --position {erasure.position}."] if dry_run else []
    output.print_result(erasure, summary, *_describe_retained_data(erasure), *hint)
    if erasure.recorded_after_preview:
        records = pluralize(erasure.recorded_after_preview, "delivery or receipt", "deliveries or receipts")
        output.print_stderr(f"Not erased: {records} recorded after the preview. Run this again with a new preview.")
    if erasure.files_scrubbed is False:
        output.print_stderr(
            "Another program is reading the database, so old copies remain in its files. Run this again later."
        )
    if erasure.recorded_after_preview or erasure.files_scrubbed is False:
        raise typer.Exit(1)


def _summarize_erasure(erasure: Erasure) -> str:
    deliveries = f"{pluralize(erasure.deliveries, 'delivery', 'deliveries')} ({erasure.cancelled:,} still pending)"
    receipts = pluralize(erasure.unmatched_receipts, "unmatched receipt")
    summary = f"{deliveries}, {pluralize(erasure.inbox_rows, 'inbox row')} and {receipts}"
    if erasure.to_others:
        summary += f", with {erasure.to_others:,} of the deliveries to other addresses"
    return summary


def _describe_retained_data(erasure: Erasure) -> list[str]:
    count_by_label = {
        "Already handed to a provider, and may still arrive": erasure.may_still_arrive,
        "Messages kept for their other recipients": erasure.shared_messages_kept,
        "Pending inbox rows to others that name the address, which --mentions deletes": erasure.inbox_rows_kept,
        "Suppressions that go on holding": erasure.suppressions_kept,
    }
    lines = [f"{label}: {count:,}." for label, count in count_by_label.items() if count]
    if not erasure.mentions_searched:
        lines.append(
            "Notifications to others were searched only for a key or ref that equals the address."
            " --mentions searches all of their content."
        )
    if erasure.still_named_in:
        lines.append(
            "These deliveries to others still name the address. --mentions erases them, and cancels open ones:"
        )
    return lines + erasure.still_named_in


def export_subject_data(to: _To, tenant: parameters.Tenant = None) -> None:
    """Print all that the ledger holds about a person, as JSON Lines."""
    has_records = False
    with context.open_ledger_for_address(to) as ledger:
        for record in ledger.person(to, tenant=tenant):
            output.print_json({name: value for name, value in record if value is not None})
            has_records = True
    if not has_records:
        output.print_stderr("The ledger holds nothing for that address.")
