"""The rows of the log, the content table and the schedule.

A row that is not stored yet has a provisional position: -1 for the first event of its append, -2 for the second, and
so on. The append resolves it.
"""

from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple
from uuid import UUID

from sendbook.ledger.store.backends.base import Row


class LogRow(NamedTuple):
    """A stored event. `first_position` is the position of the first event in its stream.

    The properties make it usable as a `StoredEvent` or `Notification` of the eventsourcing library. Those are frozen
    dataclasses, which take several times as long to construct.
    """

    position: int
    first_position: int
    recorded_at_ms: int
    version: int
    stream_id: bytes
    type: str
    data: bytes

    @property
    def id(self) -> int:
        return self.position

    @property
    def originator_id(self) -> UUID:
        return UUID(bytes=self.stream_id)

    @property
    def originator_version(self) -> int:
        return self.version

    @property
    def topic(self) -> str:
        return self.type

    @property
    def state(self) -> bytes:
        return self.data


class ContentRow(NamedTuple):
    """The salted blobs of the event at `position`. A blob is None if the event never had one, or after erasure."""

    position: int
    personal_data: bytes | None = None
    message: bytes | None = None


class ScheduleRow(NamedTuple):
    """An open delivery. `started` is True once it has had an attempt since it was recorded or manually retried."""

    first_position: int
    partition_key: str
    ready: bool
    due_at: int
    wake_at: int
    expires_at: int
    owner: int | None
    ordering_group: bytes | None
    sequence: int | None
    started: bool


def to_named_rows[Named: Row](row_type: type[Named], rows: Iterable[Row]) -> list[Named]:
    """Convert database rows without a Python-level call for each."""
    return list(map(tuple.__new__, repeat(row_type), rows, strict=False))
