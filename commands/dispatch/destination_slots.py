"""Limits the sends to each destination, so that slow ones cannot occupy the slots of those that answer.

A destination starts with one slot. Each answer earns it three more, and each failure halves them. Besides a channel's
regular slots, a worker has a slow pool for it, in three shares that are multiples of one unit:

- Sends that outlast their regular slot overflow into the first.
- Destinations that answer late or with errors start in the second, and those that keep timing out in the third.

An unknown destination is tried only while the first share could take it, so the regular slots never fill with them.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sendbook.commands.channel_policy import ChannelPolicy
from sendbook.commands.dispatch.claim import Claim, SlotKind
from sendbook.commands.dispatch.record_results import AttemptResult
from sendbook.ledger.domain.identity import get_host_digest
from sendbook.ledger.domain.outcome import resolve_party
from sendbook.ledger.store.schedule import QueuePartition

SLOW_SEND_MS = 1000
"""A send to a destination holds its regular slot for this long."""
TRIAL_SEND_MS = 50
"""The same for a host that has not answered yet."""
OVERFLOW_UNITS = 7
# Trials leave one unit of the overflow share to known destinations that turn slow.
_UNITS_BY_KIND = frozendict({SlotKind.TRIAL: OVERFLOW_UNITS - 1, SlotKind.SLOW: 2, SlotKind.UNRESPONSIVE: 1})
SLOW_POOL_UNITS = 1 + sum(_UNITS_BY_KIND.values())
# A tenant or a host may hold this many times the slots that are still free in a share, which leaves some for others.
_TENANT_RATIO, _HOST_RATIO = 15, 5
_SLOTS_PER_ANSWER = 3
_MAX_TRACKED_DESTINATIONS = 20_000


def get_destination_cap(policy: ChannelPolicy) -> int:
    """Return the most slots that a destination can earn. A quarter stays free for the others."""
    return policy.concurrency - policy.concurrency // 4


class _Record(NamedTuple):
    slot_count: int
    kind: SlotKind | None
    updated_at_ms: int


class DestinationHistory:
    """What one worker has seen of one channel's destinations. It forgets the least recently used."""

    def __init__(self, policy: ChannelPolicy) -> None:
        self.cap = get_destination_cap(policy)
        self.records: dict[str, _Record] = {}
        self.responsive_hosts: set[str] = set()
        self.proven_hosts: set[str] = set()
        """The hosts on which any destination has earned regular slots."""

    def observe_result(self, result: AttemptResult, now_ms: int) -> None:
        claim, outcome, duration_ms = result
        if outcome is None:
            return
        is_slow, party = duration_ms >= SLOW_SEND_MS, resolve_party(outcome.kind, outcome.party, True)
        record = self.records.pop(claim.destination, None)
        slot_count = record.slot_count if record else 1
        kind: SlotKind | None
        if party in ("destination", "channel"):
            slot_count = max(1, slot_count // 2)
            kind = SlotKind.UNRESPONSIVE if is_slow and slot_count == 1 else SlotKind.SLOW
        else:
            slot_count, kind = min(self.cap, slot_count + _SLOTS_PER_ANSWER), SlotKind.SLOW if is_slow else None
        if len(self.records) >= _MAX_TRACKED_DESTINATIONS:
            del self.records[next(iter(self.records))]
        self.records[claim.destination] = _Record(slot_count, kind, now_ms)
        if len(self.responsive_hosts) >= _MAX_TRACKED_DESTINATIONS:
            self.responsive_hosts.clear()
        host = get_host_digest(claim.destination)
        if kind is None:
            if len(self.proven_hosts) >= _MAX_TRACKED_DESTINATIONS:
                self.proven_hosts.clear()
            self.proven_hosts.add(host)
        (self.responsive_hosts.discard if is_slow else self.responsive_hosts.add)(host)


class SlotBudget:
    """The slots that one channel's destinations have left during one allocation.

    `unit` is the unit of the slow pool. If it is None, the caller manages its own slots, and only the cap applies.
    """

    def __init__(self, history: DestinationHistory, unit: int | None, active_claims: Iterable[Claim]) -> None:
        self._history = history
        self._unit = unit
        self._in_flight = Counter[str]()
        # By share, and by share and tenant or host.
        self._occupied = Counter[tuple[SlotKind, str, str]]()
        self._overflow_counts = Counter[str]()
        self._stalled: set[str] = set()
        for claim in active_claims:
            share = SlotKind.TRIAL if claim.has_overflowed else claim.slot_kind
            self._count_sends(share, claim.message.tenant or "", claim.destination, 1)
            if claim.has_overflowed:
                self._overflow_counts[claim.destination] += 1
                record = history.records.get(claim.destination)
                if record and record.updated_at_ms <= claim.message.started_at_ms:
                    self._stalled.add(claim.destination)

    def select_slot_kind(self, destination: str, is_probe: bool) -> SlotKind | None:
        """Return the kind of slot for the next send to `destination`, or None for a regular one."""
        if self._unit is None:
            return None
        if record := self._history.records.get(destination):
            return record.kind or (SlotKind.SLOW if is_probe or destination in self._stalled else None)
        if is_probe:
            return SlotKind.UNRESPONSIVE
        return None if get_host_digest(destination) in self._history.responsive_hosts else SlotKind.TRIAL

    def compute_limit(self, partition: QueuePartition, kind: SlotKind | None) -> int:
        """Return the number of sends that may start for `partition` in slots of `kind`."""
        destination = partition.destination
        if self._unit is None:
            return self._history.cap - self._in_flight[destination]
        record = self._history.records.get(destination)
        slot_count = record.slot_count if record else 1
        if destination in self._stalled:
            # It has not answered since a send overflowed. One more send shows whether only that one hangs.
            slot_count = min(slot_count, self._overflow_counts[destination] + 1)
        limit = slot_count - self._in_flight[destination]
        share = kind or (None if record else SlotKind.TRIAL)
        return min(limit, self._count_free_slots(share, partition)) if share and limit > 0 else limit

    def is_host_exhausted(self, partition: QueuePartition) -> bool:
        """Return True if no unknown URL on the host of `partition` can be tried, and it has no healthy one."""
        if get_host_digest(partition.destination) in self._history.proven_hosts:
            return False
        return self._unit is not None and self._count_free_slots(SlotKind.TRIAL, partition) <= 0

    def reserve_slots(self, partition: QueuePartition, kind: SlotKind | None, count: int) -> None:
        """Deduct `count` sends. A negative count returns them."""
        self._count_sends(kind, partition.tenant, partition.destination, count)

    def _count_sends(self, share: SlotKind | None, tenant: str, destination: str, count: int) -> None:
        self._in_flight[destination] += count
        if share:
            for key in _list_counter_keys(share, tenant, destination):
                self._occupied[key] += count

    def _count_free_slots(self, share: SlotKind, partition: QueuePartition) -> int:
        keys = _list_counter_keys(share, partition.tenant, partition.destination)
        total_count, *scope_counts = (self._occupied[key] for key in keys)
        free_count = (self._unit or 0) * _UNITS_BY_KIND[share] - total_count
        # The largest n with count + n - 1 < ratio * (free_count - n + 1).
        return min(
            -((count - ratio * free_count) // (ratio + 1))
            for count, ratio in zip(scope_counts, (_TENANT_RATIO, _HOST_RATIO), strict=True)
        )


def _list_counter_keys(share: SlotKind, tenant: str, destination: str) -> Sequence[tuple[SlotKind, str, str]]:
    return (share, "all", ""), (share, "tenant", tenant), (share, "host", get_host_digest(destination))
