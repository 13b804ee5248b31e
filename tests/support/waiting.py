"""Polling and threading helpers. Their timeout allows for a heavily loaded machine."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

TIMEOUT_SECONDS = 60


def wait_until(condition):
    """Poll `condition`, and return its first truthy value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.01)
    return value


def wait_for_status(ledger, id, status):
    wait_until(lambda: ledger.status(id).status == status)
    return ledger.status(id)


def run_concurrently(count, function):
    """Call `function(index)` on `count` threads that start simultaneously, and return the results."""
    barrier = threading.Barrier(count)

    def call_after_barrier(index):
        barrier.wait(TIMEOUT_SECONDS)
        return function(index)

    with ThreadPoolExecutor(count) as executor:
        return list(executor.map(call_after_barrier, range(count)))


@contextmanager
def run_worker(ledger):
    """Run a worker on a thread for the duration of the block, and yield its future. Re-raise its error on exit."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        worker = executor.submit(ledger.work, stop=stop)
        try:
            yield worker
        finally:
            stop.set()
        worker.result()
