"""Step 2 of the dispatch cycle: chooses the ready deliveries for a worker's free slots, and leases them.

Higher priorities go first, except for a tenth of the starts while other tenants wait. Within a priority, slots go to
the tenants with the fewest attempts in flight, and then likewise to their destinations. Ties are served round-robin.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.dispatch.channel_scan import Candidate, ChannelCursor, ChannelScan, KeyPager
from sendbook.commands.dispatch.circuit_breaker import (
    FlowControlCache,
    get_attempt_limits,
    get_probe_count,
    load_flow_control,
)
from sendbook.commands.dispatch.claim import Claim, SlotKind
from sendbook.commands.dispatch.destination_slots import DestinationHistory, SlotBudget
from sendbook.commands.dispatch.parked_partitions import get_next_wake_time, park_partitions
from sendbook.commands.dispatch.probes import ProbeSelector, select_other_recipient
from sendbook.commands.unit_of_work import UnitOfWork
from sendbook.ledger.domain import events as ev
from sendbook.ledger.store.schedule import QueuePartition
from sendbook.ledger.store.store import Store

# The part of a channel's rate limit that the probes of its destinations may use.
_PROBE_RATE_FRACTION = 0.1
# The turns continue across the workers that one Ledger runs, so that repeated short drains are fair too.
_CURSORS_BY_STORE = WeakKeyDictionary[Store, defaultdict[str, ChannelCursor]]()

_parse_key = QueuePartition.parse_key


@dataclass(slots=True)
class Allocation:
    first_positions: list[int] = field(default_factory=list)
    """The leased rows."""
    slot_kinds: dict[int, SlotKind] = field(default_factory=dict)
    """The leased rows that do not get a regular slot."""
    next_permit_at_ms: int | None = None
    """The time of the earliest next permit among the rate limits that were consulted."""
    has_parked_rows: bool = False


class LeaseAllocator:
    """Holds what one lease owner keeps between cycles."""

    def __init__(self, store: Store, policies: ChannelPolicies, owner: int, flow_control: FlowControlCache) -> None:
        self.policies = policies
        self.owner = owner
        self.flow_control = flow_control
        self.histories = {channel: DestinationHistory(policy) for channel, policy in policies.items()}
        self.probe_selector = ProbeSelector()
        self._cursors = _CURSORS_BY_STORE.setdefault(store, defaultdict(ChannelCursor))

    def acquire_leases(
        self,
        unit_of_work: UnitOfWork,
        free_slots: Mapping[str, int],
        active_claims: Collection[Claim],
        slow_pool_units: Mapping[str, int],
        until_ms: int,
    ) -> Allocation:
        """Lease up to `free_slots[channel]` rows of each channel."""
        destination_claims = defaultdict(list)
        for claim in active_claims:
            if claim.destination:
                destination_claims[claim.message.channel].append(claim)
        scans = {}
        for channel, slot_count in free_slots.items():
            if slot_count > 0:
                budget = SlotBudget(self.histories[channel], slow_pool_units.get(channel), destination_claims[channel])
                scans[channel] = ChannelScan(channel, self._cursors[channel], slot_count, budget)
        return _AllocationRun(self, unit_of_work, scans, active_claims, until_ms).lease_rows()


class _AllocationRun:
    """Each step serves all channels together, so the number of queries does not grow with the channels."""

    def __init__(
        self,
        allocator: LeaseAllocator,
        unit_of_work: UnitOfWork,
        scans: dict[str, ChannelScan],
        active_claims: Collection[Claim],
        until_ms: int,
    ) -> None:
        self._allocator = allocator
        self._unit_of_work = unit_of_work
        self._store = unit_of_work.store
        self._scans = scans
        self._until_ms = until_ms
        self._allocation = Allocation()
        self._partition_loads = Counter(claim.partition_key for claim in active_claims)
        # Tenants share the regular slots, so sends in the slow pool do not count against them.
        self._queue_loads = Counter[str]()
        for key, load in self._partition_loads.items():
            self._queue_loads[_parse_key(key).queue_key] += load
        slow_claims = [claim for claim in active_claims if claim.destination and claim.is_in_slow_pool]
        self._queue_loads.subtract(_parse_key(claim.partition_key).queue_key for claim in slow_claims)
        self._probed: set[tuple[str, str]] = set()
        self._paced_permits: dict[tuple[int, int], int] = {}
        self._wake_times_ms: dict[str, int] = {}

    def lease_rows(self) -> Allocation:
        scans = list(self._scans.values())
        while scans:
            keys = self._list_queues([(scan, scan.queue_pager) for scan in scans if scan.needs_queue_page])
            keys += self._list_queues(
                [(s, s.reserve_pager) for s in scans if s.needs_reserve_page() and s.reserve_pager]
            )
            self._add_candidates(keys + self._list_partitions(scans))
            for scan in scans:
                scan.drop_exhausted_queues()
            self._lease_shares([scan for scan in scans if scan.free_slots > 0 and scan.is_ready])
            scans = [scan for scan in scans if not scan.is_finished]
        # After a stall, another worker may have reaped a row that a later step then leased again.
        self._allocation.first_positions = list(dict.fromkeys(self._allocation.first_positions))
        if self._wake_times_ms:
            park_partitions(self._store, self._wake_times_ms)
            self._allocation.has_parked_rows = True
        return self._allocation

    # Listing

    def _list_queues(self, pagers: list[tuple[ChannelScan, KeyPager]]) -> list[str]:
        """List the next page of queues for each pager, and return the partition keys that this reveals."""
        pagers = [(scan, pager) for scan, pager in pagers if scan.free_slots > 0]
        pages = defaultdict(list)
        for entry in self._store.schedule.list_ready_queues([pager.get_next_range() for _, pager in pagers]):
            pages[entry[0].partition(" ")[0]].append(entry)
        load_flow_control(self._unit_of_work, dict.fromkeys(pages, ()))
        partition_keys = []
        for scan, pager in pagers:
            if page := pages.get(scan.channel, []):
                limit = get_attempt_limits(self._unit_of_work, scan.channel, ())[""]
                scan.free_slots, scan.is_probing = min(scan.free_slots, limit), limit == 1
            if scan.free_slots > 0:
                partition_keys += scan.add_queue_page(pager, page)
        return partition_keys

    def _list_partitions(self, scans: list[ChannelScan]) -> list[str]:
        pagers = {
            queue.first_partition.queue_key: (scan, queue.pager)
            for scan in scans
            for queue in scan.list_unpaged_queues()
            if queue.pager and scan.free_slots > 0
        }
        keys = self._store.schedule.list_ready_partitions([pager.get_next_range() for _, pager in pagers.values()])
        pages = defaultdict(list)
        for key in keys:
            pages[_parse_key(key).queue_key].append(key)
        for queue_key, (scan, pager) in pagers.items():
            scan.advance_partition_pager(queue_key, pager, pages[queue_key])
        return keys

    def _add_candidates(self, keys: list[str]) -> None:
        """Offer the partitions at `keys` to their scans, except those that a breaker or a lack of slots holds."""
        keys_by_destination = defaultdict(list)
        for key in keys:
            partition = _parse_key(key)
            if partition.destination:
                keys_by_destination[partition.channel, partition.destination].append(key)
            else:
                self._scans[partition.channel].add_candidate(key, Candidate(partition))
        if not keys_by_destination:
            return
        open_breakers = self._allocator.flow_control.read_open_breakers(self._unit_of_work, keys_by_destination)
        probe_keys = {}
        for breaker, destination_keys in keys_by_destination.items():
            if breaker not in open_breakers:
                for key in destination_keys:
                    self._add_candidate(key, None)
            elif self._admit_probe(open_breakers[breaker], destination_keys):
                probe_keys[breaker] = destination_keys
        for row in self._allocator.probe_selector.select_rows(self._store.schedule, probe_keys):
            self._add_candidate(row.partition_key, row.first_position)

    def _add_candidate(self, key: str, probe_position: int | None) -> None:
        partition = _parse_key(key)
        scan = self._scans[partition.channel]
        slot_kind = scan.budget.select_slot_kind(partition.destination, probe_position is not None)
        if scan.budget.compute_limit(partition, slot_kind) > 0:
            scan.add_candidate(key, Candidate(partition, slot_kind, probe_position))

    def _admit_probe(self, breaker: ev.OpenBreakerEvent, keys: list[str]) -> bool:
        """Return True if the open `breaker` may be probed now. If it has to wait, park the partitions at `keys`."""
        channel, now_ms, policies = breaker.channel, self._unit_of_work.now_ms, self._allocator.policies
        if (channel, breaker.destination) in self._probed:
            return False
        wake_at_ms = get_next_wake_time(breaker, policies, now_ms)
        if breaker.probe_at <= now_ms:
            budget, rate_limit = self._scans[channel].budget, policies[channel].rate_limit
            has_slot = budget.compute_limit(_parse_key(keys[0]), budget.select_slot_kind(breaker.destination, True)) > 0
            acquire_permits = self._store.rate_limiter.acquire_probe_permits
            if has_slot and (not rate_limit or acquire_permits(channel, rate_limit * _PROBE_RATE_FRACTION, 1, now_ms)):
                self._probed.add((channel, breaker.destination))
                return True
            # The jitter spreads the probes that wait, so that each free slot soon finds one.
            wake_at_ms = self._store.random.randint(now_ms + 1, wake_at_ms)
        self._wake_times_ms |= dict.fromkeys(keys, wake_at_ms)
        return False

    # Leasing

    def _lease_shares(self, scans: list[ChannelScan]) -> None:
        quotas_by_scan = {scan: self._reserve_quotas(scan) for scan in scans}
        leased = self._lease_quotas(quotas_by_scan)
        for scan, quotas in quotas_by_scan.items():
            for key, quota in quotas.items():
                self._record_lease(scan, key, quota, leased.get(key, []))
            scan.record_leases({key: len(leased[key]) for key in quotas if key in leased})
            scan.drop_exhausted_queues()

    def _reserve_quotas(self, scan: ChannelScan) -> dict[str, int]:
        """Return the number of rows to lease from each partition, and deduct them from the destinations' slots."""
        rate_limit = self._allocator.policies[scan.channel].rate_limit
        if rate_limit and scan.next_permit_at_ms is None:
            scan.free_slots, scan.next_permit_at_ms = self._store.rate_limiter.acquire_permits(
                scan.channel, rate_limit, scan.free_slots, self._unit_of_work.now_ms
            )
            self._record_permit_time(scan.next_permit_at_ms)
        if scan.is_probing and scan.free_slots:
            shares = self._select_channel_probe(scan)
        else:
            shares = scan.compute_shares(self._queue_loads, self._partition_loads)
        quotas = {}
        for key, share in shares.items():
            candidate = scan.get_candidate(key)
            partition, quota = candidate.partition, share if candidate.probe_position is None else 1
            if partition.destination:
                quota = min(quota, scan.budget.compute_limit(partition, candidate.slot_kind))
            if partition.pace and quota > 0:
                quota = self._acquire_paced_permits(partition.pace, quota, scan.free_slots)
            if quota <= 0:
                scan.remove_candidate(key)
                continue
            quotas[key] = quota
            if partition.destination:
                scan.budget.reserve_slots(partition, candidate.slot_kind, quota)
        return quotas

    def _select_channel_probe(self, scan: ChannelScan) -> dict[str, int]:
        keys = scan.list_candidate_keys()
        rows = self._allocator.probe_selector.select_rows(self._store.schedule, {(scan.channel, ""): keys})
        if not rows:
            return dict.fromkeys(keys[:1], 1)  # Another worker has leased the rows, which this lease will find out.
        row = select_other_recipient(self._store, rows[0], keys, get_probe_count(self._unit_of_work, scan.channel))
        scan.get_candidate(row.partition_key).probe_position = row.first_position
        return {row.partition_key: 1}

    def _acquire_paced_permits(self, pace: tuple[int, int], requested_count: int, slot_count: int) -> int:
        if pace not in self._paced_permits:
            self._paced_permits[pace], next_permit_at_ms = self._store.rate_limiter.acquire_paced_permits(
                pace, slot_count, self._unit_of_work.now_ms
            )
            self._record_permit_time(next_permit_at_ms)
        granted_count = min(requested_count, self._paced_permits[pace])
        self._paced_permits[pace] -= granted_count
        return granted_count

    def _record_permit_time(self, time_ms: int) -> None:
        self._allocation.next_permit_at_ms = min(time_ms, self._allocation.next_permit_at_ms or time_ms)

    def _lease_quotas(self, quotas_by_scan: Mapping[ChannelScan, dict[str, int]]) -> dict[str, list[int]]:
        quotas, probe_keys = {}, {}
        for scan, scan_quotas in quotas_by_scan.items():
            for key, quota in scan_quotas.items():
                if (position := scan.get_candidate(key).probe_position) is None:
                    quotas[key] = quota
                else:
                    probe_keys[position] = key
        schedule, owner = self._store.schedule, self._allocator.owner
        leased = schedule.acquire_leases(quotas, owner, self._until_ms) if quotas else {}
        if probe_keys:
            leased |= {probe_keys[at]: [at] for at in schedule.acquire_ready_rows(probe_keys, owner, self._until_ms)}
        return leased

    def _record_lease(self, scan: ChannelScan, key: str, quota: int, positions: list[int]) -> None:
        candidate, unused_count = scan.get_candidate(key), quota - len(positions)
        partition = candidate.partition
        self._allocation.first_positions += positions
        self._partition_loads[key] += len(positions)
        self._queue_loads[partition.queue_key] += len(positions)
        if candidate.slot_kind:
            self._allocation.slot_kinds |= dict.fromkeys(positions, candidate.slot_kind)
        if partition.destination:
            scan.budget.reserve_slots(partition, candidate.slot_kind, -unused_count)
        if partition.pace:
            self._paced_permits[partition.pace] += unused_count
        if unused_count or candidate.probe_position is not None:
            scan.remove_candidate(key)
