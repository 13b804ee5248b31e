"""Values that release 0.1.0 derives, and that ledgers or providers store.

A changed `event_id` would record a receipt twice, and a changed provider key would defeat deduplication and lookup
for the messages that are in flight during an upgrade.
"""

import io

import pytest

from sendbook.channels import Ntfy
from sendbook.channels.bounces import read_bounces
from sendbook.channels.provider_events import read_json_events
from sendbook.testing import ScriptedSink, make_message, send_once
from tests.channels.email.test_bounces import make_dsn, make_report
from tests.channels.stubs.fcm import FcmStub
from tests.channels.stubs.resend import ResendStub
from tests.channels.stubs.webpush import WebPushStub

HANDOFF_KEY = "0123456789abcdef0123456789abcdef"
WEB_PUSH_TOPICS = [(HANDOFF_KEY, HANDOFF_KEY), (f"{HANDOFF_KEY}-2", "d80ce64a0d0c90be0a4c014d0c9cf09b")]
NON_ASCII_FIELDS = (
    "\nFinal-Recipient: rfc822; ana@example.test\nAction: failed\nStatus: 5.1.1\nDiagnostic-Code: smtp; Zoë unknown\n"
)


def capture_request(stub, handoff_key):
    with stub:
        assert send_once(stub.channel, make_message(stub.to, handoff_key=handoff_key)).kind == "accepted"
    return stub.sink.requests[0]


@pytest.mark.parametrize(
    ("mail", "expected"),
    [
        (make_dsn(), "mail-bb9d756f117206e92acd0a78440ea55e"),
        (make_report("Feedback-Type: abuse\n", "feedback-report"), "mail-8549521cf10ff62f726af6a858cc5778"),
        (make_report(NON_ASCII_FIELDS, "delivery-status", ""), "mail-0963fd2aa2e14b5e712cceed4534c5ef"),
    ],
    ids=["dsn", "complaint", "non-ascii without handoff key"],
)
def test_report_mail_has_the_released_event_id(mail, expected):
    [report] = read_bounces(io.BytesIO(mail))
    assert report.receipt.event_id == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"not JSON \xff", "unreadable-1691752310e7feb4c28c8c2e15805dcd"),
        (b'{"b":"\xc3\xa9",  "a":1}', "unreadable-8b7f7e672f8157b3460074f913fc0df1"),
    ],
)
def test_unreadable_provider_event_has_the_released_event_id(body, expected):
    [receipt] = read_json_events(body, lambda event: event["missing"])
    assert receipt.event_id == expected


@pytest.mark.parametrize(("handoff_key", "topic"), WEB_PUSH_TOPICS)
def test_web_push_sends_the_released_topic(handoff_key, topic):
    assert capture_request(WebPushStub(), handoff_key).headers["topic"] == topic


@pytest.mark.parametrize(("handoff_key", "topic"), WEB_PUSH_TOPICS)
def test_fcm_sends_the_released_collapse_keys(handoff_key, topic):
    payload = capture_request(FcmStub(), handoff_key).json()["message"]
    assert payload["android"]["collapse_key"] == payload["apns"]["headers"]["apns-collapse-id"] == handoff_key
    assert payload["android"]["notification"] == payload["webpush"]["notification"] == {"tag": handoff_key}
    assert payload["webpush"]["headers"]["Topic"] == topic


def test_resend_sends_the_handoff_key_as_the_idempotency_key():
    request = capture_request(ResendStub(), f"{HANDOFF_KEY}-2")
    assert request.headers["idempotency-key"] == f"{HANDOFF_KEY}-2"


def test_ntfy_sends_the_released_tag_and_sequence_id():
    with ScriptedSink() as sink:
        send_once(Ntfy(base_url=sink.url), make_message("alerts", handoff_key=f"{HANDOFF_KEY}-2"))
    headers = sink.requests[0].headers
    assert (headers["x-tags"], headers["x-sequence-id"]) == (f"sb-{HANDOFF_KEY}-2", f"{HANDOFF_KEY}-2")
