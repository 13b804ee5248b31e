"""Notifications with several targets."""

import pytest

from sendbook import Channel, InvalidInput, Outcome, Retry
from sendbook.channels import Twilio
from tests.support.mails import (
    CONTENT_REJECTED,
    TRANSIENT_FAILURE,
    UNCERTAIN_TIMEOUT,
    advance_and_drain,
    send_and_drain,
)

TARGETS = [
    {"channel": "push", "to": "token"},
    {"channel": "sms", "to": "+14155550100"},
    {"channel": "email", "to": "a@b.c"},
]


def make_notification(key="a", **fields):
    return {"key": key, "body": "Hello", "targets": TARGETS, **fields}


@pytest.fixture
def ledger(open_ledger, provider):
    channel = provider.make_channel(retry=Retry(max_attempts=2, max_uncertain_resends=0))
    return open_ledger(channels=dict.fromkeys(("push", "sms", "email"), channel))


def list_statuses(ledger, key="a"):
    return [delivery.status for delivery in ledger.deliveries(key)]


def list_sent_channels(provider):
    return [message.channel for message in provider.messages]


def test_fan_out_creates_independent_delivery_for_each_target(ledger, provider):
    ledger.suppress("token")
    send_and_drain(ledger, make_notification(), make_notification())
    assert list_statuses(ledger) == ["suppressed", "sent-to-provider", "sent-to-provider"]
    assert len({message.handoff_key for message in provider.messages}) == len(provider.messages) == 2
    assert "Target 1: Suppressed" in str(ledger.history("a"))
    with pytest.raises(InvalidInput, match="has 3 targets"):
        ledger.retry("a")


def test_fallback_starts_only_after_definite_failure_of_previous_target(ledger, provider, clock):
    provider.script_outcomes("a", TRANSIENT_FAILURE, TRANSIENT_FAILURE)
    send_and_drain(ledger, make_notification(fallback=True))
    assert (list_sent_channels(provider), ledger.deliveries("a")[1].waiting_for) == (["push"], "earlier-target")
    advance_and_drain(ledger, clock, "1m")
    assert list_statuses(ledger) == ["failed", "sent-to-provider", "cancelled"]
    assert ledger.status("a").channel == "sms"


def test_uncertain_target_ends_chain_unless_fallback_if_uncertain(ledger, provider):
    for key in "ab":
        provider.script_outcomes(key, UNCERTAIN_TIMEOUT)
    send_and_drain(
        ledger, make_notification("a", fallback=True), make_notification("b", fallback=True, fallback_if_uncertain=True)
    )
    assert list_statuses(ledger, "a") == ["failed", "cancelled", "cancelled"]
    assert list_statuses(ledger, "b") == ["failed", "sent-to-provider", "cancelled"]


def test_late_bounce_starts_next_target(ledger, provider):
    send_and_drain(ledger, make_notification(fallback=True))
    for _ in range(2):
        ledger.receipt(id=provider.messages[-1].handoff_key, kind="bounced")
        ledger.work(drain=True)
    assert list_sent_channels(provider) == ["push", "sms", "email"]


def test_opt_out_or_cancellation_ends_chain(ledger, provider, clock):
    provider.script_outcomes("a", Outcome.opted_out("stop"))
    send_and_drain(ledger, make_notification("a", fallback=True, category="news"))
    provider.script_outcomes("b", CONTENT_REJECTED, TRANSIENT_FAILURE)
    send_and_drain(ledger, make_notification("b", fallback=True))
    assert ledger.cancel("b") == "stopped"
    advance_and_drain(ledger, clock, "1h")
    assert list_sent_channels(provider) == ["push", "push", "sms"]


def test_cancel_of_fan_out_returns_most_severe_result(ledger):
    ledger.send(make_notification())
    [claim] = ledger.claim("sms")
    assert ledger.cancel("a") == "may-still-arrive"
    ledger.report(claim, Outcome.accepted())
    assert ledger.cancel("a") == "too-late"
    assert list_statuses(ledger) == ["cancelled", "sent-to-provider", "cancelled"]


def test_bulk_retry_rejects_target_whose_fallback_succeeded(ledger, provider):
    provider.script_outcomes("a", CONTENT_REJECTED)
    ledger.send(make_notification(fallback=True))
    ledger.work(drain=True)
    assert ledger.retry_all().results == {"refused": 1}
    assert ledger.retry(ledger.deliveries("a")[0].id, new_copy=True).result == "retrying"


def test_bulk_retry_restarts_one_target_of_failed_chain(ledger, provider):
    provider.script_outcomes("a", CONTENT_REJECTED, CONTENT_REJECTED, CONTENT_REJECTED)
    ledger.send(make_notification(fallback=True))
    ledger.work(drain=True)
    assert ledger.retry_all().results == {"retrying": 1, "refused": 2}


def test_sms_target_can_be_corrected_when_email_target_has_attachment(open_ledger):
    sms = Twilio(account_sid="AC" + "0" * 32, auth_token="token", sender="+14155550199")
    ledger = open_ledger(channels={"email": Channel(), "sms": sms})
    targets = [{"channel": "email", "to": "ann@example.com"}, {"channel": "sms", "to": "+12025550143"}]
    ledger.send(key="a", targets=targets, body="Your invoice", attachments=[{"filename": "a.pdf", "content": b"x"}])
    [claim] = ledger.claim("sms")
    ledger.report(claim, Outcome.invalid_address("twilio-21211"))
    ledger.retry(claim.message.id, to="+1 202 555 0144")
    assert [claim.message.to for claim in ledger.claim("sms")] == ["+12025550144"]
