"""The open alert episodes: each alert that has been raised and not yet cleared."""

from typing import NamedTuple, override

from sendbook.ledger.domain import events as ev
from sendbook.ledger.store.backends.base import BulkColumns
from sendbook.projections.engine.event_batch import EventBatch
from sendbook.projections.engine.view import TableDefinition, View, ViewTables


class _EpisodeRow(NamedTuple):
    """`text` is None if the alert was cleared."""

    kind: str
    channel: str
    since_ms: int
    text: str | None


_COLUMN_DDL = "kind text, channel text, since bigint, text text"
_EPISODE_COLUMNS = BulkColumns(_COLUMN_DDL)
_DELETE_SQL = "DELETE FROM {alerts} WHERE (kind, channel) IN (SELECT kind, channel FROM input_rows)"
_INSERT_SQL = "INSERT INTO {alerts} SELECT * FROM input_rows WHERE text IS NOT NULL"


class AlertsView(View):
    name = "alerts"
    tables = frozendict(alerts=TableDefinition(f"{_COLUMN_DDL}, PRIMARY KEY (kind, channel)"))

    @override
    def apply_batch(self, batch: EventBatch, tables: ViewTables) -> None:
        last_rows = {}
        for recorded in batch.non_delivery_events:
            if isinstance(event := recorded.event, ev.AlertRaised | ev.AlertCleared):
                text = event.text if isinstance(event, ev.AlertRaised) else None
                row = _EpisodeRow(event.alert, event.channel, recorded.recorded_at_ms, text)
                last_rows[row.kind, row.channel] = row
        rows = list(last_rows.values())
        tables.execute_bulk(_EPISODE_COLUMNS, rows, _DELETE_SQL)
        tables.execute_bulk(_EPISODE_COLUMNS, rows, _INSERT_SQL)
