"""Runs a worker's periodic tasks in the background."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import override

from sendbook.ledger.domain.errors import SendbookError
from sendbook.ledger.store.store import Store
from sendbook.worker.tuning import WorkerTuning

logger = logging.getLogger("sendbook.worker")
_USER_CODE_STOP_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class MaintenanceTask:
    """`run_once` does a bounded amount of work, and returns whether it did any.

    `leader_only` only avoids duplicate work: every task must be safe to run on several workers concurrently.
    Tasks with `runs_user_code` have a thread of their own, so that a blocking call delays no built-in task.
    """

    name: str
    interval_seconds: float
    run_once: Callable[[], bool]
    leader_only: bool = False
    runs_user_code: bool = False


class MaintenanceRunner(threading.Thread):
    def __init__(self, store: Store, worker_id: int, tasks: Sequence[MaintenanceTask], tuning: WorkerTuning) -> None:
        super().__init__(name="sendbook-maintenance", daemon=True)
        self.stopping = threading.Event()
        self._store = store
        self._worker_id = worker_id
        self._tasks = tasks
        self._tuning = tuning
        self._built_in_lock, self._user_code_lock = threading.Lock(), threading.Lock()

    @override
    def run(self) -> None:
        user_tasks = [task for task in self._tasks if task.runs_user_code]
        user_thread = threading.Thread(
            target=self._run_loop, args=[user_tasks], name="sendbook-projections", daemon=True
        )
        user_thread.start()
        self._run_loop([task for task in self._tasks if not task.runs_user_code])
        self.stopping.wait()
        user_thread.join(_USER_CODE_STOP_TIMEOUT_SECONDS)

    def _run_loop(self, tasks: Sequence[MaintenanceTask]) -> None:
        due_times = {task: monotonic() + task.interval_seconds for task in tasks}
        while tasks and not self.stopping.wait(max(0, min(due_times.values()) - monotonic())):
            task = min(due_times, key=due_times.__getitem__)
            delay_seconds = self._run_task(task)
            due_times[task] = monotonic() + delay_seconds

    def drain_tasks(self, stop: threading.Event) -> None:
        """Run every task on the calling thread, repeatedly, until none has work or `stop` is set."""
        with self._user_code_lock, self._built_in_lock:
            # A list, unlike any(), runs every task in each pass.
            while not stop.is_set() and [task for task in self._tasks if task.run_once()]:
                pass

    def _run_task(self, task: MaintenanceTask) -> float:
        """Run `task` once, log any failure, and return the seconds until its next run."""
        start_seconds = monotonic()
        try:
            with self._user_code_lock if task.runs_user_code else self._built_in_lock:
                did_work = (not task.leader_only or self._is_leader()) and task.run_once()
        except Exception as error:
            # Another exception's message could hold a secret, so it goes only in `exc_info`, which the CLI filters.
            is_expected = isinstance(error, SendbookError)
            cause = error if is_expected else type(error)
            logger.warning("the %s maintenance task failed: %s", task.name, cause, exc_info=not is_expected)
            return max(task.interval_seconds, self._tuning.min_task_retry_delay_seconds)
        # Without a backlog, waiting lets the next run process a larger batch.
        has_backlog = did_work and monotonic() - start_seconds > self._tuning.min_backlog_run_seconds
        return 0 if has_backlog else task.interval_seconds

    def _is_leader(self) -> bool:
        """Return whether this is the leader: the live worker with the lowest ID. Own senders have negative IDs."""
        live_ids = self._store.worker_registry.list_live_workers(self._store.database.get_time_ms())
        return not any(0 < id < self._worker_id for id in live_ids)
