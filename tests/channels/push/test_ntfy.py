from typing import override

import pytest
from pydantic import ValidationError

from sendbook.channels import Ntfy
from sendbook.channels.push.ntfy import MAX_BODY_BYTES
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import Notification
from sendbook.testing.conformance import ChannelConformance, make_message, run_on, send_once
from sendbook.testing.sink import DROP, ScriptedSink, SinkReply
from tests.channels.stubs.ntfy import NtfyStub, run_ntfy_server


@pytest.fixture(scope="module")
def port():
    with run_ntfy_server() as port:
        yield port


@pytest.fixture
def ntfy(port):
    with NtfyStub(port) as stub:
        yield stub


class TestNtfyConforms(ChannelConformance):
    @pytest.fixture(autouse=True)
    def _set_shared_port(self, port):
        self.port = port

    @override
    def provider(self):
        return NtfyStub(self.port)


@pytest.mark.parametrize("subject", ["Café ☕ 注文", "=?UTF-8?B?aGk=?=", 'a, "b"; c', "u=3, i", "x" * 1024])
def test_subject_round_trips(ntfy, subject):
    message = make_message(ntfy.to, subject=subject, body="one\ntwo \\n ☕")
    outcome = send_once(ntfy.channel, message)
    [published] = ntfy.list_published()
    assert (published["title"], published["message"], published["id"]) == (subject, message.body, outcome.provider_id)
    assert published["sequence_id"] == message.handoff_key


def test_body_at_the_size_limit_is_published_as_text(ntfy):
    body = "x" * MAX_BODY_BYTES
    assert send_once(ntfy.channel, make_message(ntfy.to, body=body)).kind == "accepted"
    assert ntfy.list_published()[0]["message"] == body
    with pytest.raises(InvalidInput, match="4,096 bytes, over ntfy's limit"):
        ntfy.channel.check(ntfy.to, Notification(key="k", channel="c", body=body + "x"))
    assert send_once(ntfy.channel, make_message(ntfy.to, body=body + "x")).kind == "content-rejected"


def test_data_or_subject_is_used_when_body_is_absent(ntfy):
    send_once(ntfy.channel, make_message(ntfy.to, body=None, data={"disk": 97}))
    send_once(ntfy.channel, make_message(ntfy.to, body=None, subject="Disk full"))
    assert [published["message"] for published in ntfy.list_published()] == ['{"disk":97}', "Disk full"]


def test_to_is_not_an_address_when_topic_is_configured(ntfy):
    channel = Ntfy(base_url=ntfy.sink.url, topic=ntfy.to, priority=5)
    assert channel.check("Zoë / on call", Notification(key="k", channel="c", body="b")) == "Zoë / on call"
    send_once(channel, make_message("Zoë / on call"))
    assert not channel.uses_address and ntfy.list_published()[0]["priority"] == 5


@pytest.mark.parametrize("to", [None, "a/b", "../v1/account", "a?b", "x" * 65, "é"])
def test_invalid_topic_is_rejected_at_intake(ntfy, to):
    with pytest.raises(InvalidInput, match="to: must be an ntfy topic"):
        ntfy.channel.check(to, Notification(key="k", channel="c", body="b"))


@pytest.mark.parametrize(
    "reply",
    [DROP, SinkReply(403), SinkReply(body="<html>"), SinkReply(headers={"Content-Length": "9", "Connection": "close"})],
)
def test_failed_lookup_is_uncertain(ntfy, reply):
    ntfy.sink.script(reply)
    assert run_on(ntfy.channel, lambda: ntfy.channel.lookup(make_message(ntfy.to))).kind == "uncertain"


def test_authentication_and_rate_limits_on_a_restricted_server():
    # The bcrypt hash of "pw", at the lowest cost that ntfy accepts.
    user, token = "ops:$2a$10$a/GkE4grAQk6w2YaJSATY.LMv6cmHyoJ0y6wT4NTMVNOM5E73laSy:admin", "tk_" + "a" * 29
    access = {"auth_file": "auth.db", "auth_default_access": "deny-all", "auth_users": [user]}
    with run_ntfy_server(**access, auth_tokens=[f"ops:{token}"], visitor_request_limit_burst=3) as port:
        channels = [
            Ntfy(base_url=f"http://127.0.0.1:{port}", **credentials)
            for credentials in ({"token": token}, {"username": "ops", "password": "pw"}, {})
        ]
        outcomes = [send_once(channel, make_message("alerts")) for channel in channels]
        assert [outcome.kind for outcome in outcomes] == ["accepted", "accepted", "channel-fault"]
        assert outcomes[2].code == "ntfy-40301"
        burst_outcomes = [send_once(channels[0], make_message("alerts")) for _ in range(20)]
        assert ("rate-limited", "ntfy-42901") in {(outcome.kind, outcome.code) for outcome in burst_outcomes}


def test_username_without_password_is_rejected():
    with pytest.raises(ValidationError, match="a username with a password"):
        Ntfy(base_url="http://127.0.0.1:1", username="ops")


@pytest.mark.parametrize("to", [None, "ann/x?y=1"])
def test_invalid_topic_sends_no_request(to):
    with ScriptedSink() as sink:
        outcome = send_once(Ntfy(base_url=sink.url), make_message(to))
    assert (outcome.kind, outcome.blocks_address, sink.requests) == ("invalid-address", False, [])
