"""Reads rows from JSON: either one array of objects, or a sequence of objects such as JSON Lines.

The standard decoder parses each object from a sliding buffer. ijson is unsuitable: it reports no line numbers, silently
keeps the last of two duplicate keys, and replaces an unpaired surrogate with "?".
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from sendbook.importing.rows import MAX_ROW_CHARS, ROW_TOO_LONG_MESSAGE, NumberedRow, RowError
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.notification import MAX_NESTING

_MIN_READ_CHARS = 256 * 1024
_MAX_LITERAL_CHARS = len("-Infinity")
# Concatenated files may each start with a byte order mark, so it counts as whitespace.
_search_token = re.compile(r"[^ \t\r\n\ufeff]").search


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict. Raise InvalidInput for a duplicate name."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(duplicate_name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidInput(f"the name {quote_value(duplicate_name)} appears twice in one object.")
    return fields


def _reject_constant(constant: str) -> NoReturn:
    raise InvalidInput(f"{constant} is not JSON. Write null, or leave the field out.")


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object, parse_constant=_reject_constant)


def parse_json(text: str) -> Any:
    """Decode `text`, rejecting duplicate names, NaN and Infinity. Raise ValueError with a message for the user."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(_describe_decode_error(error)) from None


def _describe_decode_error(error: ValueError | RecursionError) -> str:
    """Return a message for an error from _DECODER that does not quote the input, which may be secret."""
    if isinstance(error, InvalidInput):
        return str(error)
    if isinstance(error, RecursionError):
        return f"the JSON is nested deeper than the limit of {MAX_NESTING}."
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits."
    if error.msg.startswith("Invalid control"):
        return "not valid JSON: a quote is not closed, or text holds a line break or tab that is not escaped."
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"not valid JSON: {cause[0].lower()}{cause[1:]}."


class _JsonScanner:
    """A cursor over a stream that buffers about one row at a time. A token is a non-whitespace character."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._buffer = ""
        self._offset = 0
        self._counted_offset = 0  # `line_number` includes the newlines before this offset.
        self.line_number = 1

    def find_token(self) -> str:
        """Skip whitespace, and return the token at the cursor, or "" at the end of the stream."""
        while not (match := _search_token(self._buffer, self._offset)):
            self._move_cursor(len(self._buffer))
            if not self._fill_buffer():
                return ""
        self._move_cursor(match.start())
        return match[0]

    def skip_token(self) -> str:
        """Consume the token at the cursor, and return the next one."""
        self._offset += 1
        return self.find_token()

    def read_object(self, token: str) -> dict[str, Any]:
        """Consume and return the object at the cursor, whose first character is `token`."""
        if token != "{":
            message = f"expected a JSON object that starts with {{, but {_describe_token(token)}."
            raise RowError(self.line_number, message)
        while True:
            try:
                decoded: tuple[dict[str, Any], int] = _DECODER.raw_decode(self._buffer, self._offset)
                fields, self._offset = decoded
                return fields
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _MAX_LITERAL_CHARS
                may_be_truncated = is_near_end or error.msg.startswith("Unterminated")
                if not (may_be_truncated and self._fill_buffer()):
                    raise self._build_syntax_error(error) from None
            except (ValueError, RecursionError) as error:
                raise RowError(self.line_number, _describe_decode_error(error)) from None

    def _build_syntax_error(self, error: json.JSONDecodeError) -> RowError:
        if error.pos == len(self._buffer):
            return RowError(self.line_number, "the file ends in the middle of this row. Was it cut short?")
        message = _describe_decode_error(error)
        if newline_count := self._buffer.count("\n", self._offset, error.pos):
            message += f" Seen at line {self.line_number + newline_count}."
        return RowError(self.line_number, message)

    def _move_cursor(self, offset: int) -> None:
        self.line_number += self._buffer.count("\n", self._counted_offset, offset)
        self._offset = self._counted_offset = offset

    def _fill_buffer(self) -> bool:
        """Drop the consumed characters and read more. Return False at the end of the stream."""
        pending_chars = len(self._buffer) - self._offset
        if pending_chars >= MAX_ROW_CHARS:
            raise RowError(self.line_number, ROW_TOO_LONG_MESSAGE)
        # Doubling the buffer keeps the time to parse a long row linear in its length.
        if chunk := self._stream.read(min(max(_MIN_READ_CHARS, pending_chars), MAX_ROW_CHARS - pending_chars)):
            self._buffer = self._buffer[self._offset :] + chunk
            self._offset = self._counted_offset = 0
        return bool(chunk)


def _describe_token(token: str) -> str:
    return f"found {quote_value(token)}" if token else "the file ends. It may have been cut short"


def read_json(stream: TextIO) -> Iterator[NumberedRow]:
    scanner = _JsonScanner(stream)
    token = scanner.find_token()
    if token == "[":
        yield from _read_array(scanner)
        return
    while token:
        yield scanner.line_number, scanner.read_object(token)
        token = scanner.find_token()


def _read_array(scanner: _JsonScanner) -> Iterator[NumberedRow]:
    token = scanner.skip_token()
    while token != "]":
        yield scanner.line_number, scanner.read_object(token)
        token = scanner.find_token()
        if token == ",":
            token = scanner.skip_token()
        elif token != "]":
            message = f"expected a comma or the array's closing ], but {_describe_token(token)}."
            raise RowError(scanner.line_number, message)
    if scanner.skip_token():
        raise RowError(scanner.line_number, "there is more after the array's closing ]. Put all rows in one array.")
