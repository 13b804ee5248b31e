"""Resolves the `as_of` argument of a query."""

from datetime import datetime
from typing import NamedTuple

from sendbook.ledger.domain.notification import InputModel
from sendbook.ledger.domain.times import Instant, to_ms
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store


class PointInTime(NamedTuple):
    """The time that a query answers for, and the last log position that was recorded by then."""

    time_ms: int
    max_position: int


class _AsOfArgument(InputModel):
    as_of: Instant


def resolve_as_of(store: Store, as_of: datetime | str | None) -> PointInTime:
    """Return the point in time for `as_of`. None means the current time and the whole log."""
    if as_of is None:
        return PointInTime(store.database.get_time_ms(), MAX_POSITION)
    time_ms = to_ms(_AsOfArgument.parse({"as_of": as_of}).as_of)
    return PointInTime(time_ms, store.recorder.find_last_position_at(time_ms))
