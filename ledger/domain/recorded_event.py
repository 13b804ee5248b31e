"""The envelope around an event, which implements the domain event protocol of the eventsourcing library."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from sendbook.ledger.domain.aggregate import Aggregate, LastEventAggregate
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.events import Event, IntentRecorded
from sendbook.ledger.domain.times import to_datetime


@dataclass(slots=True)
class RecordedEvent:
    """An event with its stream, version and log position.

    `first_position` is the position of the stream's first event. Positions are negative until the event is stored.
    """

    position: int
    first_position: int
    recorded_at_ms: int
    originator_version: int
    stream_id: bytes
    event: Event

    @property
    def originator_id(self) -> UUID:
        return UUID(bytes=self.stream_id)

    @property
    def timestamp(self) -> datetime:
        return to_datetime(self.recorded_at_ms)

    def mutate(self, aggregate: Aggregate | None) -> Aggregate:
        """Apply the event to `aggregate` and return it. Raise IllegalTransition if its rules reject the event.

        With None, create a Delivery for an intent, and a LastEventAggregate for any other event.
        """
        if aggregate is None:
            aggregate = (Delivery if isinstance(self.event, IntentRecorded) else LastEventAggregate)(self.stream_id)
        aggregate.apply_event(self.event, self.recorded_at_ms, self.position)
        aggregate.version = self.originator_version
        aggregate.first_position = self.first_position
        return aggregate
