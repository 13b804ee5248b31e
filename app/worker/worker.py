"""The worker's main loop: run a dispatch cycle, start the attempts that it claimed, and wait for results or work."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from sendbook.channels.base import Channel
from sendbook.commands.dispatch.claim import Claim
from sendbook.commands.dispatch.dispatcher import Capacity, Dispatcher, DispatchResult
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS
from sendbook.ledger.domain.errors import StoreError, StoreUnavailable
from sendbook.projections.engine.runner import ViewRunner
from sendbook.worker.attempt_executor import AttemptExecutor
from sendbook.worker.blocking_dispatch import BlockingDispatch
from sendbook.worker.heartbeat import Heartbeat
from sendbook.worker.maintenance import MaintenanceRunner, MaintenanceTask
from sendbook.worker.tuning import WorkerTuning
from sendbook.worker.wakeup_timer import WakeupTimer

logger = logging.getLogger("sendbook.worker")
_MAX_RESULTS_PER_CYCLE = 2 * MAX_BATCH_ITEMS


@dataclass
class WorkSummary:
    """The result of one run of a worker. `outcomes` counts the recorded attempts by outcome."""

    outcomes: Counter[str] = field(default_factory=Counter)

    @property
    def attempts(self) -> int:
        return self.outcomes.total()


class Worker:
    """Set `stopping` to finish the sends in flight and return. Set `aborting` too to record them as uncertain."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        channels: Mapping[str, Channel],
        view_runner: ViewRunner,
        maintenance_tasks: Sequence[MaintenanceTask],
        tuning: WorkerTuning,
        stopping: threading.Event | None = None,
    ) -> None:
        self.tuning = tuning
        self.stopping = stopping or threading.Event()
        self.aborting = threading.Event()
        self.summary = WorkSummary()
        self.last_cycle_at = monotonic()
        """The monotonic time at which the last dispatch cycle ended, for the liveness probe."""
        self._dispatcher = dispatcher
        self._store = dispatcher.store
        self._channels = channels
        self._unrecorded_claims: set[Claim] = set()
        self._heartbeat = Heartbeat(dispatcher, list(channels), self._unrecorded_claims, tuning)
        self._maintenance = MaintenanceRunner(self._store, dispatcher.owner, maintenance_tasks, tuning)
        self._dispatch_thread = ThreadPoolExecutor(1, "sendbook-dispatch")
        self._blocking_dispatch = BlockingDispatch(self._store, view_runner, self._dispatch_thread, tuning)
        self._wakeup = WakeupTimer()
        self._poll_interval_seconds = tuning.poll_interval_seconds
        self._was_notified = False

    async def run(self, *, drain: bool = False, owns_loop: bool = False) -> WorkSummary:
        """Deliver until `stopping` is set or, with `drain`, until nothing is due or in flight.

        `owns_loop` means that nothing else uses the event loop, so the worker may block it.
        """
        self._owns_loop = owns_loop
        self._executor = AttemptExecutor(self._channels, self._dispatcher.policies, self._on_result, self.tuning)
        background_tasks = [asyncio.create_task(self._run_watchdog())]
        try:
            await self._run_on_dispatch_thread(self._heartbeat.send_heartbeat)
            self._heartbeat.start()
            self._maintenance.start()
            if not drain and self._store.database.supports_notifications:
                self._poll_interval_seconds = self.tuning.listening_poll_interval_seconds
                background_tasks.append(asyncio.create_task(self._store.database.listen_for_work(self._on_new_work)))
            logger.info("worker started on %s", ", ".join(self._channels) or "no channel")
            await self._run_main_loop(drain)
        finally:
            self._executor.abort_all()
            for task in background_tasks:
                task.cancel()
            channel_closes = [channel.close() for channel in self._channels.values()]
            await asyncio.gather(*background_tasks, *channel_closes, return_exceptions=True)
            await self._run_on_dispatch_thread(self._stop_and_deregister)
            self._dispatch_thread.shutdown()
        logger.info("worker stopped. Attempts made: %d", self.summary.attempts)
        return self.summary

    async def _run_main_loop(self, drain: bool) -> None:
        """Alternate between a dispatch cycle and a wait.

        A drain ends after three consecutive steps: an idle cycle, `_finish_drain`, and a second idle cycle. The
        second is needed because the maintenance tasks that `_finish_drain` runs can create deliveries.
        """
        backoff_seconds, is_drain_finished = 0.0, False
        while self._unrecorded_claims or not self.stopping.is_set():
            try:
                had_results = bool(self._executor.results)
                cycle = await self._run_dispatch_cycle()
                if drain and self._is_idle(cycle, had_results):
                    if is_drain_finished:
                        return
                    if is_drain_finished := await self._run_on_dispatch_thread(self._finish_drain):
                        continue
                else:
                    is_drain_finished = False
                await self._wait_for_work(cycle, had_results)
                backoff_seconds = 0.0
            except StoreUnavailable as error:
                if self.aborting.is_set():
                    raise
                doubled_seconds = max(2 * backoff_seconds, self.tuning.min_backoff_seconds)
                backoff_seconds = min(doubled_seconds, self.tuning.max_backoff_seconds)
                logger.warning("%s Trying again in %.1f s.", error, backoff_seconds)
                await asyncio.sleep(backoff_seconds)

    # One dispatch cycle

    async def _run_dispatch_cycle(self) -> DispatchResult:
        """Record the pending results and claim deliveries for the free slots in one commit, then start the attempts."""
        executor = self._executor
        self._wakeup.clear()
        results = executor.results[:_MAX_RESULTS_PER_CYCLE]
        capacity = None if self.stopping.is_set() else self._compute_capacity(len(results))
        self._was_notified = False

        run_cycle = partial(self._dispatcher.run_dispatch_cycle, results, capacity)
        if self._owns_loop and self._blocking_dispatch.should_block(len(results)):
            cycle = await asyncio.wrap_future(self._blocking_dispatch.submit_and_wait(run_cycle))
        else:
            cycle = await self._run_on_dispatch_thread(run_cycle)

        # Results are removed only after the commit, so a failed cycle repeats the recording and never the send.
        del executor.results[: len(results)]
        self._unrecorded_claims.difference_update([result.claim for result in results])
        self._unrecorded_claims.update(cycle.claims)
        executor.submit_claims(cycle.claims)
        self.summary.outcomes.update(
            [outcome.kind.value for claim, outcome, _ in results if outcome and not claim.is_lookup]
        )
        self.last_cycle_at = monotonic()
        await asyncio.sleep(0)  # Let the new sends start before the next cycle can take the GIL.
        return cycle

    def _compute_capacity(self, result_count: int) -> Capacity:
        """Return the capacity for a cycle that records the first `result_count` pending results."""
        executor = self._executor
        claim_limits = {name: min(executor.compute_claim_limit(name), MAX_BATCH_ITEMS) for name in self._channels}
        active_claims = executor.list_unfinished_claims() + [result.claim for result in executor.results[result_count:]]
        return Capacity(
            claim_limits,
            active_claims,
            self._heartbeat.can_reap_leases,
            self._was_notified,
            executor.slow_pool_units,
            can_defer_resends=True,
        )

    # The wait between cycles

    async def _wait_for_work(self, cycle: DispatchResult, had_results: bool) -> None:
        """Wait until results are ready to commit, the database notifies of new work, or a schedule row is due."""
        executor, tuning = self._executor, self.tuning
        if (cycle.progressed or had_results) and not cycle.claims:
            return  # The commit may have unblocked a fallback, or the next delivery of an ordering group.
        timeout_seconds = self._poll_interval_seconds
        if len(cycle.claims) >= MAX_BATCH_ITEMS or (had_results and not executor.running):
            timeout_seconds = 0
        elif had_results:
            has_prefetched = any(slots.prefetched for slots in executor.slots.values())
            timeout_seconds = tuning.max_commit_delay_seconds if has_prefetched else tuning.min_commit_delay_seconds
        elif not (executor.results or self._wakeup.is_set()):
            due_in_seconds = await self._run_on_dispatch_thread(partial(self._get_seconds_until_due, cycle))
            if due_in_seconds is not None:
                timeout_seconds = min(timeout_seconds, max(due_in_seconds, tuning.min_poll_interval_seconds))
        self._wakeup.set_within(timeout_seconds)
        await self._wakeup.wait()

    def _get_seconds_until_due(self, cycle: DispatchResult) -> float | None:
        """Return the time until a schedule row is due or a rate limit allows an attempt, or None if neither will."""
        now_ms = self._store.database.get_time_ms()
        candidates_ms = (cycle.next_permit_at_ms, self._store.schedule.get_next_wake_time(now_ms))
        due_at_ms = min((time_ms for time_ms in candidates_ms if time_ms is not None), default=None)
        return None if due_at_ms is None else (due_at_ms - now_ms) / 1000

    def _on_result(self, is_slot_idle: bool) -> None:
        """Schedule the next cycle. It is delayed while other sends are running, so that results share a commit."""
        if not self._executor.running:
            self._wakeup.set()
        elif is_slot_idle:
            self._wakeup.set_within(self.tuning.min_commit_delay_seconds)
        else:
            self._wakeup.set_within(self.tuning.max_commit_delay_seconds)

    def _on_new_work(self) -> None:
        self._was_notified = True
        self._wakeup.set()

    # Draining and stopping

    @property
    def _uses_real_clock(self) -> bool:
        """An injected clock does not advance by itself, so a drain must not wait for a time on it."""
        return self._store.database.clock is None

    def _is_idle(self, cycle: DispatchResult, had_results: bool) -> bool:
        is_rate_limited = cycle.next_permit_at_ms and self._uses_real_clock
        return not (had_results or cycle.progressed or self._unrecorded_claims or is_rate_limited)

    def _finish_drain(self) -> bool:
        """Drain the maintenance tasks and return True, or return False while others hold leases on these channels."""
        max_lease_ms = max(self._dispatcher.lease_ms, self.tuning.max_foreign_lease_ms)
        leased_channels = self._store.schedule.list_leased_channels(self._store.database.get_time_ms() + max_lease_ms)
        if leased_channels & self._channels.keys() and self._uses_real_clock:
            return False
        self._maintenance.drain_tasks(self.stopping)
        return True

    async def _run_watchdog(self) -> None:
        """Enforce the time limits of claims, and poll `stopping` and `aborting`, which any thread may set."""
        while True:
            await asyncio.sleep(self.tuning.watchdog_interval_seconds)
            if self.stopping.is_set():
                self._executor.release_prefetched()
            self._executor.enforce_time_limits()
            if self.aborting.is_set():
                self._executor.abort_all()
            if self.stopping.is_set() and not self._executor.running:
                self._wakeup.set()

    def _stop_and_deregister(self) -> None:
        for thread in (self._maintenance, self._heartbeat):
            thread.stopping.set()
            if thread.is_alive():
                thread.join()
        if self._executor.results:
            # Results that a fatal error left unrecorded would become uncertain. The same error may recur here.
            with suppress(Exception):
                self._dispatcher.run_dispatch_cycle(self._executor.results, None)
        with suppress(StoreError):
            self._dispatcher.release_deferred_leases()
            self._store.worker_registry.deregister_worker(self._dispatcher.owner)

    async def _run_on_dispatch_thread[T](self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._dispatch_thread, function)
