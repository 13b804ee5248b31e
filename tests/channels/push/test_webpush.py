import json

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from pydantic import ValidationError

from sendbook.channels import WebPush
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import Notification
from sendbook.testing.conformance import ChannelConformance, make_message, send_once
from tests.channels.stubs.webpush import CONTACT, WebPushStub


class TestWebPushConforms(ChannelConformance):
    provider = WebPushStub


@pytest.fixture
def push():
    with WebPushStub() as stub:
        yield stub


def make_notification(body="b"):
    return Notification(key="k", channel="c", body=body)


def test_payload_is_encrypted_for_the_subscription(push):
    message = make_message(push.to, body="The code is 4711", data={"url": "/orders"})
    assert send_once(push.channel, message).kind == "accepted"
    [request] = push.sink.requests
    expected = {"id": message.handoff_key, "title": message.subject, "body": message.body, "data": message.data}
    assert push.decrypt_payload(request) == expected and b"4711" not in request.body
    assert request.headers["ttl"] == "3600"


def test_retry_reuses_the_topic_and_an_operator_resend_does_not(push):
    message = make_message(push.to)
    for key in (message.id, message.id, f"{message.id}-2"):
        message.handoff_key = key
        send_once(push.channel, message)
    first, retry, operator_resend = (request.headers["topic"] for request in push.sink.requests)
    assert first == retry != operator_resend


def test_payload_at_the_size_limit_encrypts_to_4096_bytes(push):
    body = "x" * 3934
    push.channel.check(push.to, make_notification(body))
    message = make_message(push.to, subject=None, body=body, handoff_key="a" * 40)
    assert send_once(push.channel, message).kind == "accepted"
    assert len(push.sink.requests[0].body) == 4096
    with pytest.raises(InvalidInput, match="3,994 bytes, over Web Push's limit"):
        push.channel.check(push.to, make_notification(body + "x"))


@pytest.mark.parametrize(
    ("status", "kind"),
    [(404, "invalid-address"), (410, "invalid-address"), (413, "content-rejected"), (403, "channel-fault")],
)
def test_only_404_and_410_are_invalid_address(push, status, kind):
    push.sink.script(status)
    assert send_once(push.channel, make_message(push.to)).kind == kind


def test_subscription_json_is_normalized(push):
    reordered = json.dumps({"keys": push.subscription["keys"], "endpoint": push.subscription["endpoint"]}, indent=0)
    assert push.channel.check(reordered, make_notification()) == push.channel.check(push.to, make_notification())
    assert push.channel.destination(push.to) == f"127.0.0.1:{push.sink.port}"


def test_non_public_endpoint_is_rejected():
    with WebPushStub(allow_networks=[]) as push:
        with pytest.raises(InvalidInput, match="isn't public"):
            push.channel.check(push.to, make_notification())
        assert send_once(push.channel, make_message(push.to)).code == "bad-address"
        assert push.sink.requests == []


def test_invalid_subscription_is_rejected_at_intake(push):
    keys = push.subscription["keys"]
    invalid_fields = [
        {"keys": None},
        {"keys": {**keys, "auth": "c2hvcnQ"}},
        {"keys": {**keys, "p256dh": "é"}},
        {"endpoint": "x"},
    ]
    for to in (None, "not JSON", *(json.dumps(push.subscription | change) for change in invalid_fields)):
        with pytest.raises(InvalidInput, match=r"^to: "):
            push.channel.check(to, make_notification())


@pytest.mark.parametrize("key_format", [PrivateFormat.PKCS8, PrivateFormat.TraditionalOpenSSL])
def test_vapid_key_may_be_pem_and_contact_may_be_a_url(push, key_format):
    pem = push.vapid_key.private_bytes(Encoding.PEM, key_format, NoEncryption()).decode()
    push.channel = WebPush(vapid_private_key=pem, contact="https://example.test/help", allow_networks=["127.0.0.1/32"])
    assert send_once(push.channel, make_message(push.to)).kind == "accepted"


@pytest.mark.parametrize("key", ["", "nonsense", "A" * 43, "é"])
def test_invalid_vapid_key_is_rejected_at_construction(key):
    with pytest.raises(ValidationError, match="must be a P-256 private key"):
        WebPush(vapid_private_key=key, contact=CONTACT)
