"""Fallback timeouts on the command line and in files, and the commands that move and restore a ledger."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from sendbook import Ledger

SEND_CHAIN = "send --key k --body x --fallback --target orders --target alerts --send-at 2100-01-01T00:00:00Z"
SEND_AT = datetime.fromisoformat("2100-01-01T00:00:00Z")


def get_budget(run_cli):
    return datetime.fromisoformat(run_cli("status k --json").lines[0]["fallback_at"]) - SEND_AT


@pytest.mark.parametrize("options", ["--timeout 30s", "--timeout 30s --timeout 1h"])
def test_send_sets_timeout_of_targets(run_cli, options):
    assert run_cli(f"{SEND_CHAIN} {options}").status == 0
    assert get_budget(run_cli) == timedelta(seconds=30)


def test_send_rejects_timeout_without_target(run_cli):
    result = run_cli("send --key k --channel orders --body x --timeout 30s")
    assert "1 --timeout for 0 --target" in result.get_error_line(2)


def test_import_reads_timeout_and_base64(run_cli):
    Path("sendbook.toml").write_text('[channels.mail]\ntype = "smtp"\nhost = "smtp.test"\nsender = "a@example.com"\n')
    targets = [{"channel": "mail", "to": f"{name}@example.com", "timeout": "2m"} for name in ("ann", "bob")]
    row = {"key": "k", "fallback": True, "targets": targets, "send_at": SEND_AT.isoformat()}
    Path("rows.jsonl").write_text(json.dumps(row | {"attachments": [{"filename": "a.txt", "content": "paid"}]}))
    assert run_cli("import rows.jsonl").status == 0
    assert get_budget(run_cli) == timedelta(minutes=2)
    with Ledger("sendbook.db") as ledger:
        assert ledger.message("k").attachments[0].content == b"\xa5\xa8\x9d"


def test_move_stops_original_until_it_is_marked_as_restored(run_cli):
    run_cli("send --key k --channel orders --body x")
    assert "The original can no longer send" in run_cli("copy new.db --move").out
    assert not run_cli("status k --json --db new.db").json["may_have_arrived"]
    assert "was moved" in run_cli("send --key other --channel orders --body x").get_error_line()
    assert run_cli("mark-restored --json").json == {"deliveries": 1, "inbox_rows": 0}
    assert run_cli("status k --json").json["may_have_arrived"]
