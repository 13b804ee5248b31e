"""Converts a format 1 schedule, whose partition keys, ordering groups and deadlines follow older rules."""

from sendbook.ledger.domain.identity import IdFactory
from sendbook.ledger.store.application import LogApplication
from sendbook.ledger.store.backends.base import FIRST_POSITIONS, BulkColumns, Database, Row
from sendbook.ledger.store.content import ContentStore
from sendbook.ledger.store.ordering import compute_memberships
from sendbook.ledger.store.recorder import LogRecorder
from sendbook.ledger.store.schedule import Schedule, build_schedule_row

_PAGE_SIZE = 1000
_DDL = (
    "ALTER TABLE sendbook_schedule ADD COLUMN parked boolean NOT NULL DEFAULT false",
    "DROP INDEX IF EXISTS sendbook_schedule_lines",
    """CREATE INDEX sendbook_schedule_groups
        ON sendbook_schedule (ordering_group, sequence, due_at, first_position) WHERE ordering_group IS NOT NULL""",
    """CREATE INDEX sendbook_schedule_parked
        ON sendbook_schedule (partition_key, started, due_at, first_position) WHERE parked""",
    """CREATE TABLE sendbook_parked_partitions (
        partition_key text COLLATE "C" PRIMARY KEY, destination text NOT NULL, wake_at bigint NOT NULL)""",
    "CREATE INDEX sendbook_parked_wake ON sendbook_parked_partitions (wake_at, partition_key)",
    "CREATE INDEX sendbook_parked_destinations ON sendbook_parked_partitions (destination)",
)
_ROWS = BulkColumns(
    "first_position bigint, partition_key text, ready boolean, due_at bigint, wake_at bigint, expires_at bigint,"
    "owner bigint, ordering_group bytea, sequence bigint, started boolean, is_group_head boolean"
)
_DELETE_ROWS = "DELETE FROM sendbook_schedule WHERE first_position IN (SELECT first_position FROM input_rows)"
_INSERT_ROWS = f"INSERT INTO sendbook_schedule ({', '.join(_ROWS.names)}) SELECT * FROM input_rows"
_CHOOSE_GROUP_HEADS = """UPDATE sendbook_schedule SET is_group_head = true WHERE first_position IN (SELECT
    (SELECT first_position FROM sendbook_schedule
        WHERE ordering_group = g.ordering_group ORDER BY sequence, due_at, first_position LIMIT 1)
    FROM (SELECT ordering_group FROM sendbook_schedule WHERE ordering_group IS NOT NULL GROUP BY ordering_group
        HAVING max(CASE WHEN is_group_head THEN 1 ELSE 0 END) = 0) g)"""


def migrate_schedule(database: Database) -> None:
    """Derive each row again from its delivery, one page at a time. Leases are kept."""
    for ddl in _DDL:
        database.execute_ddl(ddl)
    [(secret,)] = database.fetch_rows("SELECT secret FROM sendbook_ledger")
    application, schedule = LogApplication(LogRecorder(database)), Schedule(database)
    id_factory, content = IdFactory(secret), ContentStore(application.recorder)
    for positions in schedule.iter_position_pages(_PAGE_SIZE):
        stored_rows, blocked_positions = schedule.get_rows(positions), schedule.find_blocked_by_ordering(positions)
        deliveries = application.repository.get_deliveries_at(positions).values()
        ordered = [delivery for delivery in deliveries if delivery.intent.ordered]
        memberships = compute_memberships(id_factory, ordered, content.load_personal_data(ordered))
        rows: list[Row] = []
        for delivery in deliveries:
            stored = stored_rows[delivery.first_position]
            # The row keeps its state, whatever the time is now.
            now_ms = delivery.due_at if stored.ready else delivery.due_at - 1
            row = build_schedule_row(delivery, now_ms, *memberships.get(delivery.id, (None, None)))
            if stored.owner is not None:
                row = row._replace(wake_at=stored.wake_at, owner=stored.owner)
            # Groups only split, so each new group has at most one of the former heads.
            is_started_head = row.started and row.first_position not in blocked_positions
            rows.append((*row, row.ordering_group is None or is_started_head))
        database.execute_bulk(FIRST_POSITIONS, [(position,) for position in positions], _DELETE_ROWS)
        database.execute_bulk(_ROWS, rows, _INSERT_ROWS)
    database.execute_write(_CHOOSE_GROUP_HEADS)
