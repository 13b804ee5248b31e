"""A simulated worker: the real Dispatcher, with the event loop and the heartbeat replaced by seeded steps."""

from collections import Counter
from contextlib import nullcontext, suppress
from typing import NamedTuple, override

from sendbook import StoreUnavailable
from sendbook.commands.dispatch.dispatcher import Capacity
from sendbook.commands.dispatch.record_results import AttemptResult
from sendbook.worker.slots import ChannelSlots
from sendbook.worker.tuning import WorkerTuning
from tests.simulation.history import ObservedCrash, ObservedRenewal
from tests.simulation.process import Crash, Process
from tests.simulation.settings import CHANNELS, LEASE_MS
from tests.simulation.sink import PoisonCrash, Response
from tests.support.internals import build_maintenance_tasks, create_dispatcher, get_store


class _SlowAttempt(NamedTuple):
    ends_at_ms: int
    result: AttemptResult


class Worker(Process):
    def __init__(self, simulation):
        super().__init__(simulation)
        self._stalled_until_ms = 0
        self._slot_counts = {channel: self.scale.get_slot_count(channel) for channel in CHANNELS}
        self.reset_state()

    @override
    def reset_state(self):
        self._dispatcher = create_dispatcher(self.ledger)
        self._unsent_claims, self._results = [], []
        self._slow_attempts = []
        self._slots = {
            channel: ChannelSlots(self._dispatcher.policies[channel], WorkerTuning(), slot_count)
            for channel, slot_count in self._slot_counts.items()
        }

    @property
    def is_runnable(self):
        return not self.is_busy and self.simulation.clock.max_ms >= self._stalled_until_ms

    def run_until_idle(self):
        while self.run_step():
            pass

    def run_step(self):
        """Run a dispatch cycle and send its claims. Return True if another step may find work immediately."""
        self._collect_slow_results()
        progressed = self._run_dispatch_cycle()
        if self._inject_stall():
            return True
        self._send_claims()
        if self._results and self.simulation.should_inject_fault("crash after sending", 0.03):
            raise Crash
        self._inject_stall()
        return progressed or bool(self._results)

    def renew_leases(self):
        if claims := self._list_claims():
            renewed_claims = self._dispatcher.renew_leases(claims)
            renewal = ObservedRenewal(self.simulation.get_head_position(), self.simulation.clock.now_ms + LEASE_MS)
            self.history.record_renewals(renewed_claims, renewal)

    def release_deferred_leases(self):
        self._dispatcher.release_deferred_leases()

    def record_heartbeat(self):
        now_ms, registry = self.simulation.clock.now_ms, get_store(self.ledger).worker_registry
        registry.record_heartbeat(self._dispatcher.owner, list(CHANNELS), now_ms, now_ms + LEASE_MS)

    def run_maintenance(self):
        self.record_heartbeat()
        for task in build_maintenance_tasks(self.ledger):
            if task.name in ("inbox", "views"):
                with suppress(StoreUnavailable):
                    task.run_once()

    def _list_active_claims(self):
        return [*self._unsent_claims, *(attempt.result.claim for attempt in self._slow_attempts)]

    def _list_claims(self):
        return [*self._list_active_claims(), *(result.claim for result in self._results)]

    def _inject_stall(self):
        """Stall at random while holding leases, and return whether it happened."""
        if not ((self._unsent_claims or self._results) and self.simulation.should_inject_fault("stall", 0.04)):
            return False
        self._stalled_until_ms = self.simulation.clock.max_ms + round(LEASE_MS * self.random.uniform(0.5, 4))
        return True

    def _collect_slow_results(self):
        """Finish the sends whose latency has passed, and let the others move to the slow pool."""
        now_ms, attempts = self.simulation.clock.max_ms, self._slow_attempts
        self._slow_attempts = [attempt for attempt in attempts if attempt.ends_at_ms > now_ms]
        for ends_at_ms, result in attempts:
            slots = self._slots[result.claim.message.channel]
            if ends_at_ms <= now_ms:
                slots.overflow_count -= result.claim.has_overflowed
                self._results.append(result)
            else:
                slots.move_to_slow_pool(result.claim, now_ms - result.claim.message.started_at_ms)

    def _run_dispatch_cycle(self):
        results, active_claims = self._results, self._list_active_claims()
        used_slots = Counter(claim.message.channel for claim in active_claims if not claim.is_in_slow_pool)
        free_slots = {channel: count - used_slots[channel] for channel, count in self._slot_counts.items()}
        capacity = Capacity(free_slots, active_claims, slow_pool_units=self._slot_counts, can_defer_resends=True)
        evidence = [(claim.message, outcome) for claim, outcome, _ in results if _is_suppression_evidence(outcome)]
        head_before = self.simulation.get_head_position()
        with self._observe_call("report", evidence=evidence) if evidence else nullcontext():
            cycle = self._dispatcher.run_dispatch_cycle(results, capacity)
            # On SQLite, results are committed only at the end of the cycle.
            if results:
                self.inject_faults_after_commit()
        self.history.record_results(results)
        self.history.record_claims(cycle.claims, head_before)
        self.simulation.claimed_channels.update(claim.message.channel for claim in cycle.claims)
        self._results = []
        self._unsent_claims += cycle.claims
        return cycle.progressed or bool(results)

    def _send_claims(self):
        sink, clock, delayed_claims = self.simulation.sink, self.simulation.clock, []
        head_position = self.simulation.get_head_position()
        for claim in self._unsent_claims:
            if self.random.random() < sink.failure_rate / 2:
                delayed_claims.append(claim)
                continue
            can_be_prefetched = self._dispatcher.policies[claim.message.channel].tolerates_repeats
            if can_be_prefetched and self.simulation.should_inject_fault("released claim", 0.06):
                claim.is_released = True
                self.history.remove_claim(claim)
                self._results.append(AttemptResult(claim, None, 0))
                continue
            outcome, latency_ms = self._call_sink(claim, head_position)
            result = AttemptResult(claim, outcome, max(0, clock.now_ms - claim.message.started_at_ms) + latency_ms)
            if latency_ms:
                self._slow_attempts.append(_SlowAttempt(clock.max_ms + latency_ms, result))
            else:
                self._results.append(result)
        self._unsent_claims = delayed_claims

    def _call_sink(self, claim, head_position):
        if claim.is_lookup:
            return Response(self.simulation.sink.handle_lookup(claim.message))
        try:
            return self.simulation.sink.handle_send(claim.message, head_position)
        except PoisonCrash:
            self.simulation.counts["crash by a poison message"] += 1
            lost_ids = {lost.message.id for lost in self._list_claims() if not lost.is_lookup} - {claim.message.id}
            self.history.poison_crashes.append(ObservedCrash(claim.message.key, head_position, sorted(lost_ids)))
            raise


def _is_suppression_evidence(outcome):
    return outcome is not None and outcome.kind in ("invalid-address", "opted-out")
