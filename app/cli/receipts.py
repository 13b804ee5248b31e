"""The `receipt`, `receipts` and `bounces` commands."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from sendbook.bounces import RecordedBounce
from sendbook.channels.bounces import read_bounces
from sendbook.cli import context, output, parameters
from sendbook.cli.parameters import build_option
from sendbook.ledger.domain.errors import NotFound
from sendbook.ledger.domain.receipt import BounceCause, Receipt, ReceiptKind
from sendbook.projections.queries.unmatched_receipts import UnmatchedReceipt
lazy from sendbook.client import Ledger

_RESULT_MESSAGES = frozendict(
    recorded="Recorded for {}.",
    duplicate="This receipt was recorded before. Nothing was changed.",
    unmatched="It matches no delivery, and has been kept. `sendbook receipts` lists it.",
)
_BOUNCE_REPORT_FIELDS = ("file", "mail", "action", "recipient", "status_code", "unread")


def record_receipt(
    kind: Annotated[ReceiptKind, typer.Option(help="What the provider says.", show_default=False)],
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="An ID, key or handoff key.")] = None,
    tenant: Annotated[str | None, build_option("The key's tenant, if several use that key.", "NAME")] = None,
    channel: Annotated[str | None, build_option("The channel that the provider's ID belongs to.", "NAME")] = None,
    provider_id: Annotated[str | None, build_option("The provider's ID, in place of ours.")] = None,
    to: Annotated[str | None, build_option("The recipient that it speaks of.", "ADDRESS")] = None,
    cause: Annotated[BounceCause | None, typer.Option(help="Why it bounced.", show_default=False)] = None,
    code: Annotated[str | None, build_option("The provider's code, which is stored permanently.")] = None,
    detail: Annotated[str | None, build_option("The provider's message, which can be erased.")] = None,
    occurred_at: Annotated[str | None, build_option("The provider's time.", "TIME")] = None,
    event_id: Annotated[str | None, build_option("The provider's ID for this receipt.")] = None,
    all_categories: Annotated[bool, typer.Option("--all-categories", help="It covers every category.")] = False,
) -> None:
    """Record what a provider says about a message."""
    receipt = Receipt.parse(locals())  # The parameters are fields of Receipt.
    with context.open_ledger_for_address(receipt) as ledger:
        recorded = ledger.receipt(_add_tenant_of_key(ledger, receipt))
    lines = [_RESULT_MESSAGES[recorded.result].format(recorded.id)]
    if recorded.result == "unmatched" and to and (recorded.suppresses or (kind == "opted-in" and not provider_id)):
        lines.append("It still applies to the address. `sendbook suppressions --to ADDRESS` shows the result.")
    output.print_result(recorded, *lines)


def _add_tenant_of_key(ledger: Ledger, receipt: Receipt) -> Receipt:
    """Set `tenant` if `receipt.id` is a key of exactly one tenant. Raise InvalidInput if several tenants have it."""
    if receipt.id and not receipt.tenant:
        with suppress(NotFound):
            delivery = ledger.deliveries(receipt.id)[0]
            if delivery.key == receipt.id:
                return receipt.model_copy(update={"tenant": delivery.tenant})
    return receipt


def list_unmatched_receipts(limit: parameters.Limit = None) -> None:
    """List the receipts that match no delivery, or couldn't be read."""
    with context.open_ledger() as ledger:
        output.print_listing(ledger.unmatched_receipts(), _build_receipt_row, "No receipt is unmatched.", limit)


def _build_receipt_row(receipt: UnmatchedReceipt) -> output.TableRow:
    return {
        "Recorded": receipt.at,
        "Kind": receipt.kind,
        "Channel": receipt.channel,
        "Provider's ID": receipt.provider_id,
        "To": receipt.to,
        "Effect": "applied to the address" if receipt.applied else None,
        "Code": receipt.code,
        "Detail": receipt.detail,
    }


def record_bounces(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Mails, mbox files, directories, Maildirs, or - for a pipe.")
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Read them, and record nothing.")] = False,
) -> None:
    """Record bounce and complaint mail as receipts. Reading a mail again changes nothing."""
    reports = read_bounces(sys.stdin.buffer if paths == ["-"] else paths)
    if dry_run:
        _print_bounces(RecordedBounce(report, None) for report in reports)
        return
    # The channels' settings tell which deliveries can be email.
    with context.open_ledger_for_address(paths) as ledger:
        _print_bounces(ledger.record_bounces(reports))


def _print_bounces(bounces: Iterable[RecordedBounce]) -> None:
    """Print each bounce, followed by the count of each result."""
    result_counts = Counter[str]()

    def iter_descriptions() -> Iterator[dict[str, Any]]:
        for description in map(_describe_bounce, bounces):
            result_counts[description["result"]] += 1
            yield description

    output.print_listing(iter_descriptions(), _build_bounce_row, "There is no mail there.", sys.maxsize)
    if result_counts:
        output.print_text("", f"{output.format_counts(result_counts.most_common())}.")


def _describe_bounce(bounce: RecordedBounce) -> dict[str, Any]:
    report, recorded = bounce
    return {
        **{name: getattr(report, name) for name in _BOUNCE_REPORT_FIELDS},
        "result": recorded.result if recorded else "unread" if report.unread else "read",
        "id": recorded and recorded.id,
        # The ledger's result takes precedence: a report that matches no delivery is unverified, and suppresses nobody.
        "suppresses": (recorded or report).suppresses,
    }


def _build_bounce_row(description: dict[str, Any]) -> output.TableRow:
    return {
        "File": description["file"],
        "Recipient": description["recipient"],
        "Action": description["action"],
        "Code": description["status_code"],
        "Suppresses": description["suppresses"],
        "Result": f"unread: {description['unread']}" if description["unread"] else description["result"],
    }
