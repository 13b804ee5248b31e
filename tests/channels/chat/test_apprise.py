import asyncio
import logging
from contextlib import contextmanager
from dataclasses import replace
from typing import override

import apprise
import pytest
from pydantic import ValidationError

from sendbook.channels.chat.apprise import Apprise
from sendbook.ledger.domain.notification import Attachment
from sendbook.testing.conformance import ChannelConformance, make_message, run_on
from sendbook.testing.sink import HANG, SinkReply
from tests.channels.stubs.apprise import AppriseStub
from tests.channels.stubs.provider import send_test_message


class HandoffKeyApprise(Apprise):
    """Sends the handoff key as the body, because the suite counts copies by key and Apprise carries none."""

    @override
    async def send(self, message):
        return await super().send(replace(message, body=message.handoff_key))


class TestAppriseConforms(ChannelConformance):
    @contextmanager
    @override
    def provider(self):
        with AppriseStub() as stub:
            stub.channel = HandoffKeyApprise(url=stub.settings["url"])
            yield stub


@pytest.fixture
def service():
    with AppriseStub() as stub:
        yield stub


def test_request_contains_subject_body_and_attachments(service):
    attachment = Attachment(filename="a.txt", content=b"abc")
    assert send_test_message(service.channel, attachments=(attachment,)).kind == "accepted"
    payload = service.sink.requests[0].json()
    assert (payload["title"], payload["message"]) == ("Shipped", "It is on its way.")
    assert [(file["filename"], file["base64"]) for file in payload["attachments"]] == [("a.txt", "YWJj")]


def test_subject_or_html_is_used_when_body_is_absent(service):
    send_test_message(service.channel, body=None)
    send_test_message(service.channel, body=None, html="<p>Fish &amp; chips</p>")
    assert service.accepted_keys == ["Shipped", "<p>Fish &amp; chips</p>"]


@pytest.mark.parametrize("reply", [400, 500, SinkReply(drop=True), SinkReply(307, {"location": "/elsewhere"})])
def test_ambiguous_failure_is_uncertain_and_not_retried(service, reply, caplog):
    caplog.set_level(logging.INFO)
    service.sink.script(reply)
    outcome = send_test_message(service.channel)
    assert (outcome.kind, outcome.code, len(service.sink.requests)) == ("uncertain", "apprise-failure", 1)
    assert "apprise-password-for-tests" not in caplog.text + outcome.detail


@pytest.mark.parametrize(("status", "kind"), [(429, "rate-limited"), (503, "transient"), (401, "channel-fault")])
def test_logged_status_proves_a_rejection_only_for_a_single_request(service, status, kind):
    service.sink.script(status, status)
    outcome = send_test_message(service.channel)
    assert (outcome.kind, outcome.code, outcome.party) == (kind, f"http-{status}", "channel")
    attachments = (Attachment(filename="a.txt", content=b"abc"),)
    assert send_test_message(service.channel, attachments=attachments).kind == "uncertain"


def test_apprise_log_text_reaches_the_outcome_and_not_the_log(service, caplog):
    caplog.set_level(logging.DEBUG, apprise.LOGGER_NAME)
    service.sink.script(400)
    outcome = send_test_message(service.channel, body="Your code is 481516")
    apprise.logger.warning("The program's own use of Apprise")
    assert "error=400" in outcome.detail and "own use of Apprise" in caplog.text
    assert "error=400" not in caplog.text and "481516" not in caplog.text


def test_sends_do_not_queue_in_the_thread_pool_of_apprise():
    send_count = apprise.apprise.pool_size + 4

    async def send_all():
        sends = asyncio.gather(*(service.channel.send(make_message()) for _ in range(send_count)))
        await asyncio.to_thread(service.sink.wait_for, send_count)
        service.sink.release()
        return await sends

    with AppriseStub() as service:
        service.sink.script(*[HANG] * send_count)
        service.channel = Apprise(url=service.settings["url"] + "?rto=100", timeout="100s")
        assert {outcome.kind for outcome in run_on(service.channel, send_all)} == {"accepted"}


def test_service_timeout_is_uncertain():
    with AppriseStub(timeout="300ms") as service:
        service.suspend_next_reply()
        outcome = send_test_message(service.channel)
    assert (outcome.kind, outcome.code) == ("uncertain", "apprise-timeout")


@pytest.mark.parametrize(
    "url", ["nosuch://hidden", "json://u:hidden@127.0.0.1/?retry=2", "json://u:hidden@127.0.0.1/?optional=yes"]
)
def test_unknown_or_retrying_url_is_rejected_without_echoing_it(url, caplog):
    with pytest.raises(ValidationError) as error:
        Apprise(url=url)
    assert "hidden" not in str(error.value) + caplog.text
