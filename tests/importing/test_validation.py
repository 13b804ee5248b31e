"""`validate_file`, independent of the format: defaults, streaming, limits, encodings and errors."""

import io
import json
import subprocess
import sys
import tracemalloc
from typing import override

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sendbook.importing import validate_file
from sendbook.importing.rows import MAX_ROW_CHARS
from sendbook.ledger.domain.errors import InvalidInput
from tests.importing.helpers import get_import_error, read_rows

CSV_SAMPLE = "key,channel,body\na,email,Zoë\n"
JSON_SAMPLE = '[{"key": "a", "channel": "sms", "data": [1]}]'


class InfiniteStream(io.RawIOBase):
    """Returns `prefix`, and then repeats `filler` forever."""

    def __init__(self, prefix, filler):
        self.prefix, self.filler, self.bytes_read = prefix, filler, 0

    @override
    def read(self, size):
        chunk = self.prefix or self.filler * (size // len(self.filler))
        self.prefix = b""
        self.bytes_read += len(chunk)
        return chunk


def write_rows(path, row_count):
    """Write `row_count` rows of about 2 kB, in the format for the suffix of `path`. Return `path`."""
    rows = [{"key": f"k{index}", "channel": "sms", "body": "x" * 2000} for index in range(row_count)]
    lines = map(",".join, [rows[0], *map(dict.values, rows)]) if path.suffix == ".csv" else map(json.dumps, rows)
    path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(lines))
    return path


def test_error_from_check_notification_gets_file_name_and_line_number(tmp_path, monkeypatch):
    def check_channel(notification):
        if notification.channel != "email":
            raise InvalidInput('unknown channel "emial". Did you mean "email"?')

    monkeypatch.chdir(tmp_path)
    (tmp_path / "orders.csv").write_text(CSV_SAMPLE + "b,emial,x\n", encoding="utf-8")
    with pytest.raises(InvalidInput) as raised:
        validate_file("orders.csv", check_notification=check_channel)
    expected = 'orders.csv line 3: unknown channel "emial". Did you mean "email"? Nothing was recorded.'
    assert str(raised.value) == expected


def test_default_channel_applies_only_to_rows_without_channel_or_targets():
    content = 'key,channel,body,targets\na,,x,\nb,email,x,\nc,,x,"[{""channel"": ""push""}]"\n'
    rows = read_rows(content, defaults={"channel": "sms", "priority": None})
    assert [row.get("channel") for row in rows] == ["sms", "email", None]


def test_validated_rows_are_repeatable_and_unaffected_by_changes_to_source(tmp_path):
    path = write_rows(tmp_path / "rows.csv", 2)
    with validate_file(path) as file:
        path.write_text(CSV_SAMPLE, encoding="utf-8")
        for _ in range(2):
            assert [notification.key for _, notification in file] == ["k0", "k1"]


def test_stdin_pipe_is_read_and_named_standard_input():
    program = (
        "import sys; from sendbook.importing import validate_file; "
        "file = validate_file(sys.stdin.buffer); print(file.name, len(list(file)))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", program], input=CSV_SAMPLE.encode())
    assert stdout.strip() == b"standard input 1"


@pytest.mark.parametrize("file_name", ["rows.csv", "rows.json", "rows.jsonl"])
def test_large_file_is_streamed_with_progress_in_both_passes(tmp_path, file_name):
    path = write_rows(tmp_path / file_name, 4000)
    size_bytes, validation_progress, read_progress = path.stat().st_size, [], []
    tracemalloc.start()
    try:
        with validate_file(path, on_progress=validation_progress.append) as file:
            keys = (notification.key for _, notification in file.iter_notifications(read_progress.append))
            in_order_count = sum(key == f"k{index}" for index, key in enumerate(keys))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert in_order_count == file.row_count == 4000 and peak_bytes < size_bytes / 2
    assert validation_progress == read_progress == sorted(validation_progress) and len(set(validation_progress)) > 10
    assert validation_progress[-1] == file.size_bytes == size_bytes


@pytest.mark.parametrize("prefix", [b'{"body": "', b"key,body\na,"])
def test_unterminated_row_is_rejected_at_size_limit(prefix):
    stream = InfiniteStream(prefix, filler=b"x")
    with pytest.raises(InvalidInput, match="limit of 25 MiB"):
        validate_file(stream)
    assert stream.bytes_read < MAX_ROW_CHARS * 1.01


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_encoding_is_rejected_unless_specified(encoding):
    assert "is not utf-8 text" in get_import_error(CSV_SAMPLE.encode(encoding))
    assert read_rows(CSV_SAMPLE.encode(encoding), encoding=encoding) == read_rows(CSV_SAMPLE)


def test_empty_input_is_rejected_except_as_json_lines():
    assert all("input is empty" in get_import_error("", format) for format in (None, "csv", "json"))
    assert read_rows("", "jsonl") == read_rows("key,body\n") == []


def test_error_names_invalid_format_encoding_or_path(tmp_path):
    assert 'unknown format "xml"' in get_import_error(CSV_SAMPLE, "xml")
    assert 'unknown encoding "hex"' in get_import_error(CSV_SAMPLE, encoding="hex")
    with pytest.raises(InvalidInput, match=r"missing\.csv can't be read: No such file"):
        validate_file(tmp_path / "missing.csv")


@given(st.sampled_from([CSV_SAMPLE.encode(), JSON_SAMPLE.encode()]), st.integers(0, 45), st.data())
def test_corrupted_file_is_parsed_or_rejected_with_one_line(content, offset, data):
    insertion = data.draw(st.binary(max_size=3) | st.text('",;\r\n\0{}[]\\', max_size=4).map(str.encode))
    try:
        with validate_file(io.BytesIO(content[:offset] + insertion + content[offset:])) as file:
            assert len(list(file)) == file.row_count
    except InvalidInput as error:
        assert len(str(error).splitlines()) == 1
