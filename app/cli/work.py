"""The `work` command and its log format."""

import logging
from datetime import UTC, datetime
from typing import Annotated, Literal, override

import typer

from sendbook.cli import context, output
from sendbook.logs import describe_error_safely, get_safe_message


def run_worker(
    drain: Annotated[bool, typer.Option("--drain", help="Stop once nothing is due or in flight.")] = False,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], typer.Option(help="How much to log on standard error.")
    ] = "info",
) -> None:
    """Deliver until SIGTERM or Ctrl-C, which lets the sends in flight finish."""
    _configure_logging(log_level)
    with context.open_ledger_for_sending() as ledger, context.freeze_heap():
        summary = ledger.work(drain=drain)
    breakdown = output.format_counts(summary.outcomes.most_common())
    output.print_result(
        {"attempts": summary.attempts, "outcomes": summary.outcomes},
        f"{output.pluralize(summary.attempts, 'attempt')}{breakdown and ': '}{breakdown}.",
    )


class _RedactingFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        timestamp = output.format_value(datetime.fromtimestamp(record.created, UTC))
        lines = [f"{timestamp} {record.levelname} {get_safe_message(record)}"]
        if record.exc_info and (error := record.exc_info[1]):
            error_name, stack = describe_error_safely(error)
            lines += [*stack, error_name]
        return "\n  ".join(lines)


def _configure_logging(level: str) -> None:
    """Log to stderr. Apply `level` only to Sendbook's loggers: other libraries may log addresses and credentials."""
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("sendbook").setLevel(level.upper())
