"""The `import` command: validate every row of a file, record the rows, and report the counts even after a failure."""

import signal
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sendbook.cli import context, output
from sendbook.cli.output import pluralize
from sendbook.cli.parameters import build_option
from sendbook.commands.send_many import PartlyRefused, SentMany
from sendbook.importing import ValidatedFile, validate_file
from sendbook.ledger.domain.errors import SendbookError, StoreError
from sendbook.ledger.domain.notification import Notification
from sendbook.signals import handle_signals
lazy from sendbook.client import Ledger

_INTERRUPTED_EXIT_STATUS = 130


def import_file(
    file: Annotated[str, typer.Argument(metavar="FILE", help="JSON Lines, JSON or CSV. - is standard input.")],
    format: Annotated[str | None, build_option("jsonl, json or csv. By default, the file's suffix says.")] = None,
    channel: Annotated[str | None, build_option("The channel of rows that name none.", "NAME")] = None,
    encoding: Annotated[str, typer.Option(help="Such as cp1252 or utf-16.", metavar="NAME")] = "utf-8",
) -> None:
    """Record a notification for each row of a file. All rows are checked first, and importing again is safe."""
    with (
        context.open_ledger_for_sending() as ledger,
        context.freeze_heap(),
        handle_signals(signal.default_int_handler, [signal.SIGTERM]),
    ):
        size_bytes = Path(file).stat().st_size if Path(file).is_file() else None
        try:
            with output.track_progress("Checking", size_bytes) as on_progress:
                validated_file = validate_file(
                    sys.stdin.buffer if file == "-" else file,
                    format,
                    encoding=encoding,
                    defaults={"channel": channel},
                    check_notification=ledger.check,
                    on_progress=on_progress,
                )
        except KeyboardInterrupt:
            output.print_stderr("Interrupted while checking the rows. Nothing was recorded.")
            raise typer.Exit(_INTERRUPTED_EXIT_STATUS) from None
        with validated_file:
            _RowRecorder(validated_file).record_rows(ledger)


class _RowRecorder:
    """Records the rows of a validated file, and maps the ledger's row indexes to line numbers for error messages."""

    def __init__(self, file: ValidatedFile) -> None:
        self._file = file
        self._line_numbers = array("q")
        self._result = SentMany()

    def record_rows(self, ledger: Ledger) -> None:
        try:
            with output.track_progress("Recording", self._file.size_bytes) as on_progress:
                ledger.send_many(self._iter_notifications(on_progress), self._result)
        except PartlyRefused:
            row_index = min(self._result.refused)
            location = self._format_location(row_index)
            raise SendbookError(f"{location}: {self._result.refused[row_index]} {self._format_totals()}") from None
        except StoreError as error:
            raise SendbookError(self._describe_abort(str(error))) from None
        except KeyboardInterrupt:
            output.print_stderr(self._describe_abort("interrupted."))
            raise typer.Exit(_INTERRUPTED_EXIT_STATUS) from None
        finally:
            output.print_result(self._build_report())
        output.print_text(self._format_totals())

    def _iter_notifications(self, on_progress: output.ProgressCallback) -> Iterator[Notification]:
        for line_number, notification in self._file.iter_notifications(on_progress):
            self._line_numbers.append(line_number)
            yield notification

    @property
    def _processed_count(self) -> int:
        return len(self._result) + len(self._result.refused)

    @property
    def _remaining_count(self) -> int:
        return self._file.row_count - self._processed_count

    def _format_location(self, row_index: int) -> str:
        if not self._line_numbers:
            return self._file.name
        if row_index < len(self._line_numbers):
            return f"{self._file.name} line {self._line_numbers[row_index]}"
        return f"{self._file.name} after line {self._line_numbers[-1]}"

    def _describe_abort(self, cause: str) -> str:
        location = self._format_location(self._processed_count)
        remedy = f"{pluralize(self._remaining_count, 'row')} left: importing the file again is safe."
        return f"{location}: {cause} {self._format_totals()} {remedy}"

    def _format_totals(self) -> str:
        result = self._result
        refused = f", {len(result.refused):,} refused" if result.refused else ""
        return f"{result.recorded:,} recorded, {pluralize(result.duplicates, 'duplicate')}{refused}."

    def _build_report(self) -> dict[str, object]:
        result = self._result
        errors = [{"line": self._line_numbers[index], "error": str(error)} for index, error in result.refused.items()]
        return {
            "recorded": result.recorded,
            "duplicates": result.duplicates,
            "refused": errors,
            "left": self._remaining_count,
        }
