import asyncio
import json

import pytest
from pydantic import ValidationError

from sendbook.channels import Fcm
from sendbook.channels.redaction import redact_secrets
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import Notification
from sendbook.testing.conformance import ChannelConformance, make_message, run_on, send_once
from sendbook.testing.sink import DROP, SinkReply
from tests.channels.stubs.fcm import FcmStub, build_fcm_error


class TestFcmConforms(ChannelConformance):
    provider = FcmStub


@pytest.fixture
def fcm():
    with FcmStub() as stub:
        yield stub


def capture_payload(fcm, message):
    assert send_once(fcm.channel, message).provider_id.startswith("projects/demo/messages/")
    return fcm.sink.requests[-1].json()["message"]


def send_sequentially(fcm, count):
    async def send_all():
        return [await fcm.channel.send(make_message(fcm.to)) for _ in range(count)]

    return run_on(fcm.channel, send_all)


def test_notification_message_sets_collapse_key_and_ttl_on_every_platform(fcm):
    message = make_message(fcm.to, data={"order": 1042, "name": "Zoë"})
    payload, key = capture_payload(fcm, message), message.handoff_key
    assert payload["token"] == fcm.to and payload["data"] == {"order": "1042", "name": "Zoë"}
    assert payload["notification"] == {"title": message.subject, "body": message.body}
    assert payload["android"] == {"ttl": "3600s", "collapse_key": key, "notification": {"tag": key}}
    assert payload["webpush"]["headers"] == {"Topic": key, "TTL": "3600"}
    assert int(payload["apns"]["headers"]["apns-expiration"]) >= message.expires_at_ms // 1000


def test_data_message_has_no_android_collapse_key(fcm):
    payload = capture_payload(fcm, make_message(fcm.to, subject=None, body=None, data={"a": "b"}, expires_at_ms=2**50))
    assert payload["android"] == {"ttl": "2419200s"} and "notification" not in payload
    assert payload["apns"]["payload"] == {"aps": {"content-available": 1}}


@pytest.mark.parametrize(("to", "field", "value"), [("topic:news", "topic", "news"), ("fid:c9_-x", "fid", "c9_-x")])
def test_target_may_be_a_topic_or_an_installation_id(fcm, to, field, value):
    payload = capture_payload(fcm, make_message(to))
    assert payload[field] == value and "token" not in payload


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (build_fcm_error(404, "UNREGISTERED"), "invalid-address"),
        (build_fcm_error(404), "channel-fault"),
        (build_fcm_error(400, "INVALID_ARGUMENT", field="message.token"), "invalid-address"),
        (
            build_fcm_error(400, "INVALID_ARGUMENT", "The registration token is not a valid FCM token"),
            "invalid-address",
        ),
        (build_fcm_error(400, "INVALID_ARGUMENT", "Android message is too big"), "content-rejected"),
        (
            build_fcm_error(400, "INVALID_ARGUMENT", 'Bad key "registration token"', "message.data.token"),
            "content-rejected",
        ),
        (build_fcm_error(403, "SENDER_ID_MISMATCH"), "channel-fault"),
        (build_fcm_error(401, "THIRD_PARTY_AUTH_ERROR"), "channel-fault"),
        (build_fcm_error(503, "UNAVAILABLE"), "transient"),
        (build_fcm_error(500, "INTERNAL"), "uncertain"),
        (SinkReply(400, body='{"error": {"details": [7, {"fieldViolations": 1}]}}'), "content-rejected"),
        (SinkReply(200, body="not JSON"), "accepted"),
    ],
)
def test_only_token_errors_are_invalid_address(fcm, reply, kind):
    fcm.sink.script(reply)
    assert send_once(fcm.channel, make_message(fcm.to)).kind == kind


def test_quota_error_defaults_to_a_60_second_retry_after(fcm):
    fcm.sink.script(build_fcm_error(429, "QUOTA_EXCEEDED"))
    fcm.sink.script(build_fcm_error(429, "QUOTA_EXCEEDED", headers={"Retry-After": "90"}))
    results = [(outcome.kind, outcome.retry_after) for outcome in send_sequentially(fcm, 2)]
    assert results == [("rate-limited", 60), ("rate-limited", 90)]


def test_concurrent_sends_share_one_token_request(fcm):
    run_on(fcm.channel, lambda: asyncio.gather(*(fcm.channel.send(make_message(fcm.to)) for _ in range(10))))
    assert (len(fcm.token_sink.requests), len(fcm.sink.accepted)) == (1, 10)


def test_expired_token_is_refreshed_before_use(fcm):
    fcm.token_sink.script(lambda request: fcm.handle_token_request(request, ttl_seconds=0))
    send_sequentially(fcm, 3)
    assert (len(fcm.token_sink.requests), len(fcm.sink.accepted)) == (2, 3)


def test_revoked_token_costs_one_attempt_and_is_redacted(fcm):
    fcm.token_sink.script(SinkReply(body='{"access_token": "ya29.revoked", "expires_in": 3599}'))
    rejected, accepted = send_sequentially(fcm, 2)
    assert (rejected.kind, accepted.kind) == ("channel-fault", "accepted") and "ya29" not in rejected.detail


@pytest.mark.parametrize(
    ("reply", "kind"),
    [(DROP, "transient"), (500, "transient"), (SinkReply(400, body='{"error": "invalid_grant"}'), "channel-fault")],
)
def test_token_request_failure_is_transient_or_a_channel_fault(fcm, reply, kind):
    fcm.token_sink.script(reply)
    assert [outcome.kind for outcome in send_sequentially(fcm, 2)] == [kind, "accepted"]
    assert len(fcm.sink.requests) == 1


@pytest.mark.parametrize(
    ("to", "content", "expected_error"),
    [
        (None, {"body": "b"}, "to: must be a registration token"),
        ("topic:a b", {"body": "b"}, "to: must be a registration token"),
        ("token", {"body": "é" * 2050}, "over FCM's limit of 4,096"),
        ("topic:news", {"body": "x" * 2050}, "over FCM's limit of 2,048"),
        ("token", {"data": [1]}, "data: FCM accepts only an object"),
        ("token", {"html": "<p>"}, "needs a subject, a body or data"),
    ],
)
def test_invalid_target_or_content_is_rejected_at_intake(fcm, to, content, expected_error):
    with pytest.raises(InvalidInput, match=expected_error):
        fcm.channel.check(to, Notification(key="k", channel="c", **content))


def test_service_account_loads_from_a_path_and_its_key_is_never_shown(fcm, tmp_path):
    account = fcm.settings["service_account"]
    (tmp_path / "key.json").write_text(account)
    channel = Fcm(service_account=str(tmp_path / "key.json"), base_url=fcm.sink.url)
    assert send_once(channel, make_message(fcm.to)).kind == "accepted"
    line = json.loads(account)["private_key"].splitlines()[3]
    assert line not in repr(channel) + redact_secrets(channel, account)
    for invalid_account in (account[:-20], str(tmp_path / "missing.json"), account.replace("PRIVATE", "PUBLIC")):
        with pytest.raises(ValidationError, match="must be a") as error:
            Fcm(service_account=invalid_account, base_url=fcm.sink.url)
        assert line not in str(error.value)
