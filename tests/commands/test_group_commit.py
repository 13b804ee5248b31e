import asyncio
import threading

import pytest

from sendbook import AsyncLedger, Conflict, StoreUnavailable
from sendbook.ledger.store.recorder import LogRecorder
from tests.support.internals import count_queued_sends
from tests.support.waiting import run_concurrently, wait_until


def try_send(ledger, key, body="b"):
    """Return the result of a send, or the exception that it raised."""
    try:
        return ledger.send(key=key, channel="email", body=body)
    except (Conflict, StoreUnavailable, KeyboardInterrupt) as error:
        return error


@pytest.fixture
def send_in_one_commit(ledger, monkeypatch):
    """Return a function that blocks a first commit until all senders are queued. The next raises `fault`, if any."""

    def run_senders(send_arguments, fault=None):
        event_counts, first_commit_started, append = [], threading.Event(), LogRecorder.append_write_set

        def append_after_delay(recorder, write_set):
            event_counts.append(len(write_set.events))
            if not first_commit_started.is_set():
                first_commit_started.set()
                wait_until(lambda: count_queued_sends(ledger) == len(send_arguments))
            elif fault:
                raise fault
            return append(recorder, write_set)

        def run_sender(index):
            if index == len(send_arguments):
                return try_send(ledger, "first")
            first_commit_started.wait()
            return try_send(ledger, *send_arguments[index])

        with monkeypatch.context() as patch:
            patch.setattr(LogRecorder, "append_write_set", append_after_delay)
            return run_concurrently(len(send_arguments) + 1, run_sender)[:-1], event_counts[1:]

    return run_senders


def test_queued_callers_share_one_commit_and_conflict_affects_only_its_caller(send_in_one_commit):
    results, event_counts = send_in_one_commit([("a",), ("first", "other content"), ("first",), ("b",)])
    assert [getattr(result, "duplicate", type(result)) for result in results] == [False, Conflict, True, False]
    assert set(event_counts) == {4}


@pytest.mark.parametrize("fault", [StoreUnavailable("down."), KeyboardInterrupt()])
def test_failed_group_commit_raises_in_every_caller(ledger, send_in_one_commit, fault):
    results, _ = send_in_one_commit([("a",), ("b",), ("c",)], fault)
    assert fault in results
    assert [type(result) for result in results].count(StoreUnavailable) >= 2
    assert not try_send(ledger, "a").duplicate


def test_concurrent_threads_record_each_key_once(ledger):
    results = run_concurrently(8, lambda _: [try_send(ledger, f"k{n}") for n in range(25)])
    for key_results in zip(*results, strict=True):
        assert len({sent.id for sent in key_results}) == 1
        assert [sent.duplicate for sent in key_results].count(False) == 1


def test_async_ledger_serves_event_loops_on_several_threads(db, provider):
    ledger = AsyncLedger(db, channels={"email": provider.make_channel()})

    async def send_concurrently(thread_index):
        sends = (ledger.send(key=f"{thread_index}-{n}", channel="email", body="b") for n in range(20))
        return await asyncio.gather(*sends)

    # In debug mode, touching a future from another loop's thread raises.
    results = run_concurrently(
        4, lambda thread_index: asyncio.run(asyncio.wait_for(send_concurrently(thread_index), 30), debug=True)
    )
    asyncio.run(ledger.close())
    assert len({sent.id for thread_results in results for sent in thread_results}) == 80
