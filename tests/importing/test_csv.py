"""The CSV reader."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importing.helpers import get_import_error, read_numbered_rows, read_rows

PLAIN_CSV = 'key,channel,body,ordering_key\na,sms,"Zoë, hi; bye",o\nb,sms,two,\n'
EXPECTED_ROWS = [
    {"key": "a", "channel": "sms", "body": "Zoë, hi; bye", "ordering_key": "o"},
    {"key": "b", "channel": "sms", "body": "two"},
]
SEMICOLON_CSV = 'key;channel;body;ordering_key\na;sms;"Zoë, hi; bye";o\nb;sms;two;\n'
QUOTING_MODES = st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
CSV_VARIANTS = {
    "clean": PLAIN_CSV,
    "BOM and CRLF": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "CR": PLAIN_CSV.replace("\n", "\r"),
    "no last newline": PLAIN_CSV.rstrip(),
    "semicolons": SEMICOLON_CSV,
    "tabs": "key\tchannel\tbody\tordering_key\na\tsms\tZoë, hi; bye\to\nb\tsms\ttwo\t\n",
    "sep line": "\ufeffsep=;\r\n" + SEMICOLON_CSV,
    "sep line with a rare separator": "sep=^\nkey^channel^body^ordering_key\na^sms^Zoë, hi; bye^o\nb^sms^two^\n",
    "header case and spaces": PLAIN_CSV.replace("key,channel,body,ordering_key", '"Key", CHANNEL ,Body,Ordering Key'),
    "blank rows": "\n,,,\n" + PLAIN_CSV.replace("\n", "\n\n,,,\n \n"),
    "title": "Orders, January,,\n\n" + PLAIN_CSV,
    "title in another separator": "Orders, January, by Zoë\n" + SEMICOLON_CSV,
    "empty columns": "".join(f",{line},,\n" for line in PLAIN_CSV.splitlines()),
    "typed with spaces": 'key, channel, body, ordering_key\na , sms, "Zoë, hi; bye", o\nb, sms, two, \n',
    "two files joined": PLAIN_CSV.replace("\nb,", "\n\ufeffkey,channel,body,ordering_key\nb,"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_formatting_variants_yield_same_rows(variant):
    assert read_rows(CSV_VARIANTS[variant]) == EXPECTED_ROWS


def test_line_numbers_count_blank_lines_and_quoted_newlines():
    rows = read_numbered_rows('Title\n\nkey,channel,body\na,sms,"1\n2"\n\nb,sms,x\n')
    assert [line_number for line_number, _ in rows] == [4, 7]


def test_cells_are_parsed_as_integers_booleans_and_json():
    content = 'key,data,targets,fallback,priority\n007,"{""n"": 1}","[{""channel"": ""sms""}]",TRUE,-3\n'
    assert read_rows(content) == [
        {"key": "007", "data": {"n": 1}, "targets": ({"channel": "sms"},), "fallback": True, "priority": -3}
    ]


def test_cell_may_exceed_default_csv_field_size_limit():
    assert read_rows("key,channel,body\na,sms," + "x" * 500_000)[0]["body"] == "x" * 500_000


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("key,chanel,body\n", 'line 1: unknown column "chanel". Did you mean "channel"?'),
        ("key,body,Body\n", 'line 1: the column "body" appears twice'),
        ("\na,sms,hello\n", 'line 2: found no header with a "key" column'),
        ("a,sms,hello\nkey,channel,body\nz,sms,hello\n", "line 1: this looks like a row"),
        (PLAIN_CSV + "c,sms\n", "line 4: the header has 4 columns, but this row has 2"),
        (PLAIN_CSV + "c,sms,hello, world,\n", "line 4: the header has 4 columns, but this row has 5"),
        (PLAIN_CSV + 'c,sms,"open,\nd,sms,x,\n', "line 4: a quote is never closed"),
        (PLAIN_CSV + 'c,sms,"open,\nd,sms,"x",\n', "line 4: a quote is never closed"),
        (",key,channel,body\n0,a,sms,x\n", "line 2: column 1 holds a value but has no name"),
        (PLAIN_CSV + "1.23457E+11,sms,x,\n", "line 4: key: looks like a long number that a spreadsheet has rounded"),
        ("key,sequence\na,1.000\n", "line 2: sequence: could be a decimal"),
        ("key,data\na,{'n': 1}\n", "line 2: data: not valid JSON"),
        ("key,data\na,NaN\n", "line 2: data: NaN is not JSON"),
        ("key,channel,body,send_at\na,sms,x,01/02/2027\n", "line 2: send_at: must be a date and time with a zone"),
    ],
)
def test_invalid_or_ambiguous_csv_is_rejected_with_line_number_and_cause(content, expected):
    assert expected in get_import_error(content, "csv")


@given(st.lists(st.text().filter(str.strip), max_size=5), st.sampled_from(",;\t|"), QUOTING_MODES)
def test_any_body_round_trips_through_csv_writer(bodies, delimiter, quoting):
    rows = [{"key": f"k{index}", "body": body, "channel": "sms"} for index, body in enumerate(bodies)]
    stream = io.StringIO()
    writer = csv.DictWriter(stream, ["key", "body", "channel"], delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert read_rows(stream.getvalue()) == rows
