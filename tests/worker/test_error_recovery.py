import itertools

import pytest

from sendbook import StoreUnavailable
from sendbook.commands.dispatch.dispatcher import Dispatcher
from sendbook.testing import SinkReply
from tests.support.internals import get_store
from tests.support.invariants import make_webhook, make_webhook_config
from tests.support.ledgers import drain_with_retries
from tests.support.waiting import run_worker, wait_for_status


def is_short_and_printable(history):
    text = str(history)
    return text.replace("\n", "").isprintable() and len(text) < 3000


def test_binary_response_body_is_recorded_as_printable_text(open_ledger, sink, clock):
    sink.script(SinkReply(500, body=b"\x00\xff\xe2" * 50_000), SinkReply(200, body=b"\x00\xff\xe2"))
    ledger = open_ledger(make_webhook_config(sink))
    ledger.send(make_webhook("k"))
    drain_with_retries(ledger, clock, rounds=1)
    assert [attempt.outcome for attempt in ledger.status("k").attempt_log] == ["transient", "accepted"]
    assert is_short_and_printable(ledger.history("k"))


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize(
    "error",
    [RuntimeError("nul \0 surrogate \ud83d " * 9000), UnprintableError(), SystemExit(3)],
    ids=["text", "no-text", "exit"],
)
def test_channel_exception_is_recorded_as_uncertain_and_worker_continues(open_ledger, error):
    async def send(message):
        if message.key == "bad":
            raise error

    ledger = open_ledger(channels={"hooks": send})
    ledger.send_many([make_webhook("bad"), make_webhook("good")])
    ledger.work(drain=True)
    assert [delivery.status for delivery in ledger.list()] == ["uncertain", "sent-to-provider"]
    assert ledger.status("bad").attempt_log[0].code == type(error).__name__
    assert is_short_and_printable(ledger.history("bad"))


def test_delivery_on_removed_channel_waits_for_a_worker(ledger, open_ledger, provider, caplog):
    ledger.send(key="k", channel="email", body="b")
    open_ledger(channels={"other": provider.make_channel()}).work(drain=True)
    assert (ledger.status("k").status, ledger.status("k").waiting_for) == ("delayed", "worker")
    assert 'the channel "email"' in caplog.text
    ledger.work(drain=True)
    assert (ledger.status("k").status, ledger.holds()) == ("sent-to-provider", [])


def test_failed_commit_repeats_recording_without_resending(ledger, provider, monkeypatch):
    recorder = get_store(ledger).recorder
    append_write_set, call_counter = recorder.append_write_set, itertools.count()

    def append_after_two_failures(write_set):
        if any("sink-accepted" in event for event in write_set.events) and next(call_counter) < 2:
            raise StoreUnavailable("the database is unavailable.")
        return append_write_set(write_set)

    monkeypatch.setattr(recorder, "append_write_set", append_after_two_failures)
    ledger.send(key="k", channel="email", body="b")
    assert ledger.work(drain=True).outcomes == {"accepted": 1}
    assert next(call_counter) == 3
    assert (provider.keys, ledger.status("k").status) == (["k"], "sent-to-provider")


def test_dispatcher_exception_propagates_and_loses_no_delivery(ledger, monkeypatch):
    ledger.send(key="k", channel="email", body="b")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Dispatcher, "run_dispatch_cycle", lambda *_: 1 / 0)
        ledger.work()
    store = get_store(ledger)
    assert store.worker_registry.list_live_workers(store.database.get_time_ms()) == {}
    with run_worker(ledger):
        wait_for_status(ledger, "k", "sent-to-provider")


def test_worker_records_pending_results_after_fatal_exception(ledger, provider, monkeypatch):
    run_dispatch_cycle = Dispatcher.run_dispatch_cycle

    def raise_after_first_send(dispatcher, results, capacity):
        if results and capacity:
            raise ZeroDivisionError
        return run_dispatch_cycle(dispatcher, results, capacity)

    monkeypatch.setattr(Dispatcher, "run_dispatch_cycle", raise_after_first_send)
    ledger.send(key="k", channel="email", body="b")
    with pytest.raises(ZeroDivisionError):
        ledger.work()
    assert ledger.status("k").status == "sent-to-provider"
