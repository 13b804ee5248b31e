"""Runs dispatch cycles for one lease owner. A cycle records results and starts new attempts in one commit."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.dispatch.circuit_breaker import FlowControlCache, open_breaker
from sendbook.commands.dispatch.claim import Claim
from sendbook.commands.dispatch.crash_isolation import CrashIsolation, IsolationPlan
from sendbook.commands.dispatch.failure_counter import ConsecutiveFailureCounter, TrippedBreaker
from sendbook.commands.dispatch.lease_allocator import LeaseAllocator
from sendbook.commands.dispatch.overdue import process_overdue_delivery
from sendbook.commands.dispatch.parked_partitions import list_destinations_to_wake, wake_partitions
from sendbook.commands.dispatch.record_results import AttemptResult, record_results
from sendbook.commands.dispatch.start_attempts import AttemptStarter, LeasedRows
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS, PendingCommit, UnitOfWork, run_command
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.errors import StoreError
from sendbook.ledger.store.store import Store

MAX_BYTES_IN_FLIGHT = 48 * 1024 * 1024
_SCAN_INTERVAL_AFTER_RESULTS_MS = 20
_SCAN_INTERVAL_AFTER_NOTIFY_MS = 300


@dataclass
class Capacity:
    """The work that the caller can accept."""

    free_slots: Mapping[str, int]
    """The number of claims to acquire for each channel. A worker includes its prefetch."""
    active_claims: Collection[Claim] = ()
    """The caller's claims that have no result yet."""
    can_reap_leases: Callable[[], bool] = lambda: True
    """Returns False if the cycle must not acquire overdue rows, such as the expired leases of other owners."""
    was_notified: bool = False
    """True if a notification of new work prompted this cycle."""
    slow_pool_units: Mapping[str, int] = frozendict()
    """The unit of each channel's slow pool. Without one, the channel's destinations need not earn their slots."""
    can_defer_resends: bool = False
    """True if the caller keeps running cycles, and calls `release_deferred_leases` when it stops."""


@dataclass
class DispatchResult:
    claims: list[Claim] = field(default_factory=list)
    progressed: bool = False
    """True if an immediate next cycle may find more work."""
    next_permit_at_ms: int | None = None
    """The time in milliseconds of the next permit, if the cycle consulted a rate limit."""


class _Leases(NamedTuple):
    """The schedule rows that a cycle has leased."""

    overdue: list[int]
    ready: LeasedRows
    has_moved_rows: bool
    """True if the cycle has promoted, parked or woken any rows."""
    next_permit_at_ms: int | None


@dataclass
class _Cycle:
    """The state of one cycle that survives a version conflict."""

    results: Sequence[AttemptResult]
    capacity: Capacity | None
    breakers_to_open: list[TrippedBreaker]
    leases: _Leases | None = None


class Dispatcher:
    def __init__(self, store: Store, policies: ChannelPolicies, lease_ms: int, public_url: str | None = None) -> None:
        self.store = store
        self.policies = policies
        self.lease_ms = lease_ms
        self.owner = store.random.getrandbits(62) + 1
        self._flow_control = FlowControlCache()
        self._crash_isolation = CrashIsolation(policies, store.rate_limiter, lease_ms)
        self._lease_allocator = LeaseAllocator(store, policies, self.owner, self._flow_control)
        self._attempt_starter = AttemptStarter(policies, self.owner, public_url, self._crash_isolation)
        self._failure_counter = ConsecutiveFailureCounter(policies)
        self._last_scan_at_ms = 0

    def run_dispatch_cycle(self, results: Sequence[AttemptResult], capacity: Capacity | None) -> DispatchResult:
        """Record `results`, and claim work for `capacity` unless it is None.

        If this raises, nothing was claimed, and the same `results` can be passed again.
        """
        cycle = _Cycle(results, capacity, self._failure_counter.observe_results(results))
        # An idle poll has nothing to write, and must not take SQLite's write lock.
        with self.store.database.group_statements() if results else nullcontext():
            pending_commit = PendingCommit(self.store, partial(self._run_steps, cycle))
            dispatch_result = pending_commit.commit()
        unit_of_work = pending_commit.unit_of_work
        self._flow_control.commit_run(unit_of_work)
        if cycle.leases:
            self._crash_isolation.commit_plan(cycle.leases.ready.isolation_plan, cycle.leases.ready.first_positions)
        dispatch_result.progressed |= self._wake_destinations(unit_of_work)
        unit_of_work.cache_append()
        return dispatch_result

    def renew_leases(self, claims: Collection[Claim]) -> list[Claim]:
        """Extend and return the claims that still hold their leases. They may come from another dispatcher."""
        until_ms = self.store.database.get_time_ms() + self.lease_ms
        renewed: dict[int, set[int]] = {}
        for owner in {claim.owner for claim in claims}:
            positions = [claim.first_position for claim in claims if claim.owner == owner]
            renewed[owner] = set(self.store.schedule.renew_leases(positions, owner, until_ms))
        return [claim for claim in claims if claim.first_position in renewed[claim.owner]]

    def release_deferred_leases(self) -> None:
        """Return the resends that are waiting for their turn to the schedule, for other workers."""

        def release_leases(unit_of_work: UnitOfWork) -> None:
            positions = self.store.schedule.filter_owned(self._crash_isolation.deferred, self.owner)
            unit_of_work.write_set.expected_leases |= dict.fromkeys(positions, self.owner)
            for delivery in unit_of_work.load_deliveries_at(positions):
                unit_of_work.release_lease(delivery)

        if self._crash_isolation.deferred:
            run_command(self.store, release_leases)
            self._crash_isolation.deferred.clear()

    def _run_steps(self, cycle: _Cycle, unit_of_work: UnitOfWork) -> DispatchResult:
        """Decide on the events of `cycle`. This runs again after each version conflict."""
        self._flow_control.begin_run(unit_of_work)
        self._record_results(unit_of_work, cycle)
        if cycle.capacity is None:
            return DispatchResult()
        cycle.leases = self._acquire_leases(unit_of_work, cycle, cycle.capacity)
        return self._start_attempts(unit_of_work, cycle.leases, cycle.capacity)

    def _record_results(self, unit_of_work: UnitOfWork, cycle: _Cycle) -> None:
        record_results(unit_of_work, self.policies, cycle.results)
        for channel, destination, tenant in cycle.breakers_to_open:
            open_breaker(unit_of_work, channel, destination, tenant, self.policies[channel].breaker_cooldown_ms)

    def _acquire_leases(self, unit_of_work: UnitOfWork, cycle: _Cycle, capacity: Capacity) -> _Leases:
        """Lease overdue rows, and ready rows for the free slots."""
        filter_owned = partial(self.store.schedule.filter_owned, owner=self.owner)
        if leases := cycle.leases:
            # A conflict does not undo the leases of the previous run, but it may mean that some were lost.
            ready = leases.ready._replace(first_positions=filter_owned(leases.ready.first_positions))
            return leases._replace(overdue=filter_owned(leases.overdue), ready=ready)
        now_ms, active_claims = unit_of_work.now_ms, capacity.active_claims
        moved_count, overdue = self._scan_schedule(now_ms, cycle.results, capacity)
        for result in cycle.results if capacity.slow_pool_units else ():
            if result.claim.destination:
                self._lease_allocator.histories[result.claim.message.channel].observe_result(result, now_ms)
        plan = self._crash_isolation.plan_cycle(capacity.free_slots, active_claims, now_ms)
        allocation = self._lease_allocator.acquire_leases(
            unit_of_work, plan.free_slots, active_claims, capacity.slow_pool_units, now_ms + self.lease_ms
        )
        ready = LeasedRows(allocation.first_positions, allocation.slot_kinds, plan)
        if plan.resumed:
            # Their leases may be about to end, and the attempts need a whole one.
            resumed = self.store.schedule.renew_leases(filter_owned(plan.resumed), self.owner, now_ms + self.lease_ms)
            allocation.first_positions[:] = sorted({*resumed, *allocation.first_positions})
            allocation.slot_kinds |= {at: kind for at in resumed if (kind := plan.resumed[at].slot_kind)}
        if ready.first_positions and not cycle.results:
            unit_of_work.refresh_time()  # Leasing may have blocked for a long time on SQLite's write lock.
        next_permit_at_ms = min(filter(None, (allocation.next_permit_at_ms, plan.next_permit_at_ms)), default=None)
        return _Leases(overdue, ready, bool(moved_count or allocation.has_parked_rows), next_permit_at_ms)

    def _start_attempts(self, unit_of_work: UnitOfWork, leases: _Leases, capacity: Capacity) -> DispatchResult:
        """Process the overdue deliveries, and start attempts on the ready ones."""
        ready, plan = leases.ready, leases.ready.isolation_plan
        unit_of_work.write_set.expected_leases |= dict.fromkeys((*leases.overdue, *ready.first_positions), self.owner)
        initial_event_count = len(unit_of_work.pending_events)
        for delivery in unit_of_work.load_deliveries_at(leases.overdue):
            process_overdue_delivery(unit_of_work, self.policies, delivery)
        claims = self._attempt_starter.start_attempts(unit_of_work, ready, capacity.active_claims, MAX_BYTES_IN_FLIGHT)
        if plan.deferred:
            _retain_deferred_leases(unit_of_work, plan, capacity)
        has_new_events = len(unit_of_work.pending_events) > initial_event_count
        progressed = bool(claims or leases.has_moved_rows or leases.overdue or has_new_events or plan.deferred)
        # A resumed resend that did not start has left its turn to the next one.
        return DispatchResult(claims, progressed or bool(plan.resumed), leases.next_permit_at_ms)

    def _scan_schedule(
        self, now_ms: int, results: Sequence[AttemptResult], capacity: Capacity
    ) -> tuple[int, list[int]]:
        """Make due rows ready, and lease the rows that are past their deadline or their lease.

        Return the number of promoted rows and woken partitions, and the leased rows.
        """
        # Another cycle always follows one with results or new work, so these scan at most once per `interval_ms`.
        if results:
            interval_ms = _SCAN_INTERVAL_AFTER_RESULTS_MS
        else:
            interval_ms = _SCAN_INTERVAL_AFTER_NOTIFY_MS if capacity.was_notified else 0
        if 0 <= now_ms - self._last_scan_at_ms < interval_ms:
            return 0, []
        schedule, until_ms = self.store.schedule, now_ms + self.lease_ms
        moved_count, overdue, has_parked_partitions = schedule.promote_due_rows(now_ms, 2 * MAX_BATCH_ITEMS)
        self._last_scan_at_ms = now_ms
        if has_parked_partitions:
            moved_count += wake_partitions(self.store, self.policies, now_ms)
        if not overdue:
            return moved_count, []
        owned = {claim.first_position for claim in capacity.active_claims}
        owned |= {result.claim.first_position for result in results}
        schedule.renew_leases(owned.intersection(overdue), self.owner, until_ms)
        foreign = [position for position in overdue if position not in owned] if capacity.can_reap_leases() else []
        return moved_count, schedule.acquire_overdue_rows(foreign, now_ms, self.owner, until_ms)

    def _wake_destinations(self, unit_of_work: UnitOfWork) -> bool:
        """Wake the parked rows of each breaker that has closed, or whose probe is due but ended without an attempt."""
        destinations = list_destinations_to_wake(unit_of_work)
        # The claims are committed, so this must not raise. The rows also wake at the time of the next probe.
        with suppress(StoreError):
            for destination in destinations:
                self.store.schedule.parking.wake_destination(destination)
                self._last_scan_at_ms = 0
        return bool(destinations)


def _retain_deferred_leases(unit_of_work: UnitOfWork, plan: IsolationPlan, capacity: Capacity) -> None:
    """Keep the lease of each deferred resend, and remove the others from `plan`."""
    versions = unit_of_work.write_set.expected_versions
    for delivery in unit_of_work.list_tracked(Delivery):
        if delivery.first_position in plan.deferred:
            # The row of a delivery with new events must be rewritten, which ends its lease.
            if capacity.can_defer_resends and delivery.version == versions[delivery.first_position]:
                unit_of_work.retain_lease(delivery)
            else:
                del plan.deferred[delivery.first_position]
