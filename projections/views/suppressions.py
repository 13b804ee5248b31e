"""An index of the active suppressions, for listing them. A claim never uses it, and reads the recipient's stream."""

from typing import NamedTuple, override

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.recipient import Recipient
from sendbook.ledger.store.backends.base import FIRST_POSITIONS, BulkColumns
from sendbook.projections.engine.event_batch import EventBatch
from sendbook.projections.engine.view import TableDefinition, View, ViewTables


class _SuppressionRow(NamedTuple):
    """`position` is that of the suppression's event, and `first_position` identifies the recipient's stream."""

    position: int
    first_position: int
    tenant: str | None


_SUPPRESSION_COLUMNS = BulkColumns("position bigint, first_position bigint, tenant text")
_EVENT_TYPES = (ev.RecipientSuppressed.type, ev.SuppressionLifted.type)
_DELETE_SQL = "DELETE FROM {suppressions} WHERE first_position IN (SELECT first_position FROM input_rows)"
_INSERT_SQL = "INSERT INTO {suppressions} (position, first_position, tenant) SELECT * FROM input_rows"


class SuppressionsView(View):
    name = "suppressions"
    tables = frozendict(
        suppressions=TableDefinition(
            "position bigint PRIMARY KEY, first_position bigint NOT NULL, tenant text",
            ("(first_position)", "(tenant, (position + 0))"),
        )
    )

    @override
    def apply_batch(self, batch: EventBatch, tables: ViewTables) -> None:
        first_positions = {
            recorded.first_position for recorded in batch.non_delivery_events if recorded.event.type in _EVENT_TYPES
        }
        if not first_positions:
            return
        log_rows = batch.store.recorder.select_streams_at(first_positions, batch.last_position)
        rows = [
            _SuppressionRow(entry.position, recipient.first_position, entry.scope.tenant)
            for recipient in batch.store.repository.reconstruct_aggregates(Recipient, log_rows).values()
            for entry in recipient.suppressions
        ]
        tables.execute_bulk(FIRST_POSITIONS, [(first_position,) for first_position in first_positions], _DELETE_SQL)
        tables.execute_bulk(_SUPPRESSION_COLUMNS, rows, _INSERT_SQL)
