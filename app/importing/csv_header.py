"""Finds the header of a CSV file, and derives from it the delimiter and the notification field of each column."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from sendbook.importing.rows import RowError
from sendbook.ledger.domain.errors import quote_value, suggest_closest_match
from sendbook.ledger.domain.notification import Notification

_MAX_SEARCHED_LINES = 50
_MAX_HEADER_CHARS = 64 * 1024
_DEFAULT_DELIMITERS = ",;\t|"
_CONTENT_FIELDS = frozenset({"body", "html", "subject", "data", "attachments"})
_DELIMITER_DECLARATION = re.compile(r'"?sep=([^"\r\n])', re.IGNORECASE)
_FIELD_BY_NORMALIZED_NAME = frozendict({field.replace("_", ""): field for field in Notification.model_fields})


@dataclass(frozen=True)
class Header:
    line_number: int
    delimiter: str
    skip_initial_space: bool
    """Whether a space follows every delimiter, as in a file that was typed by hand."""
    cells: list[str]
    fields: list[str]
    """The notification field of each column, or "" for an unnamed column."""


def find_header(lines: Iterable[str]) -> Header | None:
    """Consume `lines` up to the first that has a "key" column, and return it. Return None if all lines are blank."""
    delimiters = _DEFAULT_DELIMITERS
    preamble: dict[int, str] = {}  # The lines before the header, by line number.
    nonblank_lines = ((line_number, line) for line_number, line in enumerate(lines, 1) if line.strip())
    for line_number, line in islice(nonblank_lines, _MAX_SEARCHED_LINES):
        line = line[:_MAX_HEADER_CHARS]
        if not preamble and (declaration := _DELIMITER_DECLARATION.match(line)):
            delimiters = declaration[1]
            continue
        for delimiter in delimiters:
            if header := _parse_header(line, line_number, delimiter):
                _reject_rows_in_preamble(header, preamble)
                return header
        preamble[line_number] = line
    if preamble:
        example = "as in key,channel,to,body"
        raise RowError(min(preamble), f'found no header with a "key" column. A row must name the columns, {example}.')
    return None


def _parse_header(line: str, line_number: int, delimiter: str) -> Header | None:
    """Return `line` as a header, or None if splitting it at `delimiter` gives no "key" column."""
    column_names = _split_line(line, delimiter, skip_initial_space=True)
    if not any(_find_field(name) == "key" for name in column_names):
        return None
    named_column_count = sum(map(bool, column_names))
    skip_initial_space = named_column_count > 1 and line.count(delimiter + " ") >= named_column_count - 1
    cells = _split_line(line, delimiter, skip_initial_space)
    return Header(line_number, delimiter, skip_initial_space, cells, _map_columns_to_fields(column_names, line_number))


def _split_line(line: str, delimiter: str, skip_initial_space: bool) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=skip_initial_space))


def _find_field(column_name: str) -> str | None:
    """Return the notification field for `column_name`, ignoring case, whitespace, hyphens and underscores."""
    return _FIELD_BY_NORMALIZED_NAME.get(re.sub(r"[\s_-]", "", column_name).lower())


def _map_columns_to_fields(column_names: list[str], line_number: int) -> list[str]:
    fields: list[str] = []
    for name in map(str.strip, column_names):
        field = _find_field(name) if name else ""
        if field is None:
            suggestion = suggest_closest_match(name, _FIELD_BY_NORMALIZED_NAME.values())
            remedy = suggestion or " Remove it, or move its values into data."
            raise RowError(line_number, f"unknown column {quote_value(name)}.{remedy}")
        if field and field in fields:
            raise RowError(line_number, f'the column "{field}" appears twice.')
        fields.append(field)
    return fields


def _reject_rows_in_preamble(header: Header, preamble: dict[int, str]) -> None:
    """Allow titles before the header, but no data rows: sorting a spreadsheet can move its header below some rows."""
    for line_number, line in preamble.items():
        cells = _split_line(line, header.delimiter, header.skip_initial_space)
        nonempty_fields = {field for field, cell in zip(header.fields, cells, strict=False) if cell.strip()}
        if "key" in nonempty_fields and nonempty_fields & _CONTENT_FIELDS:
            message = f"this looks like a row, but the header is below it, at line {header.line_number}."
            raise RowError(line_number, message)
