"""Avoids GIL contention on an in-process database by blocking the event loop during a large dispatch cycle.

sqlite3 releases the GIL for each value that it reads. Switching between the event loop and the dispatch thread that
often is slower than running them one after the other.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future, wait

from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
from sendbook.worker.tuning import WorkerTuning


class BlockingDispatch:
    def __init__(self, store: Store, view_runner: ViewRunner, dispatch_thread: Executor, tuning: WorkerTuning) -> None:
        self._store = store
        self._view_runner = view_runner
        self._dispatch_thread = dispatch_thread
        self._tuning = tuning

    def should_block(self, result_count: int) -> bool:
        return result_count >= self._tuning.min_blocking_result_count and self._store.database.is_in_process

    def submit_and_wait[T](self, run_cycle: Callable[[], T]) -> Future[T]:
        """Submit `run_cycle` to the dispatch thread, and block until it ends or `max_loop_block_seconds` pass."""
        if self._store.append_cache.count_events() >= self._tuning.min_cached_event_count:
            # On the maintenance thread this would contend for the write lock as well as for the GIL. The future is
            # ignored, because the views task on that thread reports any failure.
            self._dispatch_thread.submit(self._view_runner.apply_cached_appends)
        future = self._dispatch_thread.submit(run_cycle)
        wait([future], self._tuning.max_loop_block_seconds)
        return future
