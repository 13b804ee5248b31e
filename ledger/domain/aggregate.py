"""The base classes of aggregates."""

from typing import ClassVar, override

from sendbook.ledger.domain.events import Event


class Aggregate:
    """The state that results from applying the events of one stream in order.

    `id` and `version` implement the mutable aggregate protocol of the eventsourcing library. Its `Aggregate` base class
    is not used, because its event classes and their encoding would change the stored bytes.

    `first_position` is the log position of the stream's first event, or 0 if the stream has none. `requires_all_events`
    is False if the last event alone is enough to reconstruct the state.
    """

    __slots__ = ("first_position", "id", "version")
    requires_all_events: ClassVar[bool] = True

    def __init__(self, id: bytes) -> None:
        self.id = id
        self.first_position = 0
        self.version = 0

    def apply_event(self, event: Event, recorded_at_ms: int, position: int) -> None:
        """Update the state with the stream's next event. `position` is negative if the event is not stored yet."""
        raise NotImplementedError


class LastEventAggregate(Aggregate):
    """An aggregate whose last event is its whole state, so that loading it takes constant time."""

    __slots__ = ("event", "position", "recorded_at_ms")
    requires_all_events = False

    def __init__(self, id: bytes) -> None:
        super().__init__(id)
        self.event: Event | None = None
        self.recorded_at_ms = 0
        self.position = 0

    @override
    def apply_event(self, event: Event, recorded_at_ms: int, position: int) -> None:
        self.event, self.recorded_at_ms, self.position = event, recorded_at_ms, position
