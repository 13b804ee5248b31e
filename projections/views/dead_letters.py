"""A running count of failed deliveries for each tenant, channel and cause, so that a query needs no scan."""

from collections import Counter
from typing import NamedTuple, override

from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.store.backends.base import BulkColumns
from sendbook.projections.engine.event_batch import EventBatch
from sendbook.projections.engine.view import TableDefinition, View, ViewTables


class _DeltaRow(NamedTuple):
    tenant: str
    channel: str
    cause: str | None
    delta: int


_COLUMN_DDL = "tenant text, channel text, cause text, n bigint"
_DELTA_COLUMNS = BulkColumns(_COLUMN_DDL)
_ADD_SQL = """INSERT INTO {dead_letters} AS t SELECT * FROM input_rows WHERE true
    ON CONFLICT (tenant, channel, cause) DO UPDATE SET n = t.n + excluded.n"""
_DELETE_EMPTY_SQL = """DELETE FROM {dead_letters}
    WHERE n = 0 AND (tenant, channel, cause) IN (SELECT tenant, channel, cause FROM input_rows)"""


class DeadLettersView(View):
    """The rows with the tenant "" count the whole ledger."""

    name = "dead-letters"
    tables = frozendict(dead_letters=TableDefinition(f"{_COLUMN_DDL}, PRIMARY KEY (tenant, channel, cause)"))

    @override
    def apply_batch(self, batch: EventBatch, tables: ViewTables) -> None:
        deltas = Counter[tuple[str, str, str | None]]()
        for transition in batch.transitions.values():
            if transition.cause or transition.previous_cause:
                intent = transition.delivery.intent
                was_failed, is_failed = transition.previous_status is Status.FAILED, transition.status is Status.FAILED
                for tenant in {"", intent.tenant or ""}:
                    deltas[tenant, intent.channel, transition.previous_cause] -= was_failed
                    deltas[tenant, intent.channel, transition.cause] += is_failed
        rows = [_DeltaRow(*group, delta) for group, delta in deltas.items() if delta]
        tables.execute_bulk(_DELTA_COLUMNS, rows, _ADD_SQL)
        tables.execute_bulk(_DELTA_COLUMNS, rows, _DELETE_EMPTY_SQL)
