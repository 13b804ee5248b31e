"""Hands this process's recent appends to the views, which then need not read and decode those events again."""

from collections.abc import Mapping
from typing import NamedTuple

from sendbook.ledger.domain.content import PersonalData
from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.domain.transition import DeliveryTransition
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.write_set import AppendResult

_MAX_EVENTS = 16_000
_MAX_APPENDS = 256


class CachedAppend(NamedTuple):
    """One committed append. Its events and `last_row` still have provisional positions."""

    result: AppendResult
    events: list[RecordedEvent]
    last_row: LogRow
    transitions: list[DeliveryTransition]
    new_personal_data: Mapping[bytes, PersonalData]

    @property
    def last_position(self) -> int:
        return self.result.previous_head + len(self.events)


class AppendCache:
    """Only an optimization: on a miss, views read the log. Each dict operation is atomic, so there is no lock."""

    def __init__(self) -> None:
        self._by_previous_head: dict[int, CachedAppend] = {}

    def add_append(self, append: CachedAppend) -> None:
        self._evict_before(append.result.previous_head - _MAX_EVENTS)
        if len(self._by_previous_head) < _MAX_APPENDS:
            self._by_previous_head[append.result.previous_head] = append

    def pop_appends(self, after: int, event_limit: int) -> list[CachedAppend]:
        """Remove and return the contiguous appends that follow the position `after`, up to `event_limit` events."""
        self._evict_before(after)
        appends, max_position = [], after + event_limit
        while (append := self._by_previous_head.get(after)) and append.last_position <= max_position:
            self._by_previous_head.pop(after, None)
            appends.append(append)
            after = append.last_position
        return appends

    def find_contiguous_end(self, after: int) -> int | None:
        """Return the last position of the contiguous appends that follow `after`, or None if there are none."""
        end = after
        while append := self._by_previous_head.get(end):
            end = append.last_position
        return end if end > after else None

    def count_events(self) -> int:
        return sum(len(append.events) for append in list(self._by_previous_head.values()))

    def clear_appends(self) -> None:
        self._by_previous_head.clear()

    def get_read_size(self, after: int, limit: int) -> int:
        """Return how many events to read after a miss, so that the next batch starts at a cached append if possible."""
        heads = list(self._by_previous_head)
        return max((head - after for head in heads if after < head <= after + limit), default=limit)

    def _evict_before(self, position: int) -> None:
        for head in [head for head in list(self._by_previous_head) if head < position]:
            self._by_previous_head.pop(head, None)
