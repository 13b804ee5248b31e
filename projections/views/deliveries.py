"""The search index: each delivery's status and labels, and blind indexes (keyed digests) of its personal data."""

from collections import defaultdict
from typing import override

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.domain.transition import DeliveryTransition
from sendbook.ledger.store.backends.base import FIRST_POSITIONS, BulkColumns, Row
from sendbook.projections.engine.event_batch import EventBatch
from sendbook.projections.engine.view import TableDefinition, View, ViewTables
from sendbook.projections.views import delivery_details, unmatched_receipts

# The primary key cannot serve this ordering. Otherwise, with skewed or stale statistics, PostgreSQL would scan the
# primary key instead of the index of a filter.
INDEX_ORDER_EXPRESSION = "first_position + 0"

_DELIVERIES_TABLE = TableDefinition(
    """first_position bigint PRIMARY KEY, recipient bigint, ref bigint, key bigint,
    in_flight boolean NOT NULL, status text NOT NULL, cause text,
    channel text NOT NULL, tenant text, category text""",
    (
        f"(status, ({INDEX_ORDER_EXPRESSION}))",
        f"(channel, ({INDEX_ORDER_EXPRESSION}))",
        "(first_position) WHERE in_flight",
        *(
            f"({column}, ({INDEX_ORDER_EXPRESSION})) WHERE {column} IS NOT NULL"
            for column in ("cause", "tenant", "category", "recipient", "ref", "key")
        ),
    ),
)
# Additional blind indexes of a delivery: those of its provider IDs, and of any corrected address.
_ALIASES_TABLE = TableDefinition(
    "blind_index bigint NOT NULL, first_position bigint NOT NULL, PRIMARY KEY (blind_index, first_position)",
    ("(first_position)",),
)

_EVENTS_WITH_PROVIDER_ID = frozenset({ev.SinkAccepted, ev.AttemptFailed, ev.AttemptUncertain, ev.ReceiptRecorded})
_INDEXED_EVENTS = _EVENTS_WITH_PROVIDER_ID | delivery_details.EVENT_TYPES
_STORED_STATUS = frozendict({status: status.value for status in Status})
# Holds are computed at query time. A queued delivery with an ordering key may be blocked, so it is stored apart.
QUEUED_IN_ORDER = "queued-in-order"
_STORED_STATUS_IF_ORDERED = _STORED_STATUS | {Status.QUEUED: QUEUED_IN_ORDER}

_IS_INPUT_ROW = "first_position IN (SELECT first_position FROM input_rows)"
_UPDATE_STATE_SQL = f"UPDATE {{deliveries}} SET status = $1, cause = $2, in_flight = $3 WHERE {_IS_INPUT_ROW}"
_ERASE_BLIND_INDEXES_SQL = f"UPDATE {{deliveries}} SET recipient = NULL, ref = NULL, key = NULL WHERE {_IS_INPUT_ROW}"
# The blind index of personal data is even. That of a provider ID is odd, and survives an erasure.
_ERASE_ALIASES_SQL = f"DELETE FROM {{aliases}} WHERE blind_index % 2 = 0 AND {_IS_INPUT_ROW}"

_ALIAS_COLUMNS = BulkColumns("blind_index bigint, first_position bigint")
_INSERT_ALIASES_SQL = """INSERT INTO {aliases} (blind_index, first_position)
    SELECT blind_index, first_position FROM input_rows WHERE true ON CONFLICT DO NOTHING"""

_DELIVERY_COLUMNS = BulkColumns(
    "first_position bigint, status text, cause text, in_flight boolean, channel text, tenant text, category text,"
    "recipient bigint, ref bigint, key bigint"
)
_INSERT_DELIVERIES_SQL = f"INSERT INTO {{deliveries}} ({', '.join(_DELIVERY_COLUMNS.names)}) SELECT * FROM input_rows"


def _build_delivery_row(batch: EventBatch, first_position: int, status: str, transition: DeliveryTransition) -> Row:
    """Return the values of _DELIVERY_COLUMNS, as a plain tuple for speed."""
    intent, personal_data = transition.delivery.intent, batch.personal_data.get(first_position, {})
    compute_blind_index = batch.store.id_factory.compute_blind_index
    return (
        first_position,
        status,
        transition.cause,
        transition.in_flight,
        intent.channel,
        intent.tenant,
        intent.category,
        compute_blind_index("to", personal_data["to"]) if "to" in personal_data else None,
        compute_blind_index("ref", personal_data["ref"]) if "ref" in personal_data else None,
        # Without a tenant, the delivery's ID can be computed from the key, which then needs no index.
        compute_blind_index("key", personal_data["key"]) if intent.tenant and "key" in personal_data else None,
    )


class DeliveriesView(View):
    name = "deliveries"
    version = 2
    tables = delivery_details.TABLES | frozendict(
        deliveries=_DELIVERIES_TABLE, aliases=_ALIASES_TABLE, unmatched=unmatched_receipts.TABLE
    )

    @override
    def prepare_batch(self, batch: EventBatch) -> None:
        _ = batch.personal_data

    @override
    def apply_batch(self, batch: EventBatch, tables: ViewTables) -> None:
        new_rows, erased_positions = [], []
        positions_by_state = defaultdict(list)
        alias_rows: set[tuple[int, int]] = set()
        id_factory, details = batch.store.id_factory, delivery_details.DeliveryDetails()
        for first_position, transition in batch.transitions.items():
            delivery = transition.delivery
            intent = delivery.intent
            status = (_STORED_STATUS_IF_ORDERED if intent.ordered else _STORED_STATUS)[transition.status]
            if transition.previous_status is None:
                new_rows.append(_build_delivery_row(batch, first_position, status, transition))
                if intent.destination or intent.send_at or intent.fallback:
                    details.add_intent(first_position, intent)
            else:
                positions_by_state[status, transition.cause, transition.in_flight].append((first_position,))
            if delivery.erased:
                erased_positions.append((first_position,))
            for recorded in transition.events:
                event = recorded.event
                if type(event) not in _INDEXED_EVENTS:
                    continue
                if type(event) is not ev.SinkAccepted:
                    details.add_event(recorded, intent)
                if type(event) in _EVENTS_WITH_PROVIDER_ID:
                    if provider_id := event.provider_id:  # type: ignore[attr-defined]
                        alias_rows.add((id_factory.compute_provider_id_index(provider_id), first_position))
                elif type(event) is ev.RetryAuthorized:
                    personal_data = batch.personal_data.get(recorded.position, {})
                    if "to" in personal_data:
                        alias_rows.add((id_factory.compute_blind_index("to", personal_data["to"]), first_position))

        tables.execute_bulk(_DELIVERY_COLUMNS, new_rows, _INSERT_DELIVERIES_SQL)
        for state, first_positions in positions_by_state.items():
            tables.execute_bulk(FIRST_POSITIONS, sorted(first_positions), _UPDATE_STATE_SQL, *state)
        tables.execute_bulk(_ALIAS_COLUMNS, sorted(alias_rows), _INSERT_ALIASES_SQL)
        tables.execute_bulk(FIRST_POSITIONS, erased_positions, _ERASE_BLIND_INDEXES_SQL)
        tables.execute_bulk(FIRST_POSITIONS, erased_positions, _ERASE_ALIASES_SQL)
        details.write_rows(tables, erased_positions)
        unmatched_receipts.apply_batch(batch, tables, [blind_index for blind_index, _ in alias_rows])
