import asyncio
import signal
import time

import pytest

from sendbook import AsyncLedger
from sendbook.testing import HANG
from tests.support.internals import get_store
from tests.support.invariants import make_webhook, make_webhook_config
from tests.support.ledgers import list_event_types
from tests.support.waiting import wait_until


@pytest.fixture
def busy_worker(db, open_live, sink, children):
    """Return a ledger and a worker process whose only slot holds a hanging send. A second delivery is queued."""
    config = make_webhook_config(sink, lease="2s", timeout="60s", concurrency=1)
    ledger = open_live(config)
    ledger.send_many([make_webhook("in-flight"), make_webhook("waiting")])
    sink.script(HANG)
    worker = children.start_worker(db, config)
    sink.wait_for(1)
    return ledger, worker


@pytest.mark.parametrize(
    "signals", [[signal.SIGTERM], [signal.SIGINT], [signal.SIGINT, signal.SIGTERM]], ids=["term", "ctrl-c", "duplicate"]
)
def test_signal_finishes_send_in_flight_and_stops_claiming(busy_worker, sink, signals):
    ledger, worker = busy_worker
    # The process is suspended, so that the signals arrive together under any system load.
    for signal_number in (signal.SIGSTOP, *signals, signal.SIGCONT):
        worker.send_signal(signal_number)
    time.sleep(0.2)
    assert worker.is_running
    sink.release()
    assert worker.wait() == 0
    assert [delivery.status for delivery in ledger.list()] == ["sent-to-provider", "queued"]
    store = get_store(ledger)
    assert store.worker_registry.list_live_workers(store.database.get_time_ms()) == {}


def test_second_signal_records_send_in_flight_as_uncertain(busy_worker):
    ledger, worker = busy_worker
    wait_until(lambda: not worker.is_running or worker.send_signal(signal.SIGINT))
    attempts = ledger.status("in-flight").attempt_log
    assert [(attempt.outcome, attempt.code) for attempt in attempts] == [("uncertain", "worker-stopped")]
    assert ledger.status("waiting").attempts == 0


@pytest.mark.slow
def test_stopping_worker_renews_lease_until_send_finishes(db, busy_worker, sink, children):
    ledger, worker = busy_worker
    worker.send_signal(signal.SIGTERM)
    children.start_worker(db, make_webhook_config(sink, lease="2s"))
    sink.wait_for(2)
    time.sleep(5)
    sink.release()
    assert worker.wait() == 0
    event_types = list_event_types(ledger, "in-flight")
    assert event_types == ["intent-recorded", "attempt-started", "sink-accepted", "acknowledged"]
    assert len(sink.requests) == 2


def test_work_restores_previous_signal_handlers(ledger):
    initial_handlers = [signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)]
    ledger.work(drain=True)
    assert [signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)] == initial_handlers


def test_cancelled_async_worker_finishes_send_in_flight(open_live):
    async def main():
        started, released = asyncio.Event(), asyncio.Event()

        async def send(message):
            started.set()
            await released.wait()

        ledger = open_live(channels={"hooks": send})
        ledger.send(make_webhook("k"))
        worker = asyncio.create_task(AsyncLedger(ledger).work())
        await started.wait()
        worker.cancel()
        await asyncio.sleep(0.1)
        released.set()
        with pytest.raises(asyncio.CancelledError):
            await worker
        return ledger.status("k").status

    assert asyncio.run(main()) == "sent-to-provider"
