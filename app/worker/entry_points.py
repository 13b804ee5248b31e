"""Runs a worker from synchronous code or as an asyncio task, and stops it gracefully."""

import asyncio
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic

lazy import uvloop

from sendbook.ledger.domain.errors import SendbookError
from sendbook.signals import handle_signals
from sendbook.worker.file_limit import raise_file_limit
from sendbook.worker.interpreter import tune_interpreter
from sendbook.worker.worker import Worker, WorkSummary


def run_worker_blocking(worker: Worker, drain: bool) -> WorkSummary:
    """Run `worker` on a new event loop. A first SIGINT or SIGTERM stops it, and a second aborts its sends."""
    if asyncio._get_running_loop():
        raise SendbookError("Ledger.work blocks, and this thread runs an event loop. Use `await AsyncLedger.work()`.")
    if threading.current_thread() is threading.main_thread():
        raise_file_limit()  # On another thread, the process-wide settings are the host program's.
    with _stop_on_signals(worker), tune_interpreter():
        if sys.platform == "win32":
            return asyncio.run(worker.run(drain=drain, owns_loop=True))
        return uvloop.run(worker.run(drain=drain, owns_loop=True))


async def run_worker_async(worker: Worker, drain: bool) -> WorkSummary:
    """Run `worker` on the current event loop. A first cancellation stops it, and a second aborts its sends."""
    task = asyncio.create_task(worker.run(drain=drain))
    was_cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            was_cancelled = True
            _request_stop(worker)
    summary = task.result()
    if was_cancelled:
        raise asyncio.CancelledError
    return summary


def _request_stop(worker: Worker) -> None:
    (worker.aborting if worker.stopping.is_set() else worker.stopping).set()


@contextmanager
def _stop_on_signals(worker: Worker) -> Iterator[None]:
    last_signal_seconds = -inf

    def on_signal(*_: object) -> None:
        nonlocal last_signal_seconds
        if monotonic() - last_signal_seconds >= worker.tuning.signal_debounce_seconds:
            last_signal_seconds = monotonic()
            _request_stop(worker)

    with handle_signals(on_signal):
        yield
