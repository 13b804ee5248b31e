"""Reads a file in one pass: selects the reader for its format, validates each row and spools it."""

import codecs
import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, TextIO, override

from sendbook.importing.csv_rows import read_csv
from sendbook.importing.json_rows import read_json
from sendbook.importing.rows import NumberedRow, RowError
from sendbook.importing.spool import ByteProgressCallback, ValidatedFile
from sendbook.ledger.domain.attachment import decode_json_attachments
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.notification import Notification

type NotificationCheck = Callable[[Notification], object]

_READER_BY_FORMAT = frozendict(jsonl=read_json, ndjson=read_json, json=read_json, csv=read_csv, tsv=read_csv)
FORMATS = tuple(_READER_BY_FORMAT)
_BATCH_BYTES = 128 * 1024
_WHITESPACE_AND_BOM_BYTES = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"


def validate_file(
    source: str | os.PathLike[str] | BinaryIO,
    format: str | None = None,
    *,
    encoding: str = "utf-8",
    defaults: Mapping[str, Any] | None = None,
    check_notification: NotificationCheck | None = None,
    on_progress: ByteProgressCallback | None = None,
) -> ValidatedFile:
    """Return the rows of `source`, or raise InvalidInput with the line number of the first invalid row.

    `defaults` fills the fields that a row leaves unset. `check_notification` may reject a row by raising InvalidInput.
    If `source` is a stream, it is read to its end and left open.
    """
    name = _get_display_name(source)
    try:
        with ExitStack() as on_exit, ExitStack() as on_failure:
            stream = on_exit.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
            counter = _ByteCounter(stream)
            rows = _read_rows(io.BufferedReader(counter, _BATCH_BYTES), name, format, encoding)
            validated_file = on_failure.enter_context(ValidatedFile(name))
            for batch in _iter_batches(_validate_rows(rows, defaults or {}, check_notification), counter):
                validated_file.append_batch(batch, counter.bytes_read)
                if on_progress:
                    on_progress(counter.bytes_read)
            on_failure.pop_all()
            return validated_file
    except RowError as error:
        message = f"{name} line {error.line_number}: {error.message}"
    except UnicodeError:
        message = (
            f'{name} is not {encoding} text. Save it as "CSV UTF-8" or JSON, or name its encoding, as in'
            " --encoding cp1252 or --encoding utf-16."
        )
    except OSError as error:
        message = f"{name} can't be read: {error.strerror or error}."
    except InvalidInput as error:
        message = str(error)
    raise InvalidInput(f"{message} Nothing was recorded.")


def _get_display_name(source: object) -> str:
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else "input"
    if name == "<stdin>":
        return "standard input"
    return name if name.isprintable() else quote_value(name)


class _ByteCounter(io.RawIOBase):
    """Counts the bytes read from a stream, because a pipe does not support `tell`."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.bytes_read = 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(len(buffer))
        buffer[: len(chunk)] = chunk
        self.bytes_read += len(chunk)
        return len(chunk)


def _read_rows(
    stream: io.BufferedReader[_ByteCounter], name: str, format: str | None, encoding: str
) -> Iterator[NumberedRow]:
    """Read `stream` with the reader for `format`, else for the suffix of `name`, else for its first character."""
    if format and format.lower() not in _READER_BY_FORMAT:
        raise InvalidInput(f"unknown format {quote_value(format)}. Use jsonl, json or csv.")
    format = (format or Path(name).suffix[1:]).lower()
    # Zero bytes is valid only as JSON Lines. In another format it probably means that an export failed.
    if not stream.peek() and format not in ("jsonl", "ndjson"):
        raise InvalidInput(f"{name} is empty.")
    reader = _READER_BY_FORMAT.get(format)
    if reader is None:
        first_byte = stream.peek().lstrip(_WHITESPACE_AND_BOM_BYTES)[:1]
        reader = read_json if first_byte in b"[{" else read_csv
    return reader(_decode_stream(stream, encoding))


def _decode_stream(stream: io.BufferedReader[_ByteCounter], encoding: str) -> TextIO:
    try:
        # Unlike utf-8, utf-8-sig strips a byte order mark.
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        return io.TextIOWrapper(stream, codec, newline="")
    except LookupError:
        message = f"unknown encoding {quote_value(encoding)}. Common ones are utf-8, utf-16 and cp1252."
        raise InvalidInput(message) from None


def _validate_rows(
    rows: Iterator[NumberedRow], defaults: Mapping[str, Any], check_notification: NotificationCheck | None
) -> Iterator[NumberedRow]:
    """Yield each row with `defaults` applied, or raise RowError. A row with `targets` gets no default channel or to."""
    all_defaults = [(name, value) for name, value in defaults.items() if value is not None]
    non_target_defaults = [(name, value) for name, value in all_defaults if name not in ("channel", "to")]
    for line_number, fields in rows:
        for name, value in non_target_defaults if fields.get("targets") else all_defaults:
            if fields.get(name) is None:
                fields[name] = value
        try:
            notification = Notification.parse(decode_json_attachments(fields))
            if check_notification:
                check_notification(notification)
        except InvalidInput as error:
            raise RowError(line_number, str(error)) from None
        yield line_number, fields


def _iter_batches(rows: Iterator[NumberedRow], counter: _ByteCounter) -> Iterator[list[NumberedRow]]:
    """Group `rows` into batches of about _BATCH_BYTES of input. The last batch may be empty."""
    batch = []
    batch_end_bytes = _BATCH_BYTES
    for row in rows:
        batch.append(row)
        if counter.bytes_read >= batch_end_bytes:
            yield batch
            batch, batch_end_bytes = [], counter.bytes_read + _BATCH_BYTES
    yield batch
