import csv
import io
import json
from collections import Counter
from pathlib import Path

import pytest

from sendbook import InvalidInput, Status
from tests.audit.helpers import enqueue_emails, send_email, sqlite_only


def export_csv(ledger, **selection):
    file = io.StringIO(newline="")
    totals = ledger.export(file, **selection)
    return list(csv.DictReader(io.StringIO(file.getvalue(), newline=""))), totals


def test_export_has_one_row_and_one_status_per_delivery(populated_ledger):
    enqueue_emails(populated_ledger, 600)
    rows, totals = export_csv(populated_ledger)
    assert [(row["id"], row["status"]) for row in rows] == [
        (delivery.id, delivery.status) for delivery in populated_ledger.list()
    ]
    assert list(totals.statuses) == list(Status)
    assert +Counter(totals.statuses) == Counter(row["status"] for row in rows)
    assert sum(totals.statuses.values()) == totals.deliveries == len({row["id"] for row in rows}) == 608
    assert totals.channels == {"email": totals.statuses}
    assert populated_ledger.totals() == totals
    assert (rows[0]["recorded_at"], rows[0]["erased"], rows[0]["tenant"]) == ("2027-01-01T09:00:00.000Z", "false", "")


@sqlite_only
def test_adjacent_time_ranges_partition_deliveries(populated_ledger):
    boundary = "2027-01-01T09:00:01Z"
    before, after = export_csv(populated_ledger, until=boundary)[0], export_csv(populated_ledger, since=boundary)[0]
    assert [row["key"] for row in after] == ["later", "unwanted"]
    assert before + after == export_csv(populated_ledger)[0]


def test_export_filters_by_tenant_channel_and_category(populated_ledger):
    def export_keys(**selection):
        rows, _ = export_csv(populated_ledger, **selection)
        return [row["key"] for row in rows]

    assert export_keys(tenant="acme") == export_keys(category="news") == ["dan"]
    assert export_keys(tenant="acme", channel="email") == ["dan"]
    assert export_keys(channel="sms") == export_keys(tenant="acme", category="bills") == []


def test_export_as_of_is_unaffected_by_later_events(populated_ledger, clock):
    as_of = clock.now
    before = export_csv(populated_ledger, as_of=as_of)
    clock.advance("1m")
    populated_ledger.cancel("later")
    send_email(populated_ledger, "new")
    assert export_csv(populated_ledger, as_of=as_of) == before != export_csv(populated_ledger)


@sqlite_only
def test_export_terminates_under_continuous_sends(ledger):
    class SendingFile(io.StringIO):
        def write(self, text):
            send_email(ledger, f"during-{self.tell()}")
            list(ledger.list(limit=1))
            return super().write(text)

    send_email(ledger, "ann")
    assert ledger.export(SendingFile()).deliveries == 1


@sqlite_only
def test_formulas_are_escaped_in_csv_and_unchanged_in_json_lines(ledger):
    formulas = ['=HYPERLINK("x","y")', "+1+1", "-2", "@SUM(A1)", "\t=1", " =1", "\uff1d1", "'quoted"]
    for text in formulas:
        send_email(ledger, text, to="+15550100", ref=text, tenant=text, category=text, priority=-1)
    send_email(ledger, 'Zo\u00eb, "a=b"')
    *rows, plain = export_csv(ledger)[0]
    for row, text in zip(rows, formulas, strict=True):
        assert {row[name] for name in ("key", "ref", "tenant", "category")} == {f"'{text}"}
        assert (row["to"], row["priority"]) == ("'+15550100", "-1")
    assert plain["key"] == 'Zo\u00eb, "a=b"'
    ledger.export("all.jsonl")
    assert [json.loads(line)["key"] for line in Path("all.jsonl").read_text().splitlines()][:-1] == formulas


@sqlite_only
def test_erased_delivery_is_counted_without_its_address(populated_ledger):
    before = populated_ledger.totals()
    populated_ledger.erase("ann@example.com")
    assert populated_ledger.export("all.csv") == before
    assert [f"{name}@example.com" in Path("all.csv").read_text() for name in ("ann", "bob")] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"format": "xml"}, "format: must be"),
        ({"since": "yesterday"}, "since: must be a date"),
        ({"tenat": "acme"}, 'Did you mean "tenant"'),
    ],
)
@sqlite_only
def test_invalid_arguments_leave_existing_file_unchanged(ledger, arguments, expected_error):
    Path("all.csv").write_text("last month's")
    with pytest.raises(InvalidInput, match=expected_error):
        ledger.export("all.csv", **arguments)
    assert Path("all.csv").read_text() == "last month's"


@sqlite_only
def test_export_rejects_ledger_key_and_unwritable_paths(ledger, public_key):
    for name in ("sendbook.db", "sendbook.db-wal", "./sendbook.key"):
        with pytest.raises(InvalidInput, match="ledger's own files"):
            ledger.export(name)
    with pytest.raises(InvalidInput, match=r"missing/all\.csv: No such file"):
        ledger.export("missing/all.csv")
