"""Text, tables, JSON and progress bars. Results go to stdout, and everything else to stderr.

Any string may come from a user or a provider, so none is parsed as markup, and control characters are escaped.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import batched, islice
from typing import Any, Protocol

from pydantic_core import to_json
lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import Progress
lazy from rich.table import Table
lazy from rich.text import Text

from sendbook.cli.common_options import options

# Cell values by column heading.
type TableRow = Mapping[str, object]

_DEFAULT_ROW_LIMIT = 100
_MAX_ROWS_PER_TABLE = 1000
_UNWRAPPED_WIDTH = 100_000
_STATUS_COLORS = frozendict(
    {
        **dict.fromkeys(("delivered", "sent-to-provider"), "green"),
        **dict.fromkeys(("delayed", "uncertain"), "yellow"),
        **dict.fromkeys(("failed", "expired"), "red"),
    }
)


def format_value(value: object) -> str:
    """Return `value` as one line that is safe to print on a terminal."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}Z"
    text = str(value)
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def pluralize(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` with its noun, as in "1,200 events"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_counts(counts: Iterable[tuple[str, int]]) -> str:
    """Return pairs of name and count as in "3 accepted, 1 transient"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts)


def print_text(*lines: str) -> None:
    """Print human-readable `lines`, or nothing with --json."""
    if not options.json:
        for line in lines:
            print(format_value(line))


def print_stderr(line: str) -> None:
    print(format_value(line), file=sys.stderr)


def print_json(value: object) -> None:
    """Print a model, dataclass, named tuple or dict as one line of JSON."""
    print(to_json(_convert_named_tuples(value), ensure_ascii=True).decode())


def _convert_named_tuples(value: Any) -> Any:
    """Replace named tuples by dicts, recursively, so that they serialize as objects and not as arrays."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _convert_named_tuples(item) for name, item in value.items()}
    return [_convert_named_tuples(item) for item in value] if isinstance(value, list) else value


def print_result(value: object, *lines: str) -> None:
    """Print `value` with --json, and `lines` otherwise."""
    if options.json:
        print_json(value)
    print_text(*lines)


def print_listing[T](
    items: Iterable[T], build_row: Callable[[T], TableRow], empty_message: str, limit: int | None = None
) -> None:
    """Print up to `limit` items: as JSON Lines with --json, and otherwise as a table with a row from `build_row`."""
    items = iter(items)
    if options.json:
        for item in islice(items, limit):
            print_json(item)
        return
    rows = map(build_row, islice(items, _DEFAULT_ROW_LIMIT if limit is None else limit))
    row_count = 0
    for chunk in batched(rows, _MAX_ROWS_PER_TABLE, strict=False):
        print_table(chunk)
        row_count += len(chunk)
    if next(items, None) is not None:
        print_stderr(f"These are the first {row_count:,}. For more, use --limit or --json.")
    elif not row_count:
        print_stderr(empty_message)


def print_table(rows: Sequence[TableRow], *, show_header: bool = True) -> None:
    """Print `rows` without the columns whose values are all None, or nothing with --json."""
    if options.json or not rows:
        return
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED_WIDTH)
    with console.capture() as capture:
        console.print(_build_table(rows, show_header))
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def _build_table(rows: Sequence[TableRow], show_header: bool) -> Table:
    table = Table(box=None, pad_edge=False, show_header=show_header)
    headings = [heading for heading in rows[0] if any(row[heading] is not None for row in rows)]
    for heading in headings:
        is_numeric = show_header and all(type(row[heading]) in (int, float, type(None)) for row in rows)
        title = Text(format_value(heading))
        table.add_column(title, justify="right" if is_numeric else "left", overflow="fold", no_wrap=heading == "ID")
    for row in rows:
        table.add_row(*(_build_cell(heading, row[heading]) for heading in headings))
    return table


def _build_cell(heading: str, value: object) -> Text:
    text = format_value(value)
    return Text(text, _STATUS_COLORS.get(text, "") if heading == "Status" else "")


def print_fields(fields: Mapping[str, object]) -> None:
    """Print a name and a value on each line, omitting the fields whose value is None."""
    rows = [{"name": name, "value": value} for name, value in fields.items() if value is not None]
    print_table(rows, show_header=False)


class ProgressCallback(Protocol):
    def __call__(self, completed: int, total: int | None = None, /) -> None: ...


@contextmanager
def track_progress(label: str, total: int | None = None) -> Iterator[ProgressCallback]:
    """Show a progress bar on stderr if that is a terminal. Yield a callback that takes the amount completed so far."""
    if not sys.stderr.isatty():
        yield lambda completed, total=None: None
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        task_id = bar.add_task(escape(format_value(label)), total=total)
        yield lambda completed, total=None: bar.update(task_id, completed=completed, total=total)
