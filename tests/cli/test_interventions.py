"""The commands that change deliveries: cancel, retry, pause, suppress, receipt and bounces."""

import os
import pty
from datetime import datetime
from pathlib import Path

import pytest

from sendbook.cli import context
from tests.support.cli import start_command, wait_for_command

BOUNCE_TEMPLATE = """\
From: mailer-daemon@example.test
Content-Type: multipart/report; report-type=delivery-status; boundary=b

--b
Content-Type: message/delivery-status

Original-Envelope-Id: {id}

Final-Recipient: rfc822; zoe@example.test
Action: failed
Status: 5.1.1

--b--
"""


def send_notification(run_cli, key, options="", channel="orders"):
    return run_cli(f"send --key {key} --channel {channel} --body b {options} --json").json["id"]


def get_statuses(run_cli):
    return {delivery["key"]: delivery["status"] for delivery in run_cli("list --json").lines}


def make_dead_letters(run_cli, sink):
    failures = [("a", "orders", 503), ("b", "orders", 503), ("c", "orders", 400), ("d", "alerts", 503)]
    for key, channel, http_status in failures:
        sink.script(http_status, id=send_notification(run_cli, key, channel=channel))
    run_cli("work --drain")


@pytest.mark.usefixtures("each_backend")
def test_cancel_records_actor_and_reason_and_fails_after_send(run_cli):
    send_notification(run_cli, "a")
    send_notification(run_cli, "b")
    assert run_cli("cancel a --actor ana --reason refunded --json").json == {"result": "stopped"}
    last_history_text = run_cli("history a --json").lines[-1]["text"]
    assert "ana" in last_history_text
    assert "refunded" in last_history_text
    run_cli("work --drain")
    late_result = run_cli("cancel b --json")
    assert (late_result.status, late_result.json) == (1, {"result": "too-late"})
    assert "is sent-to-provider" in run_cli("retry b").get_error_line()
    assert run_cli("retry b --new-copy --json").json["handoff_key"].endswith("-2")


@pytest.mark.usefixtures("each_backend")
def test_bulk_retry_previews_requires_confirmation_and_is_rate_limited(run_cli, sink):
    make_dead_letters(run_cli, sink)
    largest_group = run_cli("dead-letters --json").lines[0]
    assert (largest_group["channel"], largest_group["deliveries"]) == ("orders", 2)
    retry_command = f"retry --channel orders --cause {largest_group['cause']} --per-second 0.001"
    assert run_cli(f"{retry_command} --preview --json").json["matched"] == 2
    error_line = run_cli(retry_command).get_error_line()
    assert error_line.startswith("This would retry 2 failed deliveries. Nothing was changed. Add --yes")
    assert set(get_statuses(run_cli).values()) == {"failed"}
    assert run_cli(f"{retry_command} --yes --json").json["results"] == {"retrying": 2}
    second_due_at = datetime.fromisoformat(run_cli("status b --json").json["waiting_until"])
    first_retried_at = datetime.fromisoformat(run_cli("status a --json").json["updated_at"])
    assert (second_due_at - first_retried_at).total_seconds() > 900
    assert run_cli("cancel --status failed --until 2000-01-01T00:00Z --json").json["matched"] == 0
    assert run_cli("cancel --channel alerts --yes").out == "1 matched: 1 stopped.\n"
    run_cli("work --drain")
    assert get_statuses(run_cli) == {"a": "sent-to-provider", "b": "queued", "c": "failed", "d": "cancelled"}


def test_bulk_cancel_at_preview_position_skips_later_failures_and_is_idempotent(run_cli, sink):
    make_dead_letters(run_cli, sink)
    position_option = run_cli("cancel --channel orders --preview").out.rpartition("with ")[2].rstrip(".\n")
    sink.script(400, id=send_notification(run_cli, "later"))
    run_cli("work --drain")
    outputs = [run_cli(f"cancel --channel orders {position_option} --yes").out for _ in range(2)]
    assert outputs == ["3 matched: 3 stopped.\n", "3 matched: 3 already-cancelled.\n"]
    assert get_statuses(run_cli)["later"] == "failed"
    assert run_cli(f"cancel {position_option} --yes").status == 2


def test_confirmation_covers_only_deliveries_that_it_counted(run_cli, sink, monkeypatch):
    make_dead_letters(run_cli, sink)

    def replace_dead_letter(preview_text):
        run_cli("cancel a")
        sink.script(400, id=send_notification(run_cli, "later"))
        run_cli("work --drain")

    monkeypatch.setattr(context, "require_confirmation", replace_dead_letter)
    assert run_cli("retry --channel orders").out == "3 matched: 2 retrying, 1 changed.\n"
    assert get_statuses(run_cli)["later"] == "failed"


@pytest.mark.parametrize(
    ("user_input", "exit_status", "delivery_status"), [(b"y\n", 0, "cancelled"), (b"\n", 1, "queued")]
)
def test_bulk_cancel_prompts_when_stdin_is_terminal(run_cli, user_input, exit_status, delivery_status):
    send_notification(run_cli, "a")
    controller_fd, terminal_fd = pty.openpty()
    os.write(controller_fd, user_input)
    result = wait_for_command(start_command("cancel", "--status", "queued", stdin=terminal_fd))
    os.close(controller_fd)
    os.close(terminal_fd)
    assert "This would cancel 1 queued delivery. Go ahead?" in result.err
    assert (result.status, get_statuses(run_cli)) == (exit_status, {"a": delivery_status})


@pytest.mark.usefixtures("each_backend")
def test_channel_can_be_paused_before_its_first_delivery(run_cli):
    assert run_cli("pause orders --actor ana --reason outage --json").json == {"result": "paused"}
    send_notification(run_cli, "a")
    send_notification(run_cli, "b", channel="alerts")
    run_cli("work --drain")
    assert get_statuses(run_cli) == {"a": "delayed", "b": "sent-to-provider"}
    assert {"orders", "pause", "ana", "outage"} <= set(run_cli("holds").out.split())
    assert [run_cli("resume orders --json").json["result"] for _ in range(2)] == ["resumed", "not-paused"]
    assert run_cli("work --drain").out == "1 attempt: 1 accepted.\n"


@pytest.mark.usefixtures("each_backend")
def test_suppression_applies_to_its_category_until_lifted(run_cli):
    assert run_cli("suppress Zoe@Example.test --category news --json").json == {"result": "suppressed"}
    send_notification(run_cli, "a", "--to zoe@example.test --category news")
    send_notification(run_cli, "b", "--to zoe@example.test")
    run_cli("work --drain")
    assert get_statuses(run_cli) == {"a": "suppressed", "b": "sent-to-provider"}
    assert run_cli("suppressions --json").json["category"] == "news"
    assert run_cli("retry --status suppressed --yes").get_error_line().startswith("1 refused")
    assert run_cli("unsuppress --to zoe@example.test --category news --json").json == {"result": "lifted"}
    assert run_cli("retry a --json").json["result"] == "retrying"


@pytest.mark.usefixtures("each_backend")
def test_receipt_updates_delivery_and_unmatched_receipt_is_listed(run_cli):
    send_notification(run_cli, "a")
    run_cli("work --drain")
    results = [run_cli("receipt a --kind delivered --json").json["result"] for _ in range(2)]
    assert results == ["recorded", "duplicate"]
    assert get_statuses(run_cli) == {"a": "delivered"}
    assert "matches no delivery" in run_cli("receipt --kind bounced --channel orders --provider-id p-9").out
    assert run_cli("receipts --json").json["provider_id"] == "p-9"
    assert "p-9" in run_cli("receipts").out


@pytest.mark.usefixtures("each_backend")
def test_receipt_finds_key_of_one_tenant_and_rejects_key_of_several(run_cli):
    id = send_notification(run_cli, "a", "--tenant acme")
    for tenant in ("acme", "rival"):
        send_notification(run_cli, "shared", f"--tenant {tenant}")
    run_cli("work --drain")
    recorded = run_cli("receipt a --kind delivered --json").json
    assert (recorded["result"], recorded["id"]) == ("recorded", id)
    assert run_cli("receipt a --kind delivered --tenant acme --json").json["result"] == "duplicate"
    assert "Name the tenant" in run_cli("receipt shared --kind delivered").get_error_line()
    assert run_cli("receipts --json").lines == []
    assert run_cli("receipt unknown --kind delivered --json").json["result"] == "unmatched"


@pytest.mark.parametrize("command", ["retry", "cancel"])
def test_bulk_command_that_matches_nothing_does_not_print_preview_text(run_cli, command):
    send_notification(run_cli, "a")
    assert run_cli(f"{command} --channel orders --yes").out == "No failed delivery matches. Nothing was changed.\n"
    assert run_cli(f"{command} --channel orders --preview").out == f"This would {command} 0 failed deliveries.\n"


@pytest.mark.usefixtures("each_backend")
def test_bounces_is_idempotent_and_dry_run_records_nothing(run_cli):
    Path("mail").mkdir()
    Path("mail/1.eml").write_text(BOUNCE_TEMPLATE.format(id=send_notification(run_cli, "a", "--to zoe@example.test")))
    Path("mail/2.eml").write_text("Subject: Out of office\n\nBack on Monday.\n")
    Path("mail/3.eml").write_text(BOUNCE_TEMPLATE.format(id="unknown-id"))
    run_cli("work --drain")
    report = run_cli("bounces mail --dry-run --json --db absent.db").lines[0]
    assert (report["file"], report["status_code"], report["suppresses"]) == ("mail/1.eml", "5.1.1", True)
    results = [(bounce["result"], bounce["suppresses"]) for bounce in run_cli("bounces mail --json").lines]
    assert results == [("recorded", True), ("unread", False), ("unmatched", False)]
    assert get_statuses(run_cli) == {"a": "failed"}
    assert run_cli("bounces mail/1.eml").out.endswith("1 duplicate.\n")


def test_national_phone_number_is_normalized_by_channel_or_rejected_without_it(run_cli, sink, monkeypatch):
    account = f'account_sid = "AC{"0" * 32}"\nauth_token = "env:SMS_TOKEN"\nsender = "+12025550100"'
    with open("sendbook.toml", "a") as config:
        config.write(f'[channels.sms]\ntype = "twilio"\n{account}\ndefault_region = "US"\nbase_url = "{sink.url}"')
    monkeypatch.setenv("SMS_TOKEN", "token-for-tests")
    run_cli("send --key k --channel sms --to +12025550143 --body b")
    assert run_cli("list --to 2025550143 --json").json["key"] == "k"
    assert run_cli("person --to 2025550143").json["delivery"]["key"] == "k"
    assert run_cli("erase --to 2025550143 --dry-run --json").json["deliveries"] == 1
    run_cli("suppress 2025550143")
    assert "+12025550143" in {suppression["to"] for suppression in run_cli("suppressions --json").lines}
    assert run_cli("unsuppress 2025550143 --json").json["result"] == "lifted"
    monkeypatch.delenv("SMS_TOKEN")
    assert "2025550199" in run_cli("suppress 2025550199").get_error_line()
    assert run_cli("suppress +12025550199").status == 0
