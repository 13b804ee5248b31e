"""The reader for JSON and JSON Lines."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importing.helpers import get_import_error, read_numbered_rows, read_rows

ROW_JSON = '{"key": "a", "channel": "sms", "body": "x"}'
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**100), 2**100) | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | st.text(), max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def build_lines_with_data(data):
    """Return two JSON lines, of which the second has the raw JSON `data`."""
    return f'{ROW_JSON}\n{{"key": "b", "channel": "sms", "data": {data}}}\n'


@pytest.mark.parametrize(
    ("text", "line_numbers"),
    [
        (f"\ufeff{ROW_JSON}\r\n\r\n{ROW_JSON}", [1, 3]),
        (f"[\n{ROW_JSON},\n\n{ROW_JSON}\n]\n", [2, 4]),
        (json.dumps(json.loads(ROW_JSON), indent=2) * 2, [1, 5]),
        (ROW_JSON, [1]),
        (" [ ] ", []),
    ],
)
def test_each_layout_yields_rows_with_line_numbers(text, line_numbers):
    assert read_numbered_rows(text) == [(line_number, json.loads(ROW_JSON)) for line_number in line_numbers]


@given(st.lists(JSON_VALUES, min_size=1, max_size=4), st.integers(1, 90), st.booleans(), st.sampled_from([None, 1]))
def test_rows_round_trip_for_any_read_size(values, read_chars, as_array, indent):
    rows = [{"key": "k", "channel": "sms", "data": [value]} for value in values]
    encoded_rows = [json.dumps(row, indent=indent) for row in rows]
    line_counts = [encoded_row.count("\n") + 1 for encoded_row in encoded_rows]
    line_numbers = [1 + sum(line_counts[:index]) for index in range(len(rows))]
    with patch("sendbook.importing.json_rows._MIN_READ_CHARS", read_chars):
        numbered_rows = read_numbered_rows(
            "[" + ",\n".join(encoded_rows) + "]" if as_array else "\n".join(encoded_rows)
        )
    assert numbered_rows == list(zip(line_numbers, rows, strict=True))


def test_array_truncated_at_any_offset_is_rejected():
    text = f"[{ROW_JSON}, {ROW_JSON}]"
    assert len(read_rows(text)) == 2
    for length in range(1, len(text)):
        assert "line 1: " in get_import_error(text[:length])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (build_lines_with_data('{"n": 1, "n": 2}'), 'line 2: the name "n" appears twice'),
        (build_lines_with_data("NaN"), "line 2: NaN is not JSON"),
        (build_lines_with_data("1e999"), "line 2: data: holds NaN or infinity"),
        (build_lines_with_data("9" * 5000), "line 2: a number has too many digits"),
        (build_lines_with_data("[" * 65 + "]" * 65), "line 2: data: is nested deeper than the limit of 64"),
        (build_lines_with_data("[" * 100_000), "line 2: the JSON is nested deeper than the limit of 64"),
        (build_lines_with_data('"\\ud83d"'), "line 2: data: holds text that is not valid Unicode"),
        (build_lines_with_data('"open'), "line 2: not valid JSON: a quote is not closed"),
        (f"{ROW_JSON[:-1]}\n{ROW_JSON}\n", "line 1: not valid JSON: expecting ',' delimiter. Seen at line 2."),
        (f"{ROW_JSON}\n{ROW_JSON[:-1]}", "line 2: the file ends in the middle of this row"),
        (f"{ROW_JSON}\n42\n", 'line 2: expected a JSON object that starts with {, but found "4"'),
        (f"[{ROW_JSON}\n{ROW_JSON}]", "line 2: expected a comma"),
        (f"[{ROW_JSON}]\n[{ROW_JSON}]", "line 2: there is more after the array"),
        (ROW_JSON.replace("body", "bodu"), 'line 1: unknown field "bodu". Did you mean "body"?'),
    ],
    ids=lambda text: text[-30:],
)
def test_invalid_json_is_rejected_with_line_number_and_cause(text, expected):
    assert expected in get_import_error(text)
