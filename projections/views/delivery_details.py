"""The facts that only some deliveries have: a destination, a due time of their own, a fallback chain and failures.

The tables belong to DeliveriesView. They are apart from its main table, so that a plain success writes none of them.
"""

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.delivery_state import get_bounce_party
from sendbook.ledger.domain.outcome import OutcomeKind, Party
from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.store.backends.base import FIRST_POSITIONS, BulkColumns, Row
from sendbook.projections.engine.view import TableDefinition, ViewTables

BOUNCED, EXPIRED = "bounced", "expired"
EVENT_TYPES = frozenset(
    {ev.AttemptFailed, ev.AttemptUncertain, ev.ReceiptRecorded, ev.Expired, ev.RetryAuthorized, ev.FallbackStarted}
)
TABLES = frozendict(
    # `address_position` is that of the event whose personal data has the address, and NULL once that is erased.
    destinations=TableDefinition(
        "first_position bigint PRIMARY KEY, destination text NOT NULL, address_position bigint",
        ("(destination, (first_position + 0))",),
    ),
    # When the first attempt since the latest manual retry is due. Without a row, that is the time of recording.
    due_times=TableDefinition("first_position bigint PRIMARY KEY, due_at bigint NOT NULL", ("(due_at)",)),
    # The schedule has only the end of a step's time budget, which may be earlier than its expiry.
    fallback_steps=TableDefinition("first_position bigint PRIMARY KEY, expires_at bigint NOT NULL"),
    # The latest failure of each `outcome`, which may also be BOUNCED or EXPIRED. `party` is as the channel reported it.
    failures=TableDefinition(
        """first_position bigint, outcome text, channel text NOT NULL, failed_at bigint NOT NULL, party text,
        PRIMARY KEY (first_position, outcome)""",
        ("(channel, outcome, failed_at)",),
    ),
)

_DESTINATION_COLUMNS = BulkColumns("first_position bigint, destination text, address_position bigint")
_DUE_TIME_COLUMNS = BulkColumns("first_position bigint, due_at bigint")
_STEP_COLUMNS = BulkColumns("first_position bigint, expires_at bigint")
_FAILURE_COLUMNS = BulkColumns("first_position bigint, outcome text, channel text, failed_at bigint, party text")
_UPSERT_DESTINATIONS_SQL = """INSERT INTO {destinations} SELECT * FROM input_rows WHERE true
    ON CONFLICT (first_position)
    DO UPDATE SET destination = excluded.destination, address_position = excluded.address_position"""
_UPSERT_DUE_TIMES_SQL = """INSERT INTO {due_times} SELECT * FROM input_rows WHERE true
    ON CONFLICT (first_position) DO UPDATE SET due_at = excluded.due_at"""
_UPSERT_STEPS_SQL = """INSERT INTO {fallback_steps} SELECT * FROM input_rows WHERE true
    ON CONFLICT (first_position) DO UPDATE SET expires_at = excluded.expires_at"""
_UPSERT_FAILURES_SQL = """INSERT INTO {failures} SELECT * FROM input_rows WHERE true
    ON CONFLICT (first_position, outcome) DO UPDATE SET failed_at = excluded.failed_at, party = excluded.party"""
_ERASE_ADDRESSES_SQL = """UPDATE {destinations} SET address_position = NULL
    WHERE first_position IN (SELECT first_position FROM input_rows)"""


class DeliveryDetails:
    """Collects the rows of one batch. A later event replaces the row of an earlier one."""

    def __init__(self) -> None:
        self._destinations: dict[int, Row] = {}
        self._due_times: dict[int, int] = {}
        self._step_expiries: dict[int, int] = {}
        self._failures: dict[tuple[int, str], Row] = {}

    def add_intent(self, first_position: int, intent: ev.IntentRecorded) -> None:
        if intent.destination:
            self._destinations[first_position] = (first_position, intent.destination, first_position)
        if intent.send_at:
            self._due_times[first_position] = intent.send_at
        if intent.fallback:
            self._step_expiries[first_position] = intent.expires_at

    def add_event(self, recorded: RecordedEvent, intent: ev.IntentRecorded) -> None:
        event, first_position, channel = recorded.event, recorded.first_position, intent.channel
        if intent.fallback and isinstance(event, ev.FallbackStarted | ev.RetryAuthorized):
            self._step_expiries[first_position] = event.expires_at
        match event:
            case ev.AttemptFailed():
                self._add_failure(recorded, channel, event.outcome.value, event.party)
            case ev.AttemptUncertain():
                self._add_failure(recorded, channel, OutcomeKind.UNCERTAIN.value, event.party)
            case ev.ReceiptRecorded(kind="bounced"):
                self._add_failure(recorded, channel, BOUNCED, get_bounce_party(event.cause))
            case ev.Expired():
                self._add_failure(recorded, channel, EXPIRED, None)
            case ev.FallbackStarted():
                self._due_times[first_position] = event.due_at or recorded.recorded_at_ms
            case ev.RetryAuthorized():
                self._due_times[first_position] = event.due_at
                if event.new_address:
                    self._destinations[first_position] = (first_position, event.destination, recorded.position)

    def write_rows(self, tables: ViewTables, erased_positions: list[tuple[int]]) -> None:
        tables.execute_bulk(_DESTINATION_COLUMNS, list(self._destinations.values()), _UPSERT_DESTINATIONS_SQL)
        tables.execute_bulk(_DUE_TIME_COLUMNS, list(self._due_times.items()), _UPSERT_DUE_TIMES_SQL)
        tables.execute_bulk(_STEP_COLUMNS, list(self._step_expiries.items()), _UPSERT_STEPS_SQL)
        tables.execute_bulk(_FAILURE_COLUMNS, list(self._failures.values()), _UPSERT_FAILURES_SQL)
        tables.execute_bulk(FIRST_POSITIONS, erased_positions, _ERASE_ADDRESSES_SQL)

    def _add_failure(self, recorded: RecordedEvent, channel: str, outcome: str, party: Party | None) -> None:
        key = (recorded.first_position, outcome)
        self._failures[key] = (*key, channel, recorded.recorded_at_ms, party)
