"""Converts between events and log rows.

The stored form is JSON that begins with its schema version, "v". Fields at their default value are omitted.
"""

from functools import lru_cache
from typing import override
from uuid import UUID

from eventsourcing.persistence import JSONTranscoder, Mapper
from pydantic import ValidationError

from sendbook.ledger.domain.errors import StoreError
from sendbook.ledger.domain.events import EVENT_TYPES, Event
from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.store.rows import LogRow

# Short events recur byte for byte, as when a whole batch starts its first attempt. They are immutable, so both
# directions can share them.
_MAX_CACHED_EVENT_BYTES = 64
_CACHE_SIZE = 1024


class EventMapper(Mapper[UUID]):
    """Takes and returns only RecordedEvent and LogRow, which narrows the library's signatures."""

    def __init__(self) -> None:
        super().__init__(JSONTranscoder())
        # Keyed by id(event). An entry references its event, so that the ID cannot be reused.
        self._encoded: dict[int, tuple[Event, str, bytes]] = {}
        self._decode_cached = lru_cache(_CACHE_SIZE)(_decode_event)

    @override
    def to_stored_event(self, domain_event: RecordedEvent) -> LogRow:  # type: ignore[override]
        _, event_type, data = self._encoded.get(id(domain_event.event)) or self._encode_event(domain_event.event)
        fields = (
            domain_event.position,
            domain_event.first_position,
            domain_event.recorded_at_ms,
            domain_event.originator_version,
            domain_event.stream_id,
            event_type,
            data,
        )
        return tuple.__new__(LogRow, fields)  # Half the cost of LogRow(...).

    @override
    def to_domain_event(self, stored_event: LogRow) -> RecordedEvent:  # type: ignore[override]
        """Raise StoreError if the row does not hold an event of a known type and schema version."""
        position, first_position, recorded_at_ms, version, stream_id, event_type, data = stored_event
        decode = self._decode_cached if len(data) < _MAX_CACHED_EVENT_BYTES else _decode_event
        return RecordedEvent(position, first_position, recorded_at_ms, version, stream_id, decode(event_type, data))

    def _encode_event(self, event: Event) -> tuple[Event, str, bytes]:
        fields = event.__pydantic_serializer__.to_json(event, exclude_defaults=True)
        data = b'{"v":1,' + fields[1:] if len(fields) > 2 else b'{"v":1}'
        encoded = event, event.type, data
        if len(data) < _MAX_CACHED_EVENT_BYTES:
            if len(self._encoded) >= _CACHE_SIZE:
                self._encoded.clear()
            self._encoded[id(event)] = encoded
        return encoded


def _decode_event(event_type: str, data: bytes) -> Event:
    try:
        if data.startswith((b'{"v":1,', b'{"v":1}')):
            event: Event = EVENT_TYPES[event_type].__pydantic_validator__.validate_json(data)
            return event
    except KeyError, TypeError, ValidationError:
        pass
    raise StoreError(f'a stored "{event_type}" event is damaged, or was written by a newer release.')
