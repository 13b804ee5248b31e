"""One run: the seed schedules the processes, the faults and the incidents, and then every delivery is drained."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from math import ceil
from random import Random
from typing import NamedTuple

from sendbook import Ledger
from tests.simulation.clients import Application, Providers
from tests.simulation.faults import choose_sink_fault
from tests.simulation.history import HistoryRecorder
from tests.simulation.incident import Incident
from tests.simulation.operator_client import Operator
from tests.simulation.process import Process
from tests.simulation.settings import CHANNELS, CONFIG, LEASE_MS, MAX_CLOCK_SETBACK_MS
from tests.simulation.sink import Sink
from tests.simulation.worker import Worker
from tests.support.internals import get_store, is_schedule_empty

_WORKER_COUNT = 3
_MAX_INTERLEAVING_DEPTH = 2
# This keeps most deliveries of a large run in the periods with random faults.
_MAX_INCIDENT_BATCH_SIZE = 30
# This spans far less than the channels' expiry, so a stuck delivery cannot pass the checks by expiring.
_MAX_DRAIN_ITERATIONS = 100


class Clock:
    """A clock that can move backwards. `max_ms` is the highest value that `now_ms` has had."""

    def __init__(self):
        self.now_ms = self.max_ms = 1_800_000_000_000

    def __call__(self):
        return self.now_ms / 1000

    def advance_time(self, delta_ms):
        self.now_ms = max(self.now_ms + delta_ms, self.max_ms - MAX_CLOCK_SETBACK_MS)
        self.max_ms = max(self.max_ms, self.now_ms)


class Action(NamedTuple):
    """`process` is the one that runs `function`, or None if the simulation runs it."""

    process: Process | None
    function: Callable[[], None]
    weight: float


class Simulation(ExitStack):
    def __init__(self, db, seed, scale):
        super().__init__()
        self.db, self.scale = db, scale
        self.random, self.clock, self.history, self.counts = Random(seed), Clock(), HistoryRecorder(), Counter()
        self.ticks, self.claimed_channels = count(), set()
        self.max_batch_size = scale.batch_size
        self.sink = Sink(self.random, self.clock)
        self.ledger = self.enter_context(Ledger(db, CONFIG, channels=CHANNELS, clock=self.clock, random=self.random))
        self.workers = [Worker(self) for _ in range(_WORKER_COUNT)]
        self.application, self.operator, self.providers = Application(self), Operator(self), Providers(self)
        for process in (*self.workers, self.application, self.operator, self.providers):
            self.enter_context(process.ledger)
        self._fault_multiplier = 0
        self._interleaving_depth = 0
        self._actions = self._list_actions()
        self._action_weights = [action.weight for action in self._actions]

    def get_head_position(self):
        return get_store(self.ledger).recorder.get_head_position()

    def should_inject_fault(self, name, probability):
        """Decide at random whether the fault `name` occurs now, and count it if so."""
        occurs = self.random.random() < probability * self._fault_multiplier
        self.counts[name] += occurs
        return occurs

    def run_interleaved_actions(self, probability):
        """With `probability`, run a few actions of other processes in the middle of the current one."""
        if self._interleaving_depth < _MAX_INTERLEAVING_DEPTH and self.should_inject_fault("interleaving", probability):
            self._interleaving_depth += 1
            for _ in range(self.random.randint(1, 4)):
                self._run_random_action()
            self._interleaving_depth -= 1

    def run_with_faults(self):
        """Alternate between periods of random faults in all parties, and incidents whose faults are confined."""
        period_count, recorded_count = self.scale.incident_count + 1, 0
        for index in range(period_count):
            if index:
                self._stop_faults()
                self.max_batch_size = min(self.scale.batch_size, _MAX_INCIDENT_BATCH_SIZE)
                Incident(self).run_rounds()
                self.max_batch_size = self.scale.batch_size
            remaining_count = self.scale.delivery_count - recorded_count
            recorded_count += self._run_with_random_faults(ceil(remaining_count / (period_count - index)))

    def drain_without_faults(self):
        self._stop_faults()
        for _ in range(_MAX_DRAIN_ITERATIONS):
            self.run_workers_until_idle(self.workers)
            while self.sink.pending_receipts:
                self.providers.post_receipts()
            self.workers[0].run_maintenance()
            if is_schedule_empty(self.ledger):
                return
            self.clock.advance_time(LEASE_MS // 2)

    def run_workers_until_idle(self, workers, *, with_maintenance=True):
        for worker in workers:
            if with_maintenance:
                worker.run_maintenance()
            worker.run_action(worker.run_until_idle)

    def run_client_action(self):
        """Run a random action of the application, the operator or a provider, other than a pause or a resume."""
        excluded = (self.operator.pause_channel, self.operator.resume_channels)
        actions = [action for action in self._actions if action.process and action.function not in excluded]
        [action] = self.random.choices(actions, [action.weight for action in actions])
        action.process.run_action(action.function)

    def _run_with_random_faults(self, delivery_count):
        """Run random actions until at least `delivery_count` more deliveries are recorded, and return their number."""
        # The rates vary by seed, because a very frequent fault masks the others.
        self._fault_multiplier = self.random.uniform(0.5, 1.5) * min(1, 0.1 + 3 * self.scale.failure_rate)
        self.sink.failure_rate = self.scale.failure_rate * self.random.uniform(0.5, 1.5)
        # A failed call may record nothing, so only confirmed deliveries count.
        initial_count = len(self.history.logged_ids)
        while len(self.history.logged_ids) - initial_count < delivery_count:
            self._run_random_action()
        return len(self.history.logged_ids) - initial_count

    def _stop_faults(self):
        self._fault_multiplier = self.sink.failure_rate = 0
        self.sink.faults = []
        self.operator.resume_channels()

    def _list_actions(self):
        application, operator = self.application, self.operator
        return [
            Action(None, self._run_worker_step, 40),
            Action(None, self._run_worker_maintenance, 3),
            Action(None, self._advance_clock, 16),
            Action(None, self._inject_clock_jump, 2),
            Action(None, self._start_or_end_sink_fault, 2),
            Action(None, self._delete_and_rebuild_schedule, 0.1),
            Action(application, application.send_batch, 10),
            Action(application, application.send_duplicates, 3),
            Action(application, application.send_conflicting_content, 2),
            Action(application, application.send_in_transaction, 1),
            Action(self.providers, self.providers.post_receipts, 6),
            Action(self.providers, self.providers.queue_keyword_receipt, 5),
            Action(operator, operator.cancel_delivery, 4),
            Action(operator, operator.retry_delivery, 5),
            Action(operator, operator.cancel_and_retry_scheduled_delivery, 1),
            Action(operator, operator.preview_bulk_command, 2),
            Action(operator, operator.confirm_bulk_command, 2),
            Action(operator, operator.suppress_recipient, 2),
            Action(operator, operator.lift_suppressions, 2),
            Action(operator, operator.pause_channel, 1),
            Action(operator, operator.resume_channels, 3),
            Action(operator, operator.erase_recipient, 0.7),
            Action(operator, operator.rebuild_views, 0.1),
        ]

    def _run_random_action(self):
        [action] = self.random.choices(self._actions, self._action_weights)
        if action.process is None:
            action.function()
        elif not action.process.is_busy:
            action.process.run_action(action.function)

    def _run_worker_step(self):
        if (worker := self.random.choice(self.workers)).is_runnable:
            worker.run_action(worker.run_step)

    def _run_worker_maintenance(self):
        if (worker := self.random.choice(self.workers)).is_runnable:
            worker.run_action(worker.run_maintenance)

    def _advance_clock(self):
        self.clock.advance_time(self.random.randint(1, LEASE_MS // 4))
        for worker in self.workers:
            if worker.is_runnable:
                worker.renew_leases()

    def _inject_clock_jump(self):
        self.counts["clock jump"] += 1
        self.clock.advance_time(self.random.choice((-MAX_CLOCK_SETBACK_MS, LEASE_MS + 1, 3 * LEASE_MS)))

    def _delete_and_rebuild_schedule(self):
        database = get_store(self.ledger).database
        if not self._interleaving_depth:
            self.counts["lost schedule"] += 1
            database.execute_write("DELETE FROM sendbook_schedule")
            self.ledger.rebuild("schedule")

    def _start_or_end_sink_fault(self):
        recent = self.application.notifications[-self.scale.batch_size :]
        self.sink.faults = [] if self.sink.faults or not recent else [choose_sink_fault(self.random, recent)]
