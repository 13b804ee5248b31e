import asyncio
import subprocess
import sys
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from sendbook.channels import FunctionChannel
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind
from sendbook.ledger.domain.retry import Promises
from sendbook.testing.conformance import make_message, send_once
from tests.support.ledgers import drain_with_retries


@pytest.mark.parametrize(
    ("result", "kind", "provider_id"),
    [
        (None, "accepted", None),
        (True, "accepted", None),
        ("", "accepted", None),
        ("msg-7", "accepted", "msg-7"),
        (False, "uncertain", None),
        (Outcome.transient("busy"), "transient", None),
    ],
)
def test_return_value_determines_the_outcome(result, kind, provider_id):
    async def send_async(message):
        return result

    async def send_without_await(message):
        return send_async(message)

    for function in (lambda message: result, send_async, lambda message: send_async(message), send_without_await):
        outcome = send_once(FunctionChannel(function=function), make_message())
        assert (outcome.kind, outcome.provider_id) == (kind, provider_id)


@pytest.mark.parametrize(
    "result",
    [
        {"ok": False, "token": "hunter2"},
        subprocess.CompletedProcess(["send", "hunter2"], returncode=1),
        SimpleNamespace(status_code=503),
        OSError("hunter2"),
        OutcomeKind.TRANSIENT,
        Outcome.transient,
        Future(),
        (chunk for chunk in ()),
        b"hunter2",
        0,
        1,
        [],
    ],
    ids=lambda result: type(result).__name__,
)
def test_any_other_return_value_is_uncertain_and_only_its_type_is_reported(result):
    outcome = send_once(FunctionChannel(function=lambda message: result), make_message())
    assert (outcome.kind, outcome.code, outcome.party) == ("uncertain", "unexpected-return", "channel")
    assert f"type {type(result).__name__}," in outcome.detail and "Return None" in outcome.detail
    assert "hunter2" not in outcome.detail


def test_returned_error_response_is_never_recorded_as_sent(open_ledger, clock):
    ledger = open_ledger(channels={"out": lambda message: {"ok": False}})
    ledger.send(key="k", channel="out", body="Hello")
    drain_with_retries(ledger, clock, rounds=2)
    status = ledger.status("k")
    assert (status.status, status.may_have_arrived) == ("failed", True)


def test_unexpected_lookup_result_does_not_prove_acceptance():
    channel = FunctionChannel(function=print, lookup_function=lambda message: {"error": "not found"})
    assert asyncio.run(channel.lookup(make_message())).kind == "uncertain"


def test_generator_function_is_a_channel_fault():
    def send_message(message):
        yield message

    async def send_async(message):
        yield message

    for function in (send_message, send_async):
        assert send_once(FunctionChannel(function=function), make_message()).kind == "channel-fault"


@pytest.mark.parametrize(
    ("raised", "expected"), [(KeyError, KeyError), (SystemExit, RuntimeError), (StopIteration, RuntimeError)]
)
def test_exception_propagates_without_stopping_the_event_loop(raised, expected):
    def send_message(message):
        raise raised

    with pytest.raises(expected):
        send_once(FunctionChannel(function=send_message), make_message())


def test_hung_calls_do_not_block_a_later_call():
    release = threading.Event()
    channel = FunctionChannel(function=lambda message: release.wait() if message.body == "hang" else "sent")

    async def send_message():
        hung = [asyncio.create_task(channel.send(make_message(body="hang"))) for _ in range(100)]
        await asyncio.sleep(0)
        outcome = await asyncio.wait_for(channel.send(make_message()), 30)
        assert not any(task.done() for task in hung)
        return outcome

    try:
        assert asyncio.run(send_message()).provider_id == "sent"
    finally:
        release.set()


def test_hung_call_does_not_prevent_process_exit():
    program = """
import asyncio, threading
from sendbook.channels import FunctionChannel
started = threading.Event()
async def main():
    send = asyncio.create_task(FunctionChannel(function=lambda m: (started.set(), threading.Event().wait())).send(None))
    await asyncio.to_thread(started.wait)
asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_settings_determine_promises():
    assert FunctionChannel(function=print).promises == Promises()
    channel = FunctionChannel(function=print, lookup_function=print, deduplicates_for="1h", settles_in="2s")
    assert channel.promises == Promises(deduplicates_for_ms=3_600_000, looks_up=True, settles_in_ms=2000)


@pytest.mark.parametrize(
    ("result", "expected"), [(None, None), (False, None), ([], None), ("m1", Outcome.accepted("m1"))]
)
def test_falsy_lookup_result_means_not_found(result, expected):
    channel = FunctionChannel(function=print, lookup_function=lambda message: result)
    assert asyncio.run(channel.lookup(make_message())) == expected
