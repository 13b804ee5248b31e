"""Converts single events to and from their stored bytes."""

from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.store.mapper import EventMapper
from sendbook.ledger.store.rows import LogRow

_MAPPER = EventMapper()


def encode_event(event):
    return _MAPPER.to_stored_event(RecordedEvent(1, 1, 0, 1, bytes(16), event)).data


def decode_event(event_type, data, mapper=_MAPPER):
    return mapper.to_domain_event(LogRow(1, 1, 0, 1, bytes(16), event_type, data)).event
