"""Run blocking calls on daemon threads. A call that hangs delays neither later calls nor process exit."""

import asyncio
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_IDLE_TIMEOUT_SECONDS = 10


type _Job = tuple[Future[Any], Callable[[], Any]]

# The standard executors queue work behind a fixed number of threads, and join those threads at exit.
_idle_queues: dict[queue.SimpleQueue[_Job], bool] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_queues.clear)


def run_in_thread[T](function: Callable[..., T], *args: object) -> asyncio.Future[T]:
    """Start `function(*args)` immediately, on an idle daemon thread or a new one."""
    try:
        job_queue, _ = _idle_queues.popitem()
    except KeyError:
        job_queue = queue.SimpleQueue()
        threading.Thread(target=_process_jobs, args=(job_queue,), name="sendbook-call", daemon=True).start()
    future: Future[T] = Future()
    context = contextvars.copy_context()
    job_queue.put((future, lambda: context.run(function, *args)))
    return asyncio.wrap_future(future)


def _process_jobs(job_queue: queue.SimpleQueue[_Job]) -> None:
    while True:
        try:
            _run_job(*job_queue.get(timeout=_IDLE_TIMEOUT_SECONDS))
        except queue.Empty:
            # If the queue is no longer listed as idle, a caller has acquired it and is about to add a job.
            if _idle_queues.pop(job_queue, False):
                return
        else:
            _idle_queues[job_queue] = True


def _run_job(future: Future[Any], call: Callable[[], Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(call())
    except BaseException as error:
        # SystemExit would stop the event loop, and an asyncio future cannot hold StopIteration.
        can_propagate = isinstance(error, Exception) and not isinstance(error, StopIteration)
        future.set_exception(error if can_propagate else RuntimeError(f"the call raised {type(error).__name__}"))
