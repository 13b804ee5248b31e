"""A contiguous range of the log, decoded once and shared by all views."""

from functools import cached_property

from sendbook.ledger.domain.content import PersonalData
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.events import IntentRecorded
from sendbook.ledger.domain.lifecycle import DELIVERY_EVENT_TYPES
from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.domain.transition import DeliveryTransition
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.store import Store


class EventBatch:
    """The events after `previous_position`, up to `last_position`."""

    def __init__(self, store: Store, rows: list[LogRow]) -> None:
        self.store = store
        self.rows = rows
        self.previous_position = rows[0].position - 1
        self.last_position = rows[-1].position

    @cached_property
    def transitions(self) -> dict[int, DeliveryTransition]:
        """The effect of the batch on each delivery, by the first position of its stream."""
        previous_position, to_domain_event = self.previous_position, self.store.mapper.to_domain_event
        existing_positions = {
            row.first_position
            for row in self.rows
            if row.first_position <= previous_position and row.type in DELIVERY_EVENT_TYPES
        }
        existing = self.store.repository.get_deliveries_at(existing_positions, previous_position).values()
        transitions = {delivery.first_position: DeliveryTransition(delivery) for delivery in existing}
        for row in self.rows:
            transition = transitions.get(row.first_position)
            if transition is None:
                if row.type != IntentRecorded.type:
                    continue
                transition = transitions[row.first_position] = DeliveryTransition(Delivery(row.stream_id))
            recorded = to_domain_event(row)
            recorded.mutate(transition.delivery)
            transition.events.append(recorded)
        for transition in transitions.values():
            transition.capture_state()
        return transitions

    @cached_property
    def non_delivery_events(self) -> list[RecordedEvent]:
        transitions = self.transitions
        return [self.store.mapper.to_domain_event(row) for row in self.rows if row.first_position not in transitions]

    @cached_property
    def personal_data(self) -> dict[int, PersonalData]:
        """The personal data of the batch's events that has not been erased, by position."""
        events = [*(*transition.events for transition in self.transitions.values()), *self.non_delivery_events]
        return self.store.content.load_personal_data_at(
            [recorded.position for recorded in events if recorded.event.digest]
        )
