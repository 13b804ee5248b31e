"""The scripted sink and the conformance suite, which users rely on in their own tests."""

import re
import socket
from contextlib import nullcontext
from pathlib import Path
from typing import override

import pytest

from sendbook.channels import Webhook
from sendbook.ledger.domain.outcome import Outcome
from sendbook.testing.conformance import ChannelConformance, make_message, send_once
from sendbook.testing.sink import DROP, ScriptedSink
from tests.channels.stubs.webhook import WebhookStub


def collect_outcome_codes(sink, *keys):
    outcomes = [send_once(Webhook(url=sink.url), make_message(handoff_key=key)) for key in keys]
    return [outcome.code or outcome.kind for outcome in outcomes]


def test_per_message_script_precedes_shared_script_and_default():
    with ScriptedSink(500, default=lambda request: 200 if request.id == "a" else 404) as sink:
        sink.script(429, 503, id="a")
        codes = collect_outcome_codes(sink, "a", "b", "a", "a", "b")
    assert codes == ["http-429", "http-500", "http-503", "accepted", "http-404"]
    assert sink.accepted == ["a"] and [request.id for request in sink.requests] == list("abaab")


@pytest.mark.parametrize(
    ("deduplicate", "retry_result", "expected_ids"), [(True, "duplicate", ["a"]), (False, "accepted", ["a", "a"])]
)
def test_message_is_accepted_when_its_response_is_dropped(deduplicate, retry_result, expected_ids):
    with ScriptedSink(DROP, deduplicate=deduplicate) as sink:
        assert collect_outcome_codes(sink, "a", "a") == ["connection-lost", retry_result]
    assert sink.accepted == expected_ids


def test_truncated_request_is_not_recorded():
    with ScriptedSink() as sink, socket.create_connection(("127.0.0.1", sink.port)) as sender:
        sender.sendall(b"POST / HTTP/1.1\r\nwebhook-id: a\r\ncontent-length: 9\r\n\r\nhalf")
        sender.shutdown(socket.SHUT_WR)
        assert sender.recv(100) == b"" and not sink.requests


def test_exception_in_a_scripted_step_propagates_to_the_test():
    with pytest.raises(KeyError), ScriptedSink(lambda request: request.headers["missing"]) as sink:
        collect_outcome_codes(sink, "a")


def test_wait_for_timeout_reports_the_request_count():
    with ScriptedSink() as sink, pytest.raises(TimeoutError, match="0 of 1"):
        sink.wait_for(1, timeout_s=0.01)


def run_suite(suite):
    for name, test in vars(ChannelConformance).items():
        if name.startswith("test_"):
            test(suite)


class RetryingWebhook(Webhook):
    @override
    async def send(self, message):
        outcome = await super().send(message)
        return outcome if outcome.kind == "accepted" else await super().send(message)


class NeverUncertainWebhook(Webhook):
    @override
    async def send(self, message):
        outcome = await super().send(message)
        return Outcome.transient("lost") if outcome.kind == "uncertain" else outcome


class NoOpWebhook(Webhook):
    @override
    async def send(self, message):
        return Outcome.accepted()


class NoOutcomeWebhook(Webhook):
    @override
    async def send(self, message):
        await super().send(message)


class UnverifiedReceiptsWebhook(Webhook):
    @override
    async def read_receipts(self, request):
        return []


@pytest.mark.parametrize(
    ("channel_class", "expected_error"),
    [
        (RetryingWebhook, "expected .*, and got accepted"),
        (NeverUncertainWebhook, "expected uncertain, and got transient"),
        (NoOpWebhook, "the provider has 0 copies"),
        (NoOutcomeWebhook, "returned NoneType"),
        (UnverifiedReceiptsWebhook, "did not raise UnverifiedReceipt"),
    ],
)
def test_conformance_suite_detects_a_faulty_channel(channel_class, expected_error):
    class FaultyStub(WebhookStub):
        def __enter__(self):
            super().__enter__()
            self.channel = channel_class(url=self.channel.url, secret=self.channel.secret)
            return self

    class Suite(ChannelConformance):
        provider = FaultyStub

    with pytest.raises(AssertionError, match=expected_error):
        run_suite(Suite())


@pytest.mark.parametrize(
    ("outcome", "expected_error"),
    [
        (Outcome.transient("full"), 'expected the party "recipient", and got None'),
        (Outcome.invalid_address("full"), "suppresses a valid address"),
        (Outcome.mailbox_full("full"), None),
        (Outcome.undeliverable("offline"), None),
        (Outcome.rate_limited("busy", party="recipient"), None),
    ],
)
def test_conformance_suite_checks_the_party_of_a_recipient_failure(outcome, expected_error):
    class RecipientFailureWebhook(Webhook):
        @override
        async def send(self, message):
            result = await super().send(message)
            return outcome if result.code == "http-507" else result

    class RecipientFailureStub(WebhookStub):
        def __enter__(self):
            super().__enter__()
            self.channel = RecipientFailureWebhook(url=self.channel.url, secret=self.channel.secret)
            return self

        def refuse_next_recipient(self):
            self.sink.script(507)

    class Suite(ChannelConformance):
        provider = RecipientFailureStub

    with pytest.raises(AssertionError, match=expected_error) if expected_error else nullcontext():
        Suite().test_failure_of_one_recipient_is_not_attributed_to_the_channel()


def test_documented_custom_channel_passes_the_conformance_suite():
    page = (Path(__file__).parents[2] / "docs/channels/custom.md").read_text()
    example = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", page.partition("## A class")[2], re.DOTALL):
        exec(block, example)
    run_suite(example["TestPager"]())
