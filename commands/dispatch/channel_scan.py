"""One channel's progress through its ready queues and partitions during one allocation.

Both are listed a page at a time from a round-robin cursor, so a cycle's cost does not grow with the backlog.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from sendbook.commands.dispatch.claim import SlotKind
from sendbook.commands.dispatch.destination_slots import SlotBudget
from sendbook.commands.dispatch.fair_shares import PriorityReserve, allocate_fair_shares, rotate_keys
from sendbook.ledger.domain.identity import get_host_digest
from sendbook.ledger.store.schedule import QueuePartition, get_partition_bounds, get_queue_bounds, get_upper_bound

_MIN_QUEUE_PAGE_SIZE = 32
_MIN_PARTITION_PAGE_SIZE = 8
_MAX_PAGE_SIZE = 1024
_MAX_PARTITION_CURSORS = 10_000

_parse_key = QueuePartition.parse_key


@dataclass(slots=True)
class ChannelCursor:
    """One channel's round-robin positions, which are kept between cycles."""

    queue_keys: dict[str, str] = field(default_factory=dict)
    """The last queue served at each rank."""
    partition_keys: dict[str, str] = field(default_factory=dict)
    """The last partition served in each queue that has several."""
    paginated_queue_keys: set[str] = field(default_factory=set)
    """The queues that have too many partitions to list in every cycle."""
    reserved_queue_key: str = ""
    paginated_rank: str | None = None
    """The rank at which the channel has too many queues to list in every cycle."""
    reserve: PriorityReserve = field(default_factory=PriorityReserve)

    def set_partition_key(self, queue_key: str, partition_key: str) -> None:
        if len(self.partition_keys) >= _MAX_PARTITION_CURSORS:
            self.partition_keys.clear()
            self.paginated_queue_keys.clear()
        self.partition_keys[queue_key] = partition_key


@dataclass(slots=True)
class KeyPager:
    """The exclusive (after, before) ranges of keys that are still to be listed, in order."""

    ranges: list[tuple[str, str]]
    page_size: int
    listed_count: int = 0
    is_wrapping: bool = False
    """True if the last page was cut short by the end of the keys. Served alone, its few keys would get all slots."""

    def get_next_range(self) -> tuple[str, str, int]:
        return (*self.ranges[0], self.page_size)

    def advance_range(self, key_count: int, resume_after: str) -> bool:
        """Move past a page of `key_count` keys. Return True if it was full, so that its range continues."""
        after, before = self.ranges.pop(0)
        self.listed_count += key_count
        self.is_wrapping = key_count < self.page_size and bool(self.ranges) and self.ranges[0][0] < after
        if key_count < self.page_size:
            return False
        self.ranges.insert(0, (resume_after, before))
        self.page_size = min(4 * self.page_size, _MAX_PAGE_SIZE)
        return True


def _split_range(bounds: tuple[str, str], cursor_key: str) -> list[tuple[str, str]]:
    """Return the keys after `cursor_key`, and then those up to and including it."""
    after, before = bounds
    return [(cursor_key, before), (after, cursor_key + "\x01")] if after < cursor_key < before else [bounds]


@dataclass(slots=True)
class Candidate:
    """A partition whose rows may be leased."""

    partition: QueuePartition
    slot_kind: SlotKind | None = None
    probe_position: int | None = None
    """The one row to lease, if the destination's or the channel's breaker is open."""


@dataclass(slots=True)
class Queue:
    first_partition: QueuePartition
    pager: KeyPager | None
    """None if the queue has only one partition."""
    candidates: dict[str, Candidate] = field(default_factory=dict)

    @property
    def needs_page(self) -> bool:
        return self.pager is not None and bool(self.pager.ranges) and (self.pager.is_wrapping or not self.candidates)


class ChannelScan:
    def __init__(self, channel: str, cursor: ChannelCursor, free_slots: int, budget: SlotBudget) -> None:
        self.channel = channel
        self.cursor = cursor
        self.free_slots = free_slots
        self.budget = budget
        self.is_probing = False
        """True if the channel's own breaker is open, and its probe is due."""
        self.next_permit_at_ms: int | None = None
        """None until the scan has acquired its rate limit permits."""
        self.queue_pager = KeyPager(self._list_queue_ranges(), max(_MIN_QUEUE_PAGE_SIZE, free_slots // 2))
        self.reserve_pager: KeyPager | None = None
        self._seen_queues: dict[str, Queue] = {}
        # Queues that may still have ready rows. The second holds lower priorities that were listed out of order.
        self._queues: list[Queue] = []
        self._lower_queues: list[Queue] = []
        self._reserved_keys: set[str] | None = None

    @property
    def is_finished(self) -> bool:
        return self.free_slots <= 0 or not (self._queues or self.queue_pager.ranges)

    @property
    def is_ready(self) -> bool:
        """True if the scan has candidates, and needs no further page to choose among them."""
        return not (self.needs_queue_page or self.list_unpaged_queues() or self.needs_reserve_page())

    @property
    def needs_queue_page(self) -> bool:
        return not self._queues or self.queue_pager.is_wrapping

    def needs_reserve_page(self) -> bool:
        """Return True if tenants may be waiting at a lower priority, beyond the pages that have been listed."""
        if not (self._queues and self.queue_pager.ranges) or self._split_queues()[1]:
            return False
        if self.reserve_pager is None:
            _, rank_end = get_partition_bounds(f"{self.channel} {self._queues[0].first_partition.rank}")
            bounds = (rank_end, get_partition_bounds(self.channel)[1])
            cursor_key = get_upper_bound(self.cursor.reserved_queue_key)
            self.reserve_pager = KeyPager(_split_range(bounds, cursor_key), _MIN_QUEUE_PAGE_SIZE)
        return bool(self.reserve_pager.ranges)

    def list_unpaged_queues(self) -> list[Queue]:
        return [queue for queue in (*self._queues, *self._lower_queues) if queue.needs_page]

    def add_queue_page(self, pager: KeyPager, page: list[tuple[str, bool]]) -> list[str]:
        """Add the queues that `pager` has listed. Return the keys of the partitions that are known as a result."""
        last_partition = _parse_key(page[-1][0]) if page else None
        is_full = pager.advance_range(len(page), get_upper_bound(last_partition.queue_key) if last_partition else "")
        if pager is self.queue_pager and last_partition and is_full:
            if self._restart_at_cursor(last_partition.rank):
                page = [entry for entry in page if _parse_key(entry[0]).rank < last_partition.rank]
        elif pager is self.queue_pager and not pager.ranges and pager.listed_count < _MIN_QUEUE_PAGE_SIZE:
            self.cursor.paginated_rank = None
        partition_keys = []
        page_size = max(_MIN_PARTITION_PAGE_SIZE, 2 * self.free_slots // (len(page) or 1))
        for key, has_more in page:
            partition = _parse_key(key)
            if (queue := self._seen_queues.get(partition.queue_key)) is None:
                queue = self._seen_queues[partition.queue_key] = Queue(partition, None)
                if has_more:
                    queue.pager = KeyPager(self._list_partition_ranges(partition.queue_key), page_size)
                else:
                    partition_keys.append(key)
            (self._queues if pager is self.queue_pager else self._lower_queues).append(queue)
        return partition_keys

    def advance_partition_pager(self, queue_key: str, pager: KeyPager, page: list[str]) -> None:
        resume_after = page[-1] if page else ""
        if page and (last := _parse_key(page[-1])).destination and self.budget.is_host_exhausted(last):
            resume_after = get_upper_bound(queue_key + get_host_digest(last.destination))
        is_full = pager.advance_range(len(page), resume_after)
        if is_full:
            self.cursor.paginated_queue_keys.add(queue_key)
        elif not pager.ranges and pager.listed_count < _MIN_PARTITION_PAGE_SIZE:
            self.cursor.paginated_queue_keys.discard(queue_key)
        if is_full and pager.listed_count > _MAX_PAGE_SIZE:
            # Nearly all of these partitions are out of slots. The next cycle continues from here.
            pager.ranges.clear()
            self.cursor.set_partition_key(queue_key, resume_after)

    def add_candidate(self, key: str, candidate: Candidate) -> None:
        self._seen_queues[candidate.partition.queue_key].candidates[key] = candidate

    def remove_candidate(self, key: str) -> None:
        del self._seen_queues[_parse_key(key).queue_key].candidates[key]

    def get_candidate(self, key: str) -> Candidate:
        return self._seen_queues[_parse_key(key).queue_key].candidates[key]

    def list_candidate_keys(self) -> list[str]:
        return [key for queue in (*self._queues, *self._lower_queues) for key in queue.candidates]

    def drop_exhausted_queues(self) -> None:
        self._queues = [queue for queue in self._queues if queue.candidates or queue.needs_page]
        self._lower_queues = [queue for queue in self._lower_queues if queue.candidates or queue.needs_page]

    def compute_shares(self, queue_loads: Mapping[str, int], partition_loads: Mapping[str, int]) -> dict[str, int]:
        """Divide the free slots among the tenants, and each tenant's share among its partitions."""
        leading_keys, lower_keys = self._split_queues()
        self._reserved_keys = set(lower_keys) or None
        reserved_count = self.cursor.reserve.compute_reserved_count(self.free_slots) if lower_keys else 0
        last_key = self.cursor.queue_keys.get(self._queues[0].first_partition.rank, "")
        shares = allocate_fair_shares(
            self.free_slots - reserved_count, rotate_keys(leading_keys, last_key), queue_loads
        )
        if reserved_count:
            lower_keys = rotate_keys(lower_keys, self.cursor.reserved_queue_key)
            shares |= allocate_fair_shares(reserved_count, lower_keys, queue_loads)
        partition_shares: dict[str, int] = {}
        for queue_key, share in shares.items():
            keys = rotate_keys(self._seen_queues[queue_key].candidates, self.cursor.partition_keys.get(queue_key, ""))
            partition_shares |= allocate_fair_shares(share, keys, partition_loads)
        return partition_shares

    def record_leases(self, lease_counts: Mapping[str, int]) -> None:
        """Deduct the rows that were leased from each partition, in the order of the shares, and move the cursors."""
        counts_by_reserved = Counter[bool]()
        for key, lease_count in lease_counts.items():
            partition = _parse_key(key)
            is_reserved = partition.queue_key in (self._reserved_keys or ())
            counts_by_reserved[is_reserved] += lease_count
            if is_reserved:
                self.cursor.reserved_queue_key = partition.queue_key
            else:
                self.cursor.queue_keys[partition.rank] = partition.queue_key
            if self._seen_queues[partition.queue_key].pager:
                self.cursor.set_partition_key(partition.queue_key, key)
        self.free_slots -= counts_by_reserved.total()
        if self._reserved_keys:
            self.cursor.reserve.record_starts(counts_by_reserved[False], counts_by_reserved[True])
        elif counts_by_reserved.total():
            self.cursor.reserve.reset_count()

    def _split_queues(self) -> tuple[list[str], list[str]]:
        """Return the queue keys of the leading priority, and the highest queue of each other tenant."""
        leading_rank = self._queues[0].first_partition.rank
        by_tenant: dict[str, QueuePartition] = {}
        for queue in (*self._queues, *self._lower_queues):
            partition = queue.first_partition
            if partition.rank < by_tenant.setdefault(partition.tenant, partition).rank:
                by_tenant[partition.tenant] = partition
        return (
            [partition.queue_key for partition in by_tenant.values() if partition.rank <= leading_rank],
            [partition.queue_key for partition in by_tenant.values() if partition.rank > leading_rank],
        )

    def _list_queue_ranges(self) -> list[tuple[str, str]]:
        channel_start, channel_end = get_partition_bounds(self.channel)
        if (rank := self.cursor.paginated_rank) is None:
            return [(channel_start, channel_end)]
        rank_start, rank_end = get_partition_bounds(f"{self.channel} {rank}")
        cursor_key = get_upper_bound(self.cursor.queue_keys.get(rank, ""))
        return [(channel_start, rank_start), *_split_range((rank_start, rank_end), cursor_key), (rank_end, channel_end)]

    def _list_partition_ranges(self, queue_key: str) -> list[tuple[str, str]]:
        is_paginated = queue_key in self.cursor.paginated_queue_keys
        cursor_key = self.cursor.partition_keys.get(queue_key, "") if is_paginated else ""
        return _split_range(get_queue_bounds(queue_key), cursor_key)

    def _restart_at_cursor(self, rank: str) -> bool:
        """Handle a full page that ends at `rank`. Return True if that rank is listed again, from its cursor."""
        was_paginated, self.cursor.paginated_rank = self.cursor.paginated_rank == rank, rank
        if was_paginated or rank not in self.cursor.queue_keys:
            return False
        self.queue_pager.ranges = self._list_queue_ranges()[1:]
        return True
