"""The party that each built-in channel reports for a failure, and the medium that its evidence covers."""

import json

import pytest

from sendbook.channels import Ntfy, Webhook
from sendbook.ledger.domain.outcome import resolve_party
from sendbook.testing import DROP, HANG, ScriptedSink, SinkReply, make_message, send_once
from tests.channels.stubs.catalog import STUBS
from tests.channels.stubs.fcm import build_fcm_error
from tests.channels.stubs.provider import build_json_reply


def send_and_attribute(channel, to):
    outcome = send_once(channel, make_message(to))
    return outcome.kind, resolve_party(outcome.kind, outcome.party, channel.destination(to) is not None)


def build_fcm_quota_error(subject):
    details = [{"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"subject": subject}]}]
    return SinkReply(429, body=json.dumps({"error": {"message": "Quota exceeded.", "details": details}}))


@pytest.mark.parametrize("channel_type", ["ses", "postmark", "resend", "twilio", "fcm"])
def test_provider_outage_concerns_the_channel(channel_type):
    with STUBS[channel_type]() as stub:
        stub.sink.script(503, 500, 429, 401, DROP)
        results = [send_and_attribute(stub.channel, stub.to) for _ in range(5)]
    kinds = ("transient", "uncertain", "rate-limited", "channel-fault", "uncertain")
    assert results == [(kind, "channel") for kind in kinds]


@pytest.mark.parametrize(
    ("channel_type", "reply", "kind", "party"),
    [
        ("postmark", build_json_reply(422, {"ErrorCode": 406}), "policy", "recipient"),
        ("postmark", build_json_reply(422, {"ErrorCode": 405}), "channel-fault", "channel"),
        ("resend", build_json_reply(409, {"name": "invalid_idempotent_request"}), "uncertain", "message"),
        ("twilio", build_json_reply(400, {"code": 14107}), "rate-limited", "recipient"),
        ("twilio", build_json_reply(400, {"code": 21611}), "rate-limited", "channel"),
        ("twilio", build_json_reply(400, {"code": 21408}), "undeliverable", "message"),
        ("twilio", build_json_reply(400, {"code": 21612}), "undeliverable", "message"),
        ("fcm", build_fcm_error(429, "QUOTA_EXCEEDED", "Topic quota exceeded."), "rate-limited", "recipient"),
        ("fcm", build_fcm_quota_error("device"), "rate-limited", "recipient"),
        ("fcm", build_fcm_quota_error("project:demo"), "rate-limited", "channel"),
        ("fcm", build_fcm_error(403, "SENDER_ID_MISMATCH"), "channel-fault", "recipient"),
        ("fcm", build_fcm_error(401, "THIRD_PARTY_AUTH_ERROR"), "channel-fault", "channel"),
        ("webpush", 503, "transient", "destination"),
        ("webpush", 403, "channel-fault", "destination"),
        ("webpush", 410, "invalid-address", "recipient"),
        ("webpush", 429, "rate-limited", "recipient"),
        ("webpush", SinkReply(401, body="VAPID public key mismatch"), "channel-fault", "recipient"),
        ("webpush", SinkReply(400, body='{"reason":"VapidPkHashMismatch"}'), "channel-fault", "recipient"),
    ],
)
def test_provider_error_determines_the_party(channel_type, reply, kind, party):
    with STUBS[channel_type]() as stub:
        stub.sink.script(reply)
        assert send_and_attribute(stub.channel, stub.to) == (kind, party)


@pytest.mark.parametrize(
    ("to", "code", "kind", "party"),
    [
        ("ana", 40101, "channel-fault", "channel"),
        ("ana", 40301, "channel-fault", "recipient"),
        ("ana", 42901, "rate-limited", "channel"),
        ("ana", 42911, "rate-limited", "recipient"),
        ("upAbCdEf123456", 42901, "rate-limited", "recipient"),
        ("upAbCdEf123456", 50701, "transient", "recipient"),
        ("ana", 50301, "transient", "channel"),
    ],
)
def test_ntfy_error_concerns_one_topic_only_if_to_selects_it(to, code, kind, party):
    with ScriptedSink(default=build_json_reply(code // 100, {"code": code})) as sink:
        assert send_and_attribute(Ntfy(base_url=sink.url), to) == (kind, party)
        assert send_and_attribute(Ntfy(base_url=sink.url, topic="ops"), to) == (kind, "channel")


@pytest.mark.parametrize("has_fixed_url", [True, False])
@pytest.mark.parametrize("reply", [401, 404, 429, 502, 503, DROP, HANG])
def test_webhook_failure_concerns_the_destination(has_fixed_url, reply):
    with ScriptedSink(reply) as sink:
        settings = {"url": sink.url} if has_fixed_url else {"allow_networks": ["127.0.0.1/32"]}
        channel = Webhook(timeout="200ms" if reply is HANG else "30s", **settings)
        assert send_and_attribute(channel, sink.url)[1] == "destination"


@pytest.mark.parametrize(
    ("medium", "channel_types"),
    [
        ("email", ["smtp", "ses", "postmark", "resend"]),
        ("sms", ["twilio"]),
        ("push", ["fcm", "webpush"]),
        (None, ["webhook", "apprise"]),
    ],
)
def test_built_in_channel_has_its_medium(medium, channel_types):
    for channel_type in channel_types:
        with STUBS[channel_type]() as stub:
            assert stub.channel.medium == medium


def test_ntfy_has_no_medium_because_a_topic_belongs_to_one_server():
    assert Ntfy(base_url="https://ntfy.example.test").medium is None
