"""Reads rows from CSV, as written by programs and as saved by spreadsheets."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from sendbook.importing.csv_header import Header, find_header
from sendbook.importing.json_rows import parse_json
from sendbook.importing.rows import MAX_ROW_CHARS, ROW_TOO_LONG_MESSAGE, NumberedRow, RowError

_SCIENTIFIC_NOTATION = re.compile(r"[0-9](?:[.,][0-9]+)?E\+[0-9]{2}")
_AMBIGUOUS_THOUSANDS = re.compile(r"[0-9]{1,3}\.[0-9]{3}")
_QUOTING_MESSAGE = (
    'a quote is never closed, or text follows its end. Inside a quoted cell, write each quote twice ("").'
)


def _validate_identifier(cell: str) -> str:
    # After rounding, two long order numbers would share one key, and a phone number would be a different number.
    if "E+" in cell and _SCIENTIFIC_NOTATION.fullmatch(cell):
        raise ValueError("looks like a long number that a spreadsheet has rounded. Format the column as text.")
    return cell


def _validate_integer(cell: str) -> str:
    if _AMBIGUOUS_THOUSANDS.fullmatch(cell):
        raise ValueError("could be a decimal or have a thousands separator. Write digits only.")
    return cell


_VERBATIM_FIELDS = frozenset({"body", "html"})
_CELL_PARSER_BY_FIELD: frozendict[str, Callable[[str], Any]] = frozendict(
    {
        **dict.fromkeys(["key", "to", "ref", "ordering_key"], _validate_identifier),
        **dict.fromkeys(["priority", "sequence"], _validate_integer),
        **dict.fromkeys(["data", "targets", "attachments"], parse_json),
    }
)


class _InvalidCellsError(Exception):
    """A row does not fit the header, or a cell is invalid. The caller adds the line number."""


class _BoundedLineReader:
    """Supplies lines to the csv module, which has no limit on the size of a row.

    After each row, the caller sets `row_line_number` and resets `remaining_chars`.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.row_line_number = 1
        self.remaining_chars = MAX_ROW_CHARS

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(self.remaining_chars):
            self.remaining_chars -= len(line)
            if not self.remaining_chars:
                raise RowError(self.row_line_number, ROW_TOO_LONG_MESSAGE)
            yield line


def read_csv(stream: TextIO) -> Iterator[NumberedRow]:
    # The field size limit, by default 128 KiB, is global to the process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = _BoundedLineReader(stream)
    if (header := find_header(lines)) is None:
        return
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.skip_initial_space, strict=True)
    parse_row = _build_row_parser(header)
    lines.row_line_number = header.line_number + 1
    try:
        for cells in reader:
            if fields := parse_row(cells):
                yield lines.row_line_number, fields
            lines.row_line_number = header.line_number + reader.line_num + 1
            lines.remaining_chars = MAX_ROW_CHARS
    except csv.Error:
        raise RowError(lines.row_line_number, _QUOTING_MESSAGE) from None
    except _InvalidCellsError as error:
        raise RowError(lines.row_line_number, str(error)) from None


def _build_row_parser(header: Header) -> Callable[[list[str]], dict[str, Any]]:
    """Return a function from cells to fields. It returns {} for a blank row or a repeated header."""
    columns = [(field, field in _VERBATIM_FIELDS, _CELL_PARSER_BY_FIELD.get(field)) for field in header.fields]
    max_cells = len(columns)
    min_cells = max(column_number for column_number, field in enumerate(header.fields, 1) if field)
    # Concatenated files repeat the header, each possibly with its byte order mark.
    repeated_headers = (header.cells, ["\ufeff" + header.cells[0], *header.cells[1:]])

    def parse_row(cells: list[str]) -> dict[str, Any]:
        # Reject even an empty extra cell: a delimiter inside unquoted text would have shifted the other cells.
        if not min_cells <= len(cells) <= max_cells and any(map(str.strip, cells)):
            remedy = "Put quotes around text that holds the separator or a line break."
            raise _InvalidCellsError(f"the header has {min_cells} columns, but this row has {len(cells)}. {remedy}")
        fields: dict[str, Any] = {}
        if cells in repeated_headers:
            return fields
        try:
            for (field, is_verbatim, parse_cell), cell in zip(columns, cells, strict=False):
                if stripped := cell.strip():
                    fields[field] = cell if is_verbatim else parse_cell(stripped) if parse_cell else stripped
        except ValueError as error:
            raise _InvalidCellsError(f"{field}: {error}") from None
        if "" in fields:
            index = next(index for index, cell in enumerate(cells) if cell.strip() and not header.fields[index])
            remedy = "Name it or remove it."
            raise _InvalidCellsError(f"column {index + 1} holds a value but has no name in the header. {remedy}")
        return fields

    return parse_row
