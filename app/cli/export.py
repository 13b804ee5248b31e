"""The `export` command."""

import io
import sys
from typing import Annotated

import typer

from sendbook.cli import context, output, parameters
from sendbook.cli.common_options import options
from sendbook.cli.parameters import build_option
from sendbook.keywords import ExportFilters
from sendbook.projections.queries.export import ExportFormat, Totals


def export_deliveries(
    file: Annotated[
        str | None, build_option("Write here, not to standard output.", "FILE", "--out", "--output", "-o")
    ] = None,
    format: Annotated[ExportFormat | None, typer.Option(help="CSV, unless the file's name ends in .jsonl.")] = None,
    since: parameters.Since = None,
    until: parameters.Until = None,
    tenant: parameters.Tenant = None,
    channel: parameters.Channel = None,
    category: parameters.Category = None,
    as_of: parameters.AsOf = None,
    totals: Annotated[bool, typer.Option("--totals", help="Show only the number in each status.")] = False,
) -> None:
    """Write every delivery with its status, and totals that add up."""
    if totals and (file or format):
        raise typer.BadParameter("--totals writes no rows, so it takes neither --out nor --format.")
    if options.json and format == "csv" and not file:
        raise typer.BadParameter("with --json, CSV needs a file to go to. Add --out FILE.")
    filters = ExportFilters(since=since, until=until, tenant=tenant, channel=channel, category=category, as_of=as_of)
    with context.open_ledger("settings") as ledger:
        if totals:
            _print_totals(ledger.totals(**filters))
        elif file:
            _print_totals(ledger.export(file, format=format, **filters))
        else:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8", newline="")
            exported_totals = ledger.export(sys.stdout, format="jsonl" if options.json else format, **filters)
            output.print_stderr(_summarize_totals(exported_totals))


def _print_totals(totals: Totals) -> None:
    statuses = [status for status, count in totals.statuses.items() if count]
    rows = [
        {"Channel": channel, **{status: counts[status] for status in statuses}, "Total": sum(counts.values())}
        for channel, counts in sorted(totals.channels.items())
    ]
    output.print_table(rows)
    output.print_result(totals, _summarize_totals(totals))


def _summarize_totals(totals: Totals) -> str:
    breakdown = output.format_counts((status, count) for status, count in totals.statuses.items() if count)
    summary = f"{output.pluralize(totals.deliveries, 'delivery', 'deliveries')}{breakdown and ': '}{breakdown}."
    if totals.may_be_duplicated:
        summary += f" {totals.may_be_duplicated:,} may have arrived twice."
    return summary
