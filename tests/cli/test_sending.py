"""The commands that set up a ledger, send, deliver and query."""

import json
import signal
import sqlite3
import stat
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from standardwebhooks import Webhook

from sendbook import Ledger
from sendbook.testing import HANG, SinkReply
from tests.support.cli import start_command, wait_for_command
from tests.support.waiting import wait_until


@pytest.mark.usefixtures("each_backend")
def test_send_is_idempotent_and_delivery_appears_in_all_queries(run_cli, sink):
    send_command = "send --key k --channel orders --json --body"
    id = run_cli(send_command, "héllo").json["id"]
    assert run_cli(send_command, "héllo").json == {"id": id, "duplicate": True}
    assert "needs a new key" in run_cli(send_command, "other").get_error_line()
    assert run_cli("work --drain --json").json == {"attempts": 1, "outcomes": {"accepted": 1}}
    assert [request.body.decode() for request in sink.requests] == ["héllo"]
    expected = {"id": id, "key": "k", "channel": "orders", "status": "sent-to-provider", "attempts": 1}
    expected |= {"dead_letter": False, "may_be_duplicated": False}
    for query in ("status k", f"status {id}", "list --status sent-to-provider"):
        assert expected.items() <= run_cli(query, "--json").json.items()
        assert {id, "sent-to-provider"} <= set(run_cli(query).out.split())
    history = run_cli("history k --json").lines
    assert [line["type"] for line in history[-3:]] == ["attempt-started", "sink-accepted", "acknowledged"]
    assert all(line["text"] in run_cli("history k").out for line in history)
    assert [event["position"] for event in run_cli("events --after 4 --json").lines][:2] == [5, 6]
    assert run_cli("rebuild --json").json["events"] == len(run_cli("events").out.splitlines())


def test_send_accepts_body_file_attachment_data_and_multiple_targets(run_cli):
    Path("body.txt").write_bytes(b"one\r\ntwo")
    Path("bill.pdf").write_bytes(b"\0\xff")
    with Path("sendbook.toml").open("a") as config_file:
        config_file.write('\n[channels.email]\ntype = "smtp"\nhost = "mail.example.test"\nsender = "a@example.test"\n')
    options = "--body-file body.txt --attach bill.pdf --tenant acme --priority 5"
    command = f"send --key k --target orders --target alerts:team:ops {options}"
    assert "attachments: no target would send it" in run_cli(command).get_error_line()
    run_cli(f"{command} --target email:ana@example.test")
    run_cli("send --key data --channel orders --data [1]")
    targets = [(delivery["channel"], delivery["to"]) for delivery in run_cli("status k --json").lines]
    assert targets == [("orders", None), ("alerts", "team:ops"), ("email", "ana@example.test")]
    with Ledger(config="sendbook.toml") as ledger:
        messages = {claim.message.key: claim.message for claim in ledger.claim("orders", limit=2)}
    message = messages["k"]
    assert (message.body, message.tenant, message.priority, messages["data"].data) == ("one\r\ntwo", "acme", 5, [1])
    [attachment] = message.attachments
    assert (attachment.filename, attachment.content) == ("bill.pdf", b"\0\xff")
    assert attachment.content_type == "application/pdf"


def test_body_file_ignores_utf8_bom_and_rejects_other_encodings(run_cli):
    def send_body_file(encoding):
        Path("body.txt").write_text("Zoë", encoding)
        return run_cli("send --key k --channel orders --body-file body.txt --json")

    assert [send_body_file(encoding).json["duplicate"] for encoding in ("utf-8", "utf-8-sig")] == [False, True]
    for encoding in ("utf-16", "cp1252"):
        assert '"body.txt" is not UTF-8' in send_body_file(encoding).get_error_line()


@pytest.mark.parametrize("command", ["holds", "dead-letters", "keys list"])
def test_truncated_listing_accepts_the_limit_option_that_it_suggests(run_cli, sink, command):
    sink.script(400, 400)
    for channel in ("orders", "alerts"):
        run_cli(f"send --key {channel} --channel {channel} --body b")
        run_cli("work --drain")
        run_cli(f"pause {channel}")
        run_cli(f"keys create {channel} --scope read")
    assert len(run_cli(f"{command} --json").lines) == 2
    assert "use --limit" in run_cli(f"{command} --limit 1").err


def test_table_is_truncated_with_notice_and_json_is_complete(run_cli):
    with Ledger(config="sendbook.toml") as ledger:
        fields = {"channel": "orders", "body": "b"}
        ledger.send_many({"key": f"k{index}", "ref": str(index % 2), **fields} for index in range(120))
    table = run_cli("list")
    assert len(table.out.splitlines()) == 101
    assert "first 100" in table.err
    assert len(run_cli("list --json").lines) == 120
    first_page = run_cli("list --ref 1 --newest-first --limit 2 --json").lines
    second_page = run_cli(f"list --ref 1 --newest-first --limit 1 --after {first_page[-1]['cursor']} --json").lines
    assert [delivery["key"] for delivery in first_page + second_page] == ["k119", "k117", "k115"]


def test_status_finds_inbox_row_and_inbox_lists_rejected_row(run_cli):
    run_cli("migrate")
    rows = [(json.dumps({"key": "k", "channel": "orders", "body": "b"}),), ("{oops",)]
    with closing(sqlite3.connect("sendbook.db")) as connection, connection:
        connection.executemany("INSERT INTO sendbook_inbox (notification) VALUES (?)", rows)
    assert run_cli("status k --json").json["status"] == "queued"
    assert run_cli("inbox --json").json["notification"] == "{oops"
    assert "not valid JSON" in run_cli("inbox").out


@pytest.mark.usefixtures("each_backend")
def test_migrate_creates_ledger_and_is_idempotent(run_cli):
    first_migration = run_cli("migrate --json").json
    assert first_migration["from_format"] == 0
    assert run_cli("migrate --json").json["from_format"] == first_migration["to_format"]
    assert run_cli("list") == (0, "", "No delivery matches.\n")


def test_starter_config_is_owner_only_and_signs_webhooks(run_cli, sink):
    path = Path(run_cli("init --config new.toml --json").json["config"])
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    channel_settings = tomllib.loads(path.read_text())["channels"]["orders"]
    path.write_text(path.read_text().replace(channel_settings["url"], sink.url))
    run_cli("--config new.toml send --key k --channel orders --data [1]")
    run_cli("--config new.toml work --drain")
    [request] = sink.requests
    assert Webhook(channel_settings["secret"]).verify(request.body, request.headers) == [1]


def test_sigterm_completes_in_flight_send_and_events_follow_streams_it(run_cli, sink):
    sink.script(HANG)
    run_cli("send --key k --channel orders --body b")
    with start_command("events", "--follow", "--json") as events_process:
        try:
            worker = start_command("work", "--json")
            sink.wait_for(1)
            worker.send_signal(signal.SIGTERM)
            sink.release()
            worker_result = wait_for_command(worker)
            wait_until(lambda: json.loads(events_process.stdout.readline())["type"] == "acknowledged")
        finally:
            events_process.send_signal(signal.SIGINT)
        assert (events_process.stderr.read(), events_process.wait()) == ("", 130)
    assert (worker_result.status, worker_result.json["outcomes"]) == (0, {"accepted": 1})
    assert "INFO worker started on orders, alerts" in worker_result.err


def test_channels_lists_capabilities_and_channel_test_bypasses_ledger(run_cli, sink):
    channels = [(channel["name"], channel["type"], channel["looks_up"]) for channel in run_cli("channels --json").lines]
    assert channels == [("orders", "webhook", False), ("alerts", "webhook", False)]
    sink.script(200, SinkReply(401, body="wrong token"))
    assert run_cli("channels test orders --json").json["result"] == "accepted"
    failed_result = run_cli("channels test orders")
    assert failed_result.status == 1
    assert "wrong token" in failed_result.out
    assert "credentials" in failed_result.out
    assert len(sink.requests) == 2
    assert 'Did you mean "orders"?' in run_cli("channels test ordres").get_error_line()
    assert not Path("sendbook.db").exists()


def test_channel_test_enforces_allow_list(run_cli, sink):
    config = Path("sendbook.toml")
    config.write_text('allow_only = ["*@example.test"]\n' + config.read_text())
    result = run_cli("channels test orders --to customer@example.org --json")
    assert (result.status, result.json["result"], sink.requests) == (1, "suppressed", [])
