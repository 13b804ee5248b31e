"""An attempt whose outcome the worker cannot know is recorded as uncertain, never as failed."""

import asyncio
import socket
import threading
from collections import Counter
from contextlib import suppress

import pytest

from sendbook.channels import FunctionChannel
from sendbook.testing import DROP
from tests.channels.stubs import smtp
from tests.support.invariants import make_webhook, make_webhook_config
from tests.support.ledgers import drain_with_retries
from tests.support.waiting import run_worker, wait_for_status, wait_until


def make_email(key):
    return {"key": str(key), "channel": "email", "to": "ana@example.test", "subject": "Shipped", "body": "On its way."}


def list_outcomes(ledger, key):
    return [attempt.outcome for attempt in ledger.status(key).attempt_log]


def test_hanging_email_does_not_delay_other_results(open_ledger):
    with smtp.SmtpStub() as server:
        server.script("DOT", *[None] * 6, smtp.HANG)
        ledger = open_ledger({"channels": {"email": server.settings}})
        ledger.send_many(map(make_email, range(20)))
        with run_worker(ledger):
            expected_counts = {"sent-to-provider": 19, "sending": 1}
            wait_until(lambda: Counter(delivery.status for delivery in ledger.list()) == expected_counts)
            server.release()


@pytest.mark.slow
@pytest.mark.parametrize(("resends", "copies"), [(0, 1), (1, 2)])
def test_email_without_reply_is_uncertain_and_resent_only_by_policy(open_ledger, clock, resends, copies):
    with smtp.SmtpStub() as server:
        server.script("DOT", smtp.HANG, smtp.DROP)
        settings = {**server.settings, "timeout": "3s", "retry": {"max_uncertain_resends": resends}}
        ledger = open_ledger({"channels": {"email": settings}})
        sent = ledger.send(make_email("k"))
        ledger.work(drain=True)
        assert ledger.status("k").status == ("uncertain" if resends else "failed")
        drain_with_retries(ledger, clock, rounds=2)
    status = ledger.status("k")
    assert server.accepted_keys == [sent.id] * copies
    assert list_outcomes(ledger, "k") == ["uncertain"] * copies
    assert (status.cause, status.may_have_arrived, status.may_be_duplicated) == ("uncertain", True, copies > 1)


@pytest.mark.parametrize("quit_reply", [smtp.DROP, smtp.HANG])
def test_failure_at_smtp_quit_leaves_attempt_accepted(open_ledger, quit_reply):
    with smtp.SmtpStub() as server:
        server.script("QUIT", quit_reply)
        ledger = open_ledger({"channels": {"email": server.settings}})
        ledger.send(make_email("k"))
        ledger.work(drain=True)
    assert list_outcomes(ledger, "k") == ["accepted"]


def test_connection_closed_after_body_is_uncertain_and_resend_is_identical(open_ledger, sink, clock):
    sink.script(DROP)
    ledger = open_ledger(make_webhook_config(sink))
    ledger.send(make_webhook("k"))
    drain_with_retries(ledger, clock, rounds=1)
    first, second = sink.requests
    assert (first.id, first.body) == (second.id, second.body)
    assert list_outcomes(ledger, "k") == ["uncertain", "accepted"]
    assert ledger.status("k").may_be_duplicated


def test_closed_idle_connections_cause_no_loss_or_unflagged_duplicate(open_live, sink):
    ledger = open_live(make_webhook_config(sink))
    with run_worker(ledger):
        for key in range(5):
            ledger.send(make_webhook(key))
            for connection in list(sink._connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            wait_for_status(ledger, str(key), "sent-to-provider")
    for delivery in ledger.list():
        assert sink.accepted.count(delivery.id) == 1 or delivery.may_be_duplicated
        assert {attempt.outcome for attempt in delivery.attempt_log} <= {"accepted", "transient", "uncertain"}
        assert len({request.body for request in sink.requests if request.id == delivery.id}) == 1


def test_channel_that_ignores_cancellation_times_out_as_uncertain(open_ledger):
    released = threading.Event()

    async def suppress_cancellation(message):
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            return "too-late-to-count"

    functions = {"blocking": lambda message: released.wait(60), "async": suppress_cancellation}
    channels = {name: FunctionChannel(function=function, timeout="100ms") for name, function in functions.items()}
    ledger = open_ledger(channels=channels)
    ledger.send_many({"key": name, "channel": name, "body": "b"} for name in functions)
    ledger.work(drain=True)
    released.set()
    results = [(delivery.status, delivery.attempt_log[0].code) for delivery in ledger.list()]
    assert results == [("uncertain", "timeout")] * 2
