"""The active holds on channels: pauses, open circuit breakers and missing workers."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, override

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.events.channel import ChannelEvent
from sendbook.ledger.store.backends.base import FIRST_POSITIONS, BulkColumns
from sendbook.projections.engine.event_batch import EventBatch
from sendbook.projections.engine.view import TableDefinition, View, ViewTables

HoldKind = Literal["pause", "breaker", "worker"]
HOLD_KIND_BY_EVENT_TYPE: Mapping[str, HoldKind] = frozendict(
    {
        ev.ChannelPaused.type: "pause",
        ev.BreakerOpened.type: "breaker",
        ev.BreakerProbed.type: "breaker",
        ev.ChannelUnserved.type: "worker",
    }
)
_FLOW_CONTROL_EVENT_TYPES = frozenset(
    {*HOLD_KIND_BY_EVENT_TYPE, ev.ChannelResumed.type, ev.BreakerClosed.type, ev.ChannelServed.type}
)


class _HoldRow(NamedTuple):
    """A flow control stream, and the position of its last event. `destination` is "" for a whole channel."""

    first_position: int
    position: int
    kind: HoldKind
    channel: str
    destination: str
    since_ms: int
    probe_at_ms: int | None


_COLUMN_DDL = """first_position bigint, position bigint, kind text, channel text, destination text,
    since bigint, probe_at bigint"""
_HOLD_COLUMNS = BulkColumns(_COLUMN_DDL)
_DELETE_SQL = "DELETE FROM {holds} WHERE first_position IN (SELECT first_position FROM input_rows)"
# A probe keeps the time at which its breaker opened.
_UPSERT_SQL = """INSERT INTO {holds} SELECT * FROM input_rows WHERE true ON CONFLICT (first_position)
    DO UPDATE SET position = excluded.position, probe_at = excluded.probe_at"""


class HoldsView(View):
    name = "gates"
    version = 2
    tables = frozendict(
        holds=TableDefinition(f"{_COLUMN_DDL}, PRIMARY KEY (first_position)", ("(destination, channel)",))
    )

    @override
    def apply_batch(self, batch: EventBatch, tables: ViewTables) -> None:
        rows: dict[int, _HoldRow] = {}
        replaced_positions = set()
        for recorded in batch.non_delivery_events:
            event, first_position = recorded.event, recorded.first_position
            if event.type not in _FLOW_CONTROL_EVENT_TYPES or not isinstance(event, ChannelEvent):
                continue
            previous_row = rows.pop(first_position, None)
            if not isinstance(event, ev.BreakerProbed):
                replaced_positions.add((first_position,))
                previous_row = None
            if kind := HOLD_KIND_BY_EVENT_TYPE.get(event.type):
                since_ms = previous_row.since_ms if previous_row else recorded.recorded_at_ms
                row = _HoldRow(first_position, recorded.position, kind, event.channel, "", since_ms, None)
                if isinstance(event, ev.OpenBreakerEvent):
                    row = row._replace(destination=event.destination, probe_at_ms=event.probe_at)
                rows[first_position] = row
        tables.execute_bulk(FIRST_POSITIONS, sorted(replaced_positions), _DELETE_SQL)
        tables.execute_bulk(_HOLD_COLUMNS, list(rows.values()), _UPSERT_SQL)
