"""The `demo` command."""

from typing import Annotated, Any

import typer

from sendbook.cli import context, output
from sendbook.cli.parameters import DEFAULT_PORT
lazy from sendbook.demo.console import serve_demo
lazy from sendbook.demo.scenario import run_scenario

_TOTAL_LABELS = frozendict(
    recorded="Recorded",
    duplicates="Duplicates ignored",
    acknowledged="Acknowledged",
    sink_ids="IDs at the sink",
    dead_letters="Dead letters",
)


def run_demo(
    serve: Annotated[bool, typer.Option("--serve", help="Serve the console on sample traffic instead.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for --serve.")] = DEFAULT_PORT,
) -> None:
    """Play a crash, a retry and a dead letter on a local sink. It uses a ledger of its own, and leaves nothing."""
    if serve:
        context.require_server_extra()
        serve_demo(port)
    else:
        _print_report(run_scenario(on_step=output.print_text))


def _print_report(report: dict[str, Any]) -> None:
    for delivery in report["deliveries"]:
        output.print_text("", f"{delivery['key']}: {delivery['status']}")
        output.print_text(*(f"  {line['at']:%H:%M:%S}  {line['text']}" for line in delivery["history"]))
    output.print_text("", "Read back from the ledger and the sink:")
    output.print_fields({f"  {label}": report[name] for name, label in _TOTAL_LABELS.items()})
    caveat = "A sink's acceptance doesn't show that anyone saw a message, and nothing here says so."
    output.print_result(report, "", caveat)
