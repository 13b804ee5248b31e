from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from sendbook.channels.base import UnverifiedReceipt
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import Attachment, Notification
from sendbook.testing.conformance import ChannelConformance
from tests.channels.stubs.provider import HANDOFF_KEY, read_receipts, send_test_message
from tests.channels.stubs.resend import ResendStub

SOFT_BOUNCE = {"type": "Transient", "subType": "General"}


class TestResendConforms(ChannelConformance):
    provider = ResendStub


@pytest.fixture
def resend():
    with ResendStub(reply_to="help@example.test") as stub:
        yield stub


def test_request_contains_all_mail_fields(resend):
    attachment = Attachment(filename="a.pdf", content=b"abc")
    assert send_test_message(resend.channel, attachments=(attachment,)).kind == "accepted"
    assert resend.sink.requests[0].json() == {
        "from": "shop@example.test",
        "to": ["ana@example.test"],
        "reply_to": "help@example.test",
        "subject": "Shipped",
        "text": "It is on its way.",
        "tags": [{"name": "sendbook_id", "value": HANDOFF_KEY}],
        "attachments": [{"filename": "a.pdf", "content": "YWJj", "content_type": "application/pdf"}],
    }


def test_retry_after_a_lost_response_is_deduplicated(resend):
    resend.lose_next_reply()
    outcomes = [send_test_message(resend.channel, attempt=index, started_at_ms=index * 60_000).kind for index in (1, 2)]
    assert (outcomes, resend.accepted_keys) == (["uncertain", "accepted"], [HANDOFF_KEY])
    assert resend.channel.promises.deduplicates_for_ms == 24 * 3_600_000


def test_idempotency_key_conflict_is_uncertain_and_keeps_the_key(resend):
    send_test_message(resend.channel)
    assert (send_test_message(resend.channel, body="Changed").kind, resend.accepted_keys) == (
        "uncertain",
        [HANDOFF_KEY],
    )


@pytest.mark.parametrize(
    ("status", "name", "text", "kind", "retry_after"),
    [
        (409, "concurrent_idempotent_requests", "", "uncertain", 2),
        (429, "rate_limit_exceeded", "", "rate-limited", 2),
        (429, "daily_quota_exceeded", "", "rate-limited", 3600),
        (403, "validation_error", "The domain is not verified.", "channel-fault", 2),
        (422, "invalid_from_address", "", "channel-fault", 2),
        (422, "validation_error", "Invalid `from` field.", "channel-fault", None),
        (422, "validation_error", "Invalid `to` field.", "invalid-address", None),
        (422, "invalid_attachment", "", "content-rejected", 2),
        (500, "application_error", "", "uncertain", 2),
    ],
)
def test_error_response_determines_the_outcome(resend, status, name, text, kind, retry_after):
    resend.enqueue_json_reply(status, {"name": name, "message": text}, **{"retry-after": "2"})
    outcome = send_test_message(resend.channel)
    assert (outcome.kind, outcome.code, outcome.retry_after) == (kind, f"resend-{name}", retry_after)


def test_mail_without_subject_is_rejected_at_intake(resend):
    with pytest.raises(InvalidInput, match="subject"):
        resend.channel.check("ana@example.test", Notification(key="k", channel="out", body="b"))


@pytest.mark.parametrize(
    ("event_type", "bounce", "expected"),
    [
        ("sent", None, [("accepted", None)]),
        ("delivered", None, [("delivered", None)]),
        ("delivery_delayed", None, [("delayed", None)]),
        ("complained", None, [("complained", None)]),
        ("suppressed", None, [("bounced", "policy")]),
        ("bounced", {"type": "Permanent", "subType": "General", "message": "a/b"}, [("bounced", "invalid-address")]),
        ("bounced", {"type": "Permanent", "subType": "Suppressed"}, [("bounced", "policy")]),
        ("bounced", {"type": "Transient", "subType": "MailboxFull"}, [("bounced", "mailbox-full")]),
        ("bounced", {**SOFT_BOUNCE, "message": "The inbox may be full."}, [("accepted", None)]),
        ("bounced", {**SOFT_BOUNCE, "diagnosticCode": [None]}, [("accepted", None)]),
        ("bounced", {**SOFT_BOUNCE, "diagnosticCode": ["smtp; 554 4.4.7 Expired"]}, [("bounced", "expired")]),
        ("bounced", {**SOFT_BOUNCE, "diagnosticCode": ["smtp; 550 No"]}, [("bounced", "undeliverable")]),
        ("bounced", {**SOFT_BOUNCE, "message": "452 4.2.2 Over quota"}, [("bounced", "mailbox-full")]),
        ("bounced", {"type": "Permanent", "diagnosticCode": ["smtp; 550 5.7.1 spam policy"]}, [("bounced", "policy")]),
        ("bounced", None, [("bounced", "undeliverable")]),
        ("opened", None, []),
    ],
)
def test_event_type_determines_the_receipt(resend, event_type, bounce, expected):
    data = {"email_id": "re/1", "to": ["ana@example.test"], "tags": {"sendbook_id": HANDOFF_KEY}, "bounce": bounce}
    receipts = read_receipts(resend, resend.build_callback({"type": f"email.{event_type}", "data": data}))
    assert [(receipt.kind, receipt.cause) for receipt in receipts] == expected
    assert all((receipt.id, receipt.provider_id) == (HANDOFF_KEY, "re/1") for receipt in receipts)


def test_malformed_signed_event_becomes_an_unreadable_receipt(resend):
    (receipt,) = read_receipts(resend, resend.build_callback({"type": "email.delivered", "data": None}))
    assert (receipt.kind, "email.delivered" in receipt.detail) == ("unreadable", True)


def test_altered_stale_or_wrongly_signed_receipt_is_rejected(resend):
    valid_request = resend.build_delivery_callback(HANDOFF_KEY)
    for request in (
        replace(valid_request, body=valid_request.body + b" "),
        replace(valid_request, headers={}),
        resend.build_callback({}, secret="whsec_YW5vdGhlcg=="),
        resend.build_callback({}, signed_at=datetime.now(UTC) - timedelta(hours=1)),
    ):
        with pytest.raises(UnverifiedReceipt):
            read_receipts(resend, request)
