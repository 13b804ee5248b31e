"""Intake rejects content that none of a notification's targets would send."""

import pytest

from sendbook import Attachment, InvalidInput
from sendbook.channels import Apprise, Ntfy, Twilio, Webhook
from sendbook.ledger.domain.notification import Notification
from tests.channels.stubs.catalog import STUBS
from tests.channels.stubs.smtp import SmtpStub

ATTACHMENTS = [Attachment(filename="invoice.pdf", content=b"%PDF")]
EVERY_FIELD = {"subject": "s", "body": "b", "html": "<p>b</p>", "data": {"a": 1}, "attachments": ATTACHMENTS}
NUMBER = "+12025550143"


def list_unsent_fields(channel, **content):
    return sorted(channel.get_unsent_fields(Notification(key="k", channel="out", **content)))


@pytest.fixture
def ledger(open_ledger):
    """No test runs a worker, so nothing is sent."""
    with SmtpStub() as server:
        channels = {
            "email": server.channel,
            "hook": Webhook(url="https://hooks.example.test"),
            "sms": Twilio(account_sid="AC" + "0" * 32, auth_token="token", sender=NUMBER),
        }
        yield open_ledger(channels=channels)


@pytest.mark.parametrize(
    ("channel_type", "expected", "expected_without_body"),
    [
        *((name, ["data"], ["data"]) for name in ("smtp", "ses", "postmark", "resend", "apprise")),
        *((name, ["attachments"], ["attachments", "html"]) for name in ("fcm", "webpush")),
        ("webhook", ["attachments", "data"], ["attachments", "html"]),
        ("twilio", ["attachments", "data"], ["attachments", "data", "html"]),
    ],
)
def test_channel_declares_the_fields_that_it_omits(channel_type, expected, expected_without_body):
    with STUBS[channel_type]() as stub:
        assert list_unsent_fields(stub.channel, **EVERY_FIELD) == expected
        assert list_unsent_fields(stub.channel, **{**EVERY_FIELD, "body": None}) == expected_without_body
        assert list_unsent_fields(stub.channel, subject="s", body="b", html="<p>b</p>") == []


def test_ntfy_declares_the_fields_that_it_omits():
    channel = Ntfy(base_url="https://ntfy.example.test")
    assert list_unsent_fields(channel, **EVERY_FIELD) == ["attachments", "data"]
    assert list_unsent_fields(channel, subject="s", html="<p>b</p>", data=0) == ["html"]


def test_apprise_omits_attachments_if_its_service_takes_none():
    channel = Apprise(url="gotify://gotify.example.test/token")
    assert list_unsent_fields(channel, body="b", attachments=ATTACHMENTS) == ["attachments"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"channel": "hook", "attachments": ATTACHMENTS}, "attachments"),
        ({"channel": "hook", "data": 0}, "data"),
        (
            {"targets": [{"channel": "hook"}, {"channel": "sms", "to": NUMBER}], "attachments": ATTACHMENTS},
            "attachments",
        ),
        ({"targets": [{"channel": "email", "to": SmtpStub.to}, {"channel": "hook"}], "data": {}}, "data"),
    ],
)
def test_field_that_no_target_sends_is_rejected(ledger, fields, name):
    with pytest.raises(InvalidInput, match=f"^{name}: no target would send it, because .* Remove it"):
        ledger.send(key="k", body="b", **fields)
    assert not ledger.send(key="k", channel="hook", body="b").duplicate


@pytest.mark.parametrize("order", [1, -1])
def test_field_that_one_target_sends_is_accepted(ledger, order):
    targets = [{"channel": "email", "to": SmtpStub.to}, {"channel": "sms", "to": NUMBER}][::order]
    assert not ledger.send(key="k", targets=targets, fallback=True, body="b", attachments=ATTACHMENTS).duplicate


def test_custom_channel_receives_every_field(open_ledger, provider):
    ledger = open_ledger(channels={"custom": provider.make_channel()})
    ledger.send(key="k", channel="custom", **EVERY_FIELD)
    ledger.work(drain=True)
    [message] = provider.messages
    assert (message.html, message.data, list(message.attachments)) == ("<p>b</p>", {"a": 1}, ATTACHMENTS)
