"""Divides a channel's free slots among priorities, tenants and destinations."""

from collections.abc import Iterable, Mapping

_STARTS_PER_RESERVED_START = 9


def allocate_fair_shares(slot_count: int, keys: list[str], in_flight: Mapping[str, int]) -> dict[str, int]:
    """Divide `slot_count` so as to raise the least loaded keys to one level. Earlier keys win ties.

    The keys that get the remainder come last in the result, so that a round-robin cursor moves past them.
    """
    if len(keys) == 1:
        return {keys[0]: slot_count} if slot_count > 0 else {}
    selected_keys: list[str] = []
    total_load = slot_count
    for key in sorted(keys, key=lambda key: in_flight.get(key, 0)):
        load = in_flight.get(key, 0)
        if total_load <= load * len(selected_keys):
            break
        total_load += load
        selected_keys.append(key)
    level, remainder = divmod(total_load, len(selected_keys) or 1)
    shares = {key: level + (index < remainder) - in_flight.get(key, 0) for index, key in enumerate(selected_keys)}
    return {key: shares[key] for key in selected_keys[remainder:] + selected_keys[:remainder] if shares[key] > 0}


def rotate_keys(keys: Iterable[str], last_served_key: str) -> list[str]:
    """Return `keys` in round-robin order."""
    return sorted(keys, key=lambda key: (key <= last_served_key, key))


class PriorityReserve:
    """Reserves every tenth start for other tenants, while they wait at a lower priority than the one being served.

    It counts across cycles, so the share holds with a single slot or under a rate limit.
    """

    def __init__(self) -> None:
        self._unmatched_count = 0

    def compute_reserved_count(self, slot_count: int) -> int:
        return min(slot_count, (self._unmatched_count + slot_count) // (_STARTS_PER_RESERVED_START + 1))

    def record_starts(self, leading_count: int, reserved_count: int) -> None:
        count = self._unmatched_count + leading_count - _STARTS_PER_RESERVED_START * reserved_count
        self._unmatched_count = max(0, count)

    def reset_count(self) -> None:
        """Call this when no other tenant waits, so that a new high priority is not delayed by earlier starts."""
        self._unmatched_count = 0
