import base64
import json
import time
from datetime import UTC, datetime
from typing import override

import pytest
from pydantic import SecretStr, ValidationError
from standardwebhooks import Webhook as Verifier

from sendbook.channels import UnverifiedReceipt, Webhook
from sendbook.channels.signing import verify_signature
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import Notification
from sendbook.testing.conformance import ChannelConformance, make_message, send_once
from sendbook.testing.sink import ScriptedSink, SinkReply
from tests.channels.stubs.webhook import SECRET, WebhookStub

NEXT_SECRET = "whsec_" + base64.b64encode(bytes(range(200, 232))).decode()


class TestWebhookConforms(ChannelConformance):
    @override
    def provider(self):
        return WebhookStub(deduplicates_for="1h")


@pytest.fixture
def sink():
    with ScriptedSink() as sink:
        yield sink


def collect_outcome_kinds(sink, channel, *replies):
    sink.script(*replies)
    return [send_once(channel, make_message(sink.url)).kind for _ in replies]


def test_body_is_sent_unchanged_and_verifies_with_either_secret(sink):
    message = make_message(body=' {"a":  "\\/ é\u2028"}\r\n', data={"not": "sent"})
    send_once(Webhook(url=sink.url, secret=[SECRET, NEXT_SECRET]), message)
    [request] = sink.requests
    assert (request.body, request.id) == (message.body.encode(), message.handoff_key)
    for secret in (SECRET, NEXT_SECRET):
        assert Verifier(secret).verify(request.body, dict(request.headers)) == {"a": "/ é\u2028"}


@pytest.mark.parametrize("data", [{"_type_": "x", "_data_": [2**200, 0.1, 1e300, None, "\0☕"]}, [], 0, False, "text"])
def test_data_is_sent_as_json_when_body_is_absent(sink, data):
    send_once(Webhook(url=sink.url), make_message(body=None, data=data))
    [request] = sink.requests
    assert json.dumps(request.json()) == json.dumps(data) and request.headers["content-type"] == "application/json"
    assert "webhook-signature" not in request.headers


@pytest.mark.parametrize(
    ("kind", "statuses"),
    {
        "accepted": [200, 201, 202, 204],
        "duplicate": [208, SinkReply(200, {"Idempotent-Replayed": "True"})],
        "transient": [408, 409, 425, 500, 503, SinkReply(500, {"Idempotent-Replayed": "true"})],
        "uncertain": [502, 504, 999],
        "rate-limited": [429],
        "channel-fault": [301, 307, 401, 403, 404, 405, 410],
        "content-rejected": [400, 413, 422],
    }.items(),
)
def test_status_determines_outcome_kind(sink, kind, statuses):
    assert set(collect_outcome_kinds(sink, Webhook(url=sink.url), *statuses)) == {kind}


def test_status_410_from_a_recipient_url_is_an_opt_out(sink):
    sink.script(410)
    outcome = send_once(Webhook(allow_networks=["127.0.0.1/32"]), make_message(sink.url))
    assert (outcome.kind, outcome.all_categories) == ("opted-out", True)


@pytest.mark.parametrize("name", ["Authorization", "Cookie", "X-Shop"])
def test_headers_without_a_known_receiver_are_rejected(name):
    with pytest.raises(ValidationError, match=f'"{name}" would go to any URL.*allow_urls.*public_headers') as error:
        Webhook(headers={"Content-Type": "text/plain", name: "hunter2"})
    assert "hunter2" not in str(error.value)


def test_public_and_descriptive_headers_go_to_any_url(sink):
    channel = Webhook(
        headers={"Content-Type": "text/plain"}, public_headers={"X-Shop": "eu"}, allow_networks=["127.0.0.1/32"]
    )
    send_once(channel, make_message(sink.url))
    assert (sink.requests[0].headers["content-type"], sink.requests[0].headers["x-shop"]) == ("text/plain", "eu")


def test_headers_and_signature_go_only_to_allowed_urls(sink):
    settings = {"headers": {"Authorization": "Bearer t0ken"}, "secret": SECRET, "allow_networks": ["127.0.0.1/32"]}
    channel = Webhook(allow_urls=[f"{sink.url}/acme/"], **settings)
    with ScriptedSink() as other_sink:
        paths = ("/", "/acme-2", "/acme/../other", "/acme/%2e%2e/other", "/acme/..%2Fother", "/acme/..;/x", "/?/acme")
        urls = [f"{other_sink.url}/acme", f"{sink.url}@127.0.0.1:{other_sink.port}/acme"]
        for url in [*urls, *(sink.url + path for path in paths)]:
            with pytest.raises(InvalidInput, match=r"^to: .*allow_urls"):
                channel.check_address(url)
            outcome = send_once(channel, make_message(url))
            assert (outcome.kind, outcome.blocks_address) == ("invalid-address", False)
        sink.script(SinkReply(307, {"location": other_sink.url}))
        for path in ("/acme", "/acme?a=..", "/acme/orders"):
            send_once(channel, make_message(sink.url + path))
    assert [request.headers["authorization"] for request in sink.requests] == ["Bearer t0ken"] * 3
    assert not other_sink.requests


def test_statuses_setting_overrides_a_status_or_a_class(sink):
    channel = Webhook(url=sink.url, statuses={"4xx": "transient", 409: "duplicate", "422": "policy"})
    kinds = collect_outcome_kinds(sink, channel, 400, 409, 422, 429)
    assert kinds == ["transient", "duplicate", "policy", "rate-limited"]


def test_outcome_includes_request_id_and_response_body(sink):
    sink.script(SinkReply(200, {"X-Request-Id": "req-7"}), SinkReply(422, body="no such order"))
    accepted, rejected = (send_once(Webhook(url=sink.url), make_message()) for _ in range(2))
    assert (accepted.provider_id, rejected.code, rejected.detail) == ("req-7", "http-422", "no such order")


def test_configured_headers_and_valid_traceparent_are_sent(sink):
    channel = Webhook(url=sink.url, headers={"Authorization": "Bearer t0ken", "Content-Type": "text/plain"})
    trace = f"00-{'a' * 32}-{'b' * 16}-01"
    for traceparent in (trace, "zoë"):
        assert send_once(channel, make_message(traceparent=traceparent)).kind == "accepted"
    first, second = (request.headers for request in sink.requests)
    assert (first["authorization"], first["content-type"]) == ("Bearer t0ken", "text/plain")
    assert first["traceparent"] == trace
    assert "traceparent" not in second and "t0ken" not in repr(channel)


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"url": "ftp://hunter2.test"}, "starts with https://"),
        ({"secret": "whsec_hunter2!"}, "and then base64"),
        ({"secret": ""}, "and then base64"),
        ({"headers": {"X-A": "hunter2\r\nX-B: b"}}, "one line of ASCII"),
        ({"headers": {"X-A": "hunter2\n"}}, "one line of ASCII"),
        ({"headers": {"X-A": "hunter2\u2028"}}, "one line of ASCII"),
        ({"headers": {"X A": "a"}}, "not a header name"),
        ({"headers": {"Webhook-ID": "a"}}, "set by Sendbook"),
        ({"public_headers": {"X-A": "hunter2\n"}}, "one line of ASCII"),
        ({"url": "https://hunter2.test", "allow_urls": ["https://a.test"]}, "has no effect"),
        ({"statuses": {"40x": "transient"}}, "must be a status"),
    ],
)
def test_invalid_setting_is_rejected_without_echoing_its_value(settings, expected_error):
    with pytest.raises(ValidationError, match=expected_error) as error:
        Webhook(**settings)
    assert "hunter2" not in str(error.value)


def test_to_is_an_address_only_when_url_is_unset():
    notification = Notification(key="k", channel="c", body="b")
    with_url, without_url = Webhook(url="https://example.test"), Webhook()
    assert (with_url.uses_address, with_url.check("Zoë", notification)) == (False, "Zoë")
    assert with_url.destination("https://a.test") is None
    assert without_url.uses_address
    assert without_url.destination("https://u:p@Bücher.test:443/a?b#c") == "https://xn--bcher-kva.test/a?b"
    for to in (None, "Zoë", "file:///tmp/x"):
        with pytest.raises(InvalidInput, match=r"^to: "):
            without_url.check(to, notification)
    with pytest.raises(InvalidInput, match="needs a body or data"):
        with_url.check(None, Notification(key="k", channel="c", subject="only"))


def build_signed_headers(body, age_seconds=0, secret=SECRET):
    timestamp = int(time.time()) - age_seconds
    signature = Verifier(secret).sign("msg_1", datetime.fromtimestamp(timestamp, UTC), body)
    return {"svix-id": "msg_1", "svix-timestamp": str(timestamp), "svix-signature": f"v1,b2xk {signature}"}


def test_signature_from_the_reference_library_verifies():
    assert verify_signature(SecretStr(SECRET), build_signed_headers("{}"), b"{}", prefix="svix") == "msg_1"


@pytest.mark.parametrize(
    "make_headers",
    [
        lambda: build_signed_headers("{ }"),
        lambda: build_signed_headers("{}", secret=NEXT_SECRET),
        lambda: build_signed_headers("{}", age_seconds=400),
        lambda: build_signed_headers("{}", age_seconds=-400),
        lambda: build_signed_headers("{}") | {"svix-id": "msg_2"},
        lambda: build_signed_headers("{}") | {"svix-signature": "v1,é"},
        lambda: build_signed_headers("{}") | {"svix-timestamp": "9" * 5000},
        dict,
    ],
)
def test_altered_stale_or_missing_signature_is_rejected(make_headers):
    with pytest.raises(UnverifiedReceipt):
        verify_signature(SecretStr(SECRET), make_headers(), b"{}", prefix="svix")
