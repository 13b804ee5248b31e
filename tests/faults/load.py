"""Background load for fault injection tests."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from sendbook import StoreUnavailable
from tests.support.internals import is_schedule_empty
from tests.support.invariants import make_webhook
from tests.support.waiting import wait_until


@contextmanager
def generate_load(ledger, batch_size=20):
    """Send webhooks for the duration of the block, and yield the growing list of confirmed keys.

    A failed batch is not retried, because a retry could mask the loss of a commit.
    """
    confirmed_keys, stop = [], threading.Event()

    def send_batches():
        for keys in itertools.batched(itertools.count(), batch_size, strict=True):
            try:
                ledger.send_many(map(make_webhook, keys))
                confirmed_keys.extend(keys)
            except StoreUnavailable as error:
                assert error.retryable
            if stop.wait(0.03):
                return

    with ThreadPoolExecutor(1) as executor:
        sender = executor.submit(send_batches)
        try:
            yield confirmed_keys
        finally:
            stop.set()
        sender.result()


def wait_for_more(items, count=100):
    """Wait until another thread has appended `count` more elements to `items`."""
    expected_length = len(items) + count
    wait_until(lambda: len(items) >= expected_length)


def wait_until_drained(ledger):
    wait_until(lambda: is_schedule_empty(ledger))
