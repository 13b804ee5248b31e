import time
from dataclasses import replace
from urllib.parse import parse_qsl

import pytest

from sendbook.channels.base import UnverifiedReceipt
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import Notification
from sendbook.testing.conformance import ChannelConformance
from tests.channels.stubs.provider import HANDOFF_KEY, build_channel_with, read_receipts, send_test_message
from tests.channels.stubs.twilio import RECEIPT_URL, TwilioStub

NUMBER = "+12025550143"
NOTIFICATION = Notification(key="k", channel="sms", body="Hello")


class TestTwilioConforms(ChannelConformance):
    provider = TwilioStub


@pytest.fixture
def twilio():
    with TwilioStub(shared_keys={"SK1": "shared-key-for-tests"}) as stub:
        yield stub


def capture_form(stub, **fields):
    assert send_test_message(stub.channel, to=NUMBER, **fields).provider_id.startswith("SM")
    return dict(parse_qsl(stub.sink.requests[-1].body.decode()))


def test_status_callback_url_contains_the_handoff_key(twilio):
    assert capture_form(twilio, body="a&To=b 🎉", expires_at_ms=2**50) == {
        "To": NUMBER,
        "From": "+12025550100",
        "Body": "a&To=b 🎉",
        "ValidityPeriod": "36000",
        "StatusCallback": f"{RECEIPT_URL}?id={HANDOFF_KEY}",
    }


@pytest.mark.parametrize(("ttl_seconds", "minimum", "maximum"), [(600, 500, 600), (-5, 1, 1), (10**6, 36000, 36000)])
def test_validity_period_does_not_exceed_the_message_expiry(twilio, ttl_seconds, minimum, maximum):
    form = capture_form(twilio, expires_at_ms=int(time.time() + ttl_seconds) * 1000)
    assert minimum <= int(form["ValidityPeriod"]) <= maximum


@pytest.mark.parametrize(
    ("region", "to", "expected"),
    [
        (None, "+1 (202) 555-0143", NUMBER),
        (None, "\u202a+1\u00a0202\u2011555\u20110143\u202c", NUMBER),
        (None, "+44 (0)20 7946 0958", "+442079460958"),
        ("gb", "020 7946 0958", "+442079460958"),
    ],
)
def test_number_is_normalized_to_e164(twilio, region, to, expected):
    assert build_channel_with(twilio, default_region=region).check(to, NOTIFICATION) == expected


@pytest.mark.parametrize(
    "to", [None, "2025550143", "+1555", "+15550143", "+12025550143 x12", "call +12025550143", "1.2E+10"]
)
def test_invalid_number_is_rejected_and_not_sent(twilio, to):
    with pytest.raises(InvalidInput, match=r"^to: "):
        twilio.channel.check(to, NOTIFICATION)
    assert (send_test_message(twilio.channel, to=to).kind, twilio.accepted_keys) == ("invalid-address", [])


@pytest.mark.parametrize("content", [{"body": "x" * 1601}, {"html": "<p>"}])
def test_missing_or_oversized_text_is_rejected(twilio, content):
    with pytest.raises(InvalidInput, match=r"^body: "):
        twilio.channel.check(NUMBER, Notification(key="k", channel="sms", **content))


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, 21211, "invalid-address"),
        (400, 21635, "invalid-address"),
        (400, 21610, "opted-out"),
        (400, 21408, "undeliverable"),
        (400, 21617, "content-rejected"),
        (400, 21606, "channel-fault"),
        (400, 21702, "channel-fault"),
        (400, 21705, "channel-fault"),
        (401, 20003, "channel-fault"),
        (400, 21611, "rate-limited"),
        (429, 20429, "rate-limited"),
        (500, 20500, "uncertain"),
    ],
)
def test_error_response_determines_the_outcome(twilio, status, error, kind):
    twilio.enqueue_json_reply(status, {"code": error, "message": f"About {NUMBER}"})
    outcome = send_test_message(twilio.channel, to=NUMBER)
    assert (outcome.kind, outcome.code) == (kind, f"twilio-{error}")


@pytest.mark.parametrize(
    ("status", "error", "expected"),
    [
        ("queued", "", [("accepted", None)]),
        ("delivered", "", [("delivered", None)]),
        ("undelivered", "30003", [("bounced", "undeliverable")]),
        ("undelivered", "30006", [("bounced", "invalid-address")]),
        ("undelivered", "30007", [("bounced", "content-rejected")]),
        ("failed", "30036", [("bounced", "expired")]),
        ("failed", "21610", [("bounced", "policy"), ("opted-out", None)]),
        ("teleported", "", [("unreadable", None)]),
    ],
)
def test_callback_identifies_a_message_whose_response_was_lost(twilio, status, error, expected):
    twilio.lose_next_reply()
    assert send_test_message(twilio.channel, to=NUMBER).kind == "uncertain"
    form = {"MessageSid": "SM1", "MessageStatus": status, "ErrorCode": error, "To": NUMBER}
    receipts = read_receipts(twilio, twilio.build_callback(form, f"id={twilio.accepted_keys[0]}"))
    assert [(receipt.kind, receipt.cause) for receipt in receipts] == expected
    assert all(receipt.id == HANDOFF_KEY for receipt in receipts if receipt.kind != "unreadable")


@pytest.mark.parametrize(
    ("inbound_fields", "kinds"),
    [
        ({"Body": " stop "}, ["opted-out"]),
        ({"Body": "Arrêt", "OptOutType": "STOP"}, ["opted-out"]),
        ({"Body": "Start!"}, ["opted-in"]),
        ({"Body": "unstop"}, ["opted-in"]),
        ({"Body": "Reprendre", "OptOutType": "START"}, ["opted-in"]),
        ({"Body": "Aide", "OptOutType": "HELP"}, []),
        ({"Body": "Don't stop"}, []),
    ],
)
def test_inbound_keyword_opts_its_sender_out_or_in(twilio, inbound_fields, kinds):
    form = {"MessageSid": "SM2", "SmsStatus": "received", "From": NUMBER, "To": "+12025550100", **inbound_fields}
    receipts = read_receipts(twilio, twilio.build_callback(form))
    assert [(receipt.kind, receipt.to, receipt.all_categories) for receipt in receipts] == [
        (kind, NUMBER, True) for kind in kinds
    ]


@pytest.mark.parametrize(
    "signing",
    [{"url": "https://ledger.example.test:443/receipts/sms"}, {"token": "shared-key-for-tests", "shared_key": "SK1"}],
)
def test_each_twilio_signature_variant_verifies(twilio, signing):
    request = twilio.build_callback({"MessageSid": "SM1", "MessageStatus": "sent"}, f"id={HANDOFF_KEY}", **signing)
    assert read_receipts(twilio, request)[0].id == HANDOFF_KEY


def test_altered_or_wrongly_signed_callback_is_rejected(twilio):
    valid_request = twilio.build_delivery_callback(HANDOFF_KEY)
    for request in (
        replace(valid_request, query="id=another"),
        replace(valid_request, body=valid_request.body.replace(b"delivered", b"failed")),
        replace(valid_request, headers={}),
        twilio.build_callback({"MessageSid": "SM1"}, token="wrong"),
        twilio.build_callback({"MessageSid": "SM1"}, shared_key="SK2"),
    ):
        with pytest.raises(UnverifiedReceipt):
            read_receipts(twilio, request)
