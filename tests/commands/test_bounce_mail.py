"""Bounce mail is unsigned, so it affects only a delivery whose Message-ID its sender cannot have derived."""

import io

import pytest

from sendbook import Channel, InvalidInput, Outcome
from sendbook.channels.bounces import read_bounces
from tests.channels.email.test_bounces import make_recipient_fields, make_report
from tests.channels.stubs.smtp import SmtpStub
from tests.support.mails import claim_and_report, make_mail
from tests.support.suppressions import ANN, CHANNELS, find_blocked_channels, send_accepted

BOB = "bob@example.com"


@pytest.fixture
def ledger(open_ledger):
    return open_ledger(channels=CHANNELS)


def make_bounce_mail(bounce_key, to):
    headers = f"To: {to}\nMessage-ID: <{bounce_key}@example.com>\n"
    return io.BytesIO(make_report(make_recipient_fields(to=to), returned=headers))


def record_bounce(ledger, bounce_key, to):
    [bounce] = ledger.bounces(make_bounce_mail(bounce_key, to))
    return bounce.recorded


def send_to_ann_and_bob(ledger, channel):
    ledger.send(key="both", body="Hello", targets=[{"channel": channel, "to": to} for to in (ANN, BOB)])
    return sorted(claim_and_report(ledger, Outcome.accepted(), channel), key=lambda message: message.to)


def test_key_derived_from_sibling_matches_nothing_and_genuine_key_matches(ledger):
    ann, bob = send_to_ann_and_bob(ledger, "email")
    notification_id = f"{ann.id[:-4]}0000"
    for forged_key in (ann.bounce_key.replace(ann.id, bob.id), bob.id, notification_id):
        assert record_bounce(ledger, forged_key, BOB).id is None
    assert ({d.status for d in ledger.list()}, list(ledger.suppressions())) == ({"sent-to-provider"}, [])
    assert record_bounce(ledger, bob.bounce_key, BOB) == ("recorded", bob.id, True)
    assert [(s.to, s.medium) for s in ledger.suppressions()] == [(BOB, "email")]


def test_only_message_id_that_smtp_server_received_bounces_its_recipient(open_ledger):
    with SmtpStub() as server:
        ledger = open_ledger(channels={"email": server.channel})
        ledger.send(key="both", body="Hello", targets=[{"channel": "email", "to": to} for to in (ANN, BOB)])
        ledger.work(drain=True)
    keys = {str(mail["To"]): mail["Message-ID"][1:].partition("@")[0] for mail in server.mails}
    incremented_key = f"{int(keys[ANN][:32], 16) + 1:032x}{keys[ANN][32:]}"
    assert (record_bounce(ledger, incremented_key, BOB).result, list(ledger.suppressions())) == ("unmatched", [])
    assert record_bounce(ledger, keys[BOB], BOB).suppresses
    assert [delivery.status for delivery in ledger.deliveries("both")] == ["sent-to-provider", "failed"]


def test_recipient_of_mistyped_address_cannot_bounce_corrected_one(ledger):
    send_accepted(ledger, "a", "email")
    retried = ledger.retry("a", to=BOB, new_copy=True)
    [message] = claim_and_report(ledger, Outcome.accepted())
    assert record_bounce(ledger, retried.handoff_key, BOB).result == "unmatched"
    record_bounce(ledger, retried.id, BOB)
    assert (ledger.status("a").status, [s.to for s in ledger.suppressions()]) == ("sent-to-provider", [ANN])
    assert record_bounce(ledger, message.bounce_key, BOB).result == "recorded"
    assert ledger.status("a").status == "failed"


@pytest.mark.parametrize("channel", ["chat", "crm"])
def test_key_derived_for_sibling_on_channel_without_medium_matches_nothing(ledger, channel):
    _, bob = send_to_ann_and_bob(ledger, channel)
    assert (record_bounce(ledger, bob.id, BOB).result, list(ledger.suppressions())) == ("unmatched", [])
    assert record_bounce(ledger, bob.bounce_key, BOB) == ("recorded", bob.id, True)


@pytest.mark.parametrize(
    ("sibling_channel", "sibling_outcome", "expected"),
    [
        ("email", None, "recorded"),
        ("email", Outcome.content_rejected("spam"), "unmatched"),
        ("sms", Outcome.accepted(), "recorded"),
        ("push", Outcome.invalid_address("gone"), "recorded"),
        ("push", Outcome.accepted(), "unmatched"),
    ],
)
def test_key_without_tag_matches_unless_sibling_can_have_revealed_its_key(
    open_ledger, sibling_channel, sibling_outcome, expected
):
    ledger = open_ledger(channels=CHANNELS | {"push": Channel(medium="push")})
    ledger.send(
        key="a", body="Hello", targets=[{"channel": sibling_channel, "to": ANN}, {"channel": "chat", "to": BOB}]
    )
    if sibling_outcome:
        claim_and_report(ledger, sibling_outcome, sibling_channel)
    [bob] = claim_and_report(ledger, Outcome.accepted(), "chat")
    assert record_bounce(ledger, bob.handoff_key, BOB).result == expected


@pytest.mark.parametrize(("to", "expected"), [(None, "recorded"), (BOB, "unmatched")])
def test_key_of_new_copy_matches_without_tag_unless_address_was_corrected(ledger, to, expected):
    send_accepted(ledger, "a", "chat")
    ledger.retry("a", to=to, new_copy=True)
    [message] = claim_and_report(ledger, Outcome.accepted(), "chat")
    assert record_bounce(ledger, message.handoff_key, message.to).result == expected


def test_recorded_mail_stays_duplicate_after_its_key_becomes_derivable(ledger):
    targets = [{"channel": "chat", "to": BOB}, {"channel": "email", "to": ANN}]
    ledger.send(key="a", body="Hello", targets=targets, fallback=True)
    [bob] = claim_and_report(ledger, Outcome.accepted(), "chat")
    assert record_bounce(ledger, bob.id, BOB).result == "recorded"
    assert claim_and_report(ledger, Outcome.accepted(), "email")
    assert (record_bounce(ledger, bob.id, BOB).result, list(ledger.unmatched_receipts())) == ("duplicate", [])


def test_bounce_mail_is_still_authenticated_after_conversion_to_json(ledger):
    _, bob = send_to_ann_and_bob(ledger, "email")
    for key, expected in ((bob.id, "unmatched"), (bob.bounce_key, "recorded")):
        [report] = read_bounces(make_bounce_mail(key, BOB))
        assert ledger.receipt(report.receipt.model_dump(mode="json")).result == expected


def test_bounce_tag_that_would_not_be_verified_is_rejected(ledger):
    with pytest.raises(InvalidInput, match="bounce_tag: requires is_bounce_mail"):
        ledger.receipt(kind="bounced", id="a", bounce_tag="0" * 20)


@pytest.mark.parametrize(
    ("channel", "expected"),
    [("email", {"email", "bulk"}), ("chat", {"chat", "email", "bulk"}), ("sms", set()), ("crm", {"email", "bulk"})],
)
def test_bounce_mail_concerns_only_email(ledger, channel, expected):
    send_accepted(ledger, "a", channel)
    assert record_bounce(ledger, ledger.status("a").id, ANN).result == ("recorded" if expected else "unmatched")
    assert find_blocked_channels(ledger) == expected


def test_message_id_is_never_read_as_idempotency_key(ledger):
    send_accepted(ledger, "a" * 32, "email")
    assert record_bounce(ledger, "a" * 32, ANN).result == "unmatched"


def test_bounce_mail_for_erased_delivery_cannot_suppress_address_that_it_names(ledger):
    id = ledger.send(make_mail("a", to=ANN)).id
    claim_and_report(ledger, Outcome.accepted())
    ledger.erase(ANN)
    assert (record_bounce(ledger, id, BOB), list(ledger.suppressions())) == (("recorded", id, False), [])
