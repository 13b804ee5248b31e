"""The receipts that match no delivery, kept for review and in case their provider ID is recorded later.

The table belongs to DeliveriesView, because matching joins it with that view's other tables.
"""

from typing import NamedTuple

from sendbook.ledger.domain import events as ev
from sendbook.ledger.store.backends.base import FIRST_POSITIONS, BulkColumns
from sendbook.projections.engine.event_batch import EventBatch
from sendbook.projections.engine.view import TableDefinition, ViewTables

# `delivery` is the first position of the delivery that the receipt matches, once there is one.
TABLE = TableDefinition(
    """first_position bigint PRIMARY KEY, blind_index bigint, recipient bigint, delivery bigint,
    channel text, tenant text, stream_id bytea NOT NULL""",
    ("(blind_index)", "(recipient)", "(first_position) WHERE delivery IS NOT NULL"),
)


class _ReceiptRow(NamedTuple):
    """`blind_index` is that of the provider ID, and `recipient` is that of the address."""

    first_position: int
    blind_index: int | None
    recipient: int | None
    channel: str | None
    tenant: str | None
    stream_id: bytes


_RECEIPT_COLUMNS = BulkColumns(
    "first_position bigint, blind_index bigint, recipient bigint, channel text, tenant text, stream_id bytea"
)
BLIND_INDEXES = BulkColumns("blind_index bigint")
_INSERT_SQL = f"INSERT INTO {{unmatched}} ({', '.join(_RECEIPT_COLUMNS.names)}) SELECT * FROM input_rows"
_DELETE_SQL = "DELETE FROM {unmatched} WHERE first_position IN (SELECT first_position FROM input_rows)"
# Selects the newest delivery with the provider ID, unless those that have it differ in their tenant or recipient.
_SELECT_DELIVERY_SQL = """SELECT CASE WHEN count(DISTINCT coalesce(d.tenant, '')) = 1
            AND count(DISTINCT coalesce(d.recipient, 0)) = 1 THEN max(d.first_position) END
        FROM {aliases} a CROSS JOIN {deliveries} d
        WHERE a.blind_index = {unmatched}.blind_index AND d.first_position = a.first_position
        AND d.channel = coalesce({unmatched}.channel, d.channel)
        AND ({unmatched}.tenant IS NULL OR d.tenant = {unmatched}.tenant)"""
# "+ 0" keeps the planner from scanning the recipient's deliveries instead of the provider ID's.
_MATCH_DELIVERIES_SQL = f"""UPDATE {{unmatched}} SET delivery = coalesce(
        ({_SELECT_DELIVERY_SQL} AND d.recipient + 0 = {{unmatched}}.recipient), ({_SELECT_DELIVERY_SQL}))
    WHERE blind_index IN (SELECT blind_index FROM input_rows)"""


def apply_batch(batch: EventBatch, tables: ViewTables, new_alias_indexes: list[int]) -> None:
    """Update the table, then look for the deliveries of new receipts and of those that `new_alias_indexes` match."""
    id_factory = batch.store.id_factory
    new_rows, deleted_positions = [], []
    for recorded in batch.non_delivery_events:
        event = recorded.event
        if isinstance(event, ev.ReceiptUnmatched):
            address = batch.personal_data.get(recorded.position, {}).get("to")
            row = _ReceiptRow(
                first_position=recorded.first_position,
                blind_index=id_factory.compute_provider_id_index(event.provider_id) if event.provider_id else None,
                recipient=id_factory.compute_blind_index("to", address) if address else None,
                channel=event.channel,
                tenant=event.tenant,
                stream_id=recorded.stream_id,
            )
            new_rows.append(row)
        elif isinstance(event, ev.ReceiptMatched | ev.ContentErased):
            # An erased receipt can no longer be matched. A match would recover only its event fields.
            deleted_positions.append((recorded.first_position,))
    tables.execute_bulk(_RECEIPT_COLUMNS, new_rows, _INSERT_SQL)
    tables.execute_bulk(FIRST_POSITIONS, deleted_positions, _DELETE_SQL)
    blind_indexes = {*new_alias_indexes, *(row.blind_index for row in new_rows if row.blind_index is not None)}
    if blind_indexes and tables.execute_write("SELECT 1 FROM {unmatched} LIMIT 1"):
        tables.execute_bulk(BLIND_INDEXES, [(blind_index,) for blind_index in blind_indexes], _MATCH_DELIVERIES_SQL)
