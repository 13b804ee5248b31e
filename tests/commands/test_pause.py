"""Pausing and resuming channels."""

from datetime import timedelta

import pytest
from starlette.testclient import TestClient

from sendbook import InvalidInput
from sendbook.cli import main
from sendbook.web import create_app
from tests.support.mails import advance_and_drain, make_mail, send_and_drain
from tests.web.console.console_client import ConsoleClient


def test_pause_blocks_one_channel_for_all_workers_without_using_attempts(open_ledger, provider):
    channels = {"email": provider.make_channel(), "sms": provider.make_channel()}
    operator, worker = open_ledger(channels=channels), open_ledger(channels=channels)
    assert [operator.pause("email", actor="ann", reason="Bad template") for _ in range(2)] == [
        "paused",
        "already-paused",
    ]
    send_and_drain(worker, make_mail("held"), make_mail("text", channel="sms"))
    [delayed], [hold] = worker.list(status="delayed"), worker.holds()
    assert (delayed.key, delayed.waiting_for, delayed.attempts, provider.keys) == ("held", "pause", 0, ["text"])
    assert (hold.kind, hold.actor, hold.reason) == ("pause", "ann", "Bad template")
    assert worker.history("held")[-1].text == "Held: email is paused."
    operator.pause("*")
    assert [operator.resume("email") for _ in range(2)] == ["still-paused"] * 2
    assert worker.work(drain=True).attempts == 0
    assert [operator.resume(channel) for channel in ("*", "*", "email")] == ["resumed", "not-paused", "not-paused"]
    assert worker.work(drain=True).attempts == 1
    with pytest.raises(InvalidInput, match='Did you mean "email"'):
        operator.pause("emial")


@pytest.mark.parametrize(
    ("resumed_channel", "expected_text"),
    [
        ("email", 'email no longer has a pause of its own, but is still held: every channel is paused. Resume "*"'),
        ("*", "The pause of every channel has ended. Still paused, until resumed by name: email."),
    ],
)
def test_resume_reports_other_active_pause_in_every_interface(db, ledger, capsys, resumed_channel, expected_text):
    def pause_both():
        ledger.pause("*")
        ledger.pause("email")

    pause_both()
    assert ledger.resume(resumed_channel) == "still-paused"
    pause_both()
    assert main(["resume", resumed_channel, "--db", db]) == 0
    assert " ".join(capsys.readouterr().out.splitlines()).startswith(expected_text)
    key = ledger.create_key("ops", ["admin"])
    with TestClient(create_app(ledger)) as http:
        pause_both()
        response = http.post(f"/v1/channels/{resumed_channel}/resume", headers={"Authorization": f"Bearer {key}"})
        assert response.json() == {"result": "still-paused"}
        pause_both()
        console = ConsoleClient(http)
        console.sign_in(key)
        assert console.post_form("/channels/resume", channel=resumed_channel).notice.startswith(expected_text)


def test_resume_command_reports_expired_deliveries_and_a_missing_worker(db, ledger, clock, capsys):
    ledger.pause("email")
    ledger.send(make_mail("code", expires_at=clock.now + timedelta(minutes=5)))
    advance_and_drain(ledger, clock, "5m")
    ledger.send(make_mail("due", expires_at=clock.now + timedelta(days=3650)))
    assert main(["resume", "email", "--db", db]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "Resumed email.",
        "Still held, as no running worker serves it: email.",
        "1 delivery expired during the pause, and will not be sent unless retried.",
    ]
