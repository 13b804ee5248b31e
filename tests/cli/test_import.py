"""The `import` command. The file formats are tested in tests/importing."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from sendbook import Ledger
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS
from tests.support.cli import start_command, wait_for_command
from tests.support.internals import get_store
from tests.support.waiting import wait_until


def list_keys(run_cli):
    return [delivery["key"] for delivery in run_cli("list --json").lines]


def write_rows(row_count):
    Path("rows.csv").write_text("key,channel,body\n" + "".join(f"k{index},orders,b\n" for index in range(row_count)))


@pytest.mark.usefixtures("each_backend")
def test_repeated_import_counts_all_rows_as_duplicates(run_cli):
    Path("rows.csv").write_bytes(b"\xef\xbb\xbfOrders\r\nKey;Body\r\na;one\r\n\r\nb;two\r\na;one\r\n")
    report = run_cli("import rows.csv --channel orders --json").json
    assert report == {"recorded": 2, "duplicates": 1, "refused": [], "left": 0}
    assert run_cli("import rows.csv --channel orders") == (0, "0 recorded, 3 duplicates.\n", "")
    assert list_keys(run_cli) == ["a", "b"]


def test_one_invalid_row_prevents_recording_any_row(run_cli):
    Path("rows.csv").write_text("key,channel,body\na,orders,one\nb,ordres,two\n")
    error_line = run_cli("import rows.csv").get_error_line()
    assert error_line == 'rows.csv line 3: unknown channel "ordres". Did you mean "orders"? Nothing was recorded.'
    assert list_keys(run_cli) == []


@pytest.mark.usefixtures("each_backend")
def test_key_conflict_reports_line_number_and_counts(run_cli):
    run_cli("send --key b --channel orders --body first")
    Path("rows.csv").write_text('key,body\na,"two\nlines"\nb,second\nc,three\nc,four\n')
    result = run_cli("import rows.csv --channel orders --json")
    assert re.fullmatch(
        r'rows.csv line 4: key "b" was .* 2 recorded, 0 duplicates, 2 refused\.', result.get_error_line()
    )
    assert [error["line"] for error in result.json["refused"]] == [4, 6]
    assert list_keys(run_cli) == ["b", "a", "c"]


def test_dash_reads_rows_from_stdin(run_cli):
    process = start_command("import", "-", stdin=subprocess.PIPE)
    result = wait_for_command(process, '{"key": "a", "channel": "orders", "body": "b"}\n')
    assert result == (0, "1 recorded, 0 duplicates.\n", "")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_interrupted_import_reports_first_unrecorded_line(run_cli, signal_number):
    write_rows(40_000)
    with Ledger() as ledger:
        process = start_command("import", "rows.csv", "--json")
        wait_until(lambda: next(ledger.events(), None))
        process.send_signal(signal_number)
        result = wait_for_command(process)
        recorded_count = sum(1 for _ in ledger.events())
    assert (result.json["recorded"], result.json["left"]) == (recorded_count, 40_000 - recorded_count)
    expected_prefix = f"rows.csv line {recorded_count + 2}: interrupted. {recorded_count:,} recorded"
    assert result.get_error_line(130).startswith(expected_prefix)


def test_second_import_records_remaining_rows_after_database_error(run_cli):
    write_rows(MAX_BATCH_ITEMS + 500)
    with Ledger() as ledger:
        database = get_store(ledger).database
        database.execute_write(
            f"""CREATE TRIGGER fail_insert BEFORE INSERT ON sendbook_log WHEN new.position > {MAX_BATCH_ITEMS}
            BEGIN SELECT raise(ABORT, 'disk full'); END"""
        )
        error_line = run_cli("import rows.csv").get_error_line()
        database.execute_write("DROP TRIGGER fail_insert")
    pattern = rf"rows.csv line {MAX_BATCH_ITEMS + 2}: .*disk full.* {MAX_BATCH_ITEMS:,} recorded.* 500 rows left"
    assert re.match(pattern, error_line)
    assert run_cli("import rows.csv").out == f"500 recorded, {MAX_BATCH_ITEMS:,} duplicates.\n"
