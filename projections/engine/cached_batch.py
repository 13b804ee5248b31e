"""Builds an EventBatch from the append cache, which saves the views from reading and decoding those events."""

from functools import cached_property

from sendbook.ledger.domain.content import PersonalData
from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.domain.transition import DeliveryTransition
from sendbook.ledger.store.append_cache import CachedAppend
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.event_batch import EventBatch


def load_batch(store: Store, after: int, max_events: int) -> EventBatch:
    """Return the batch that follows the position `after`: from the cache if an append starts there, or from the log."""
    appends = store.append_cache.pop_appends(after, max_events)
    if appends and _is_in_log(store, appends[-1]):
        return _CachedEventBatch(store, appends)
    read_size = store.append_cache.get_read_size(after, max_events)
    return EventBatch(store, store.recorder.select_notifications(after + 1, read_size))


def find_cached_end(store: Store, after: int) -> int | None:
    """Return the last position of the cached appends that directly follow `after`, or None if there are none."""
    end = store.append_cache.find_contiguous_end(after)
    # A failover may have removed those appends from the log.
    return min(end, store.recorder.get_head_position()) if end else None


def _is_in_log(store: Store, append: CachedAppend) -> bool:
    """After a failover or a restore, the log may hold other events at the append's positions."""
    expected = append.last_row._replace(
        position=append.last_position, first_position=append.result.resolve_position(append.last_row.first_position)
    )
    return store.recorder.select_page(append.last_position - 1, 1) == [expected]


class _CachedEventBatch(EventBatch):
    def __init__(self, store: Store, appends: list[CachedAppend]) -> None:
        self.store = store
        self.previous_position = appends[0].result.previous_head
        self.last_position = appends[-1].last_position
        transitions: dict[int, DeliveryTransition] = {}
        non_delivery_events: list[RecordedEvent] = []
        personal_data: dict[int, PersonalData] = {}
        positions_to_read: list[int] = []
        for append in appends:
            previous_head = append.result.previous_head
            for transition in append.transitions:
                delivery = transition.delivery
                if delivery.first_position < 0:
                    delivery.first_position = delivery.address_position = previous_head - delivery.first_position
                    personal_data[delivery.first_position] = append.new_personal_data[delivery.id]
                elif delivery.first_position in transitions:
                    transition.merge_earlier(transitions[delivery.first_position])
                transitions[delivery.first_position] = transition
            for recorded in append.events:
                # AppendResult.resolve_position, inlined for speed.
                position = recorded.position = previous_head - recorded.position
                if recorded.first_position < 0:
                    recorded.first_position = previous_head - recorded.first_position
                if recorded.first_position in transitions:
                    transitions[recorded.first_position].events.append(recorded)
                else:
                    non_delivery_events.append(recorded)
                if recorded.event.digest and position not in personal_data:
                    positions_to_read.append(position)
        self.transitions = transitions
        self.non_delivery_events = non_delivery_events
        self.personal_data = personal_data | store.content.load_personal_data_at(positions_to_read)

    @cached_property
    def rows(self) -> list[LogRow]:  # type: ignore[override]
        return self.store.recorder.select_page(self.previous_position, self.last_position - self.previous_position)
