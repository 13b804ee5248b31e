"""Everything that one append checks and writes, and the SQL that does so on both backends.

In these statements, $1 is the log's last position before the append, and $2 is the recording time.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sendbook.ledger.store.backends.base import FIRST_POSITIONS, STREAM_IDS, BulkColumns, Row
from sendbook.ledger.store.rows import ContentRow, LogRow, ScheduleRow


class AppendResult(NamedTuple):
    """The appended events follow `previous_head` in the log, and share one recording time."""

    previous_head: int
    recorded_at_ms: int

    def resolve_position(self, position: int) -> int:
        """Return the stored position for a provisional one. Any other position is returned unchanged."""
        return self.previous_head - position if position < 0 else position


class Step(NamedTuple):
    """Statements that run over the rows of one WriteSet field."""

    field: str
    columns: BulkColumns
    statements: tuple[str, ...]


@dataclass(slots=True)
class WriteSet:
    """The append writes nothing unless every `expected_` field still holds, and every inbox row is still pending.

    Streams and schedule rows are identified by their first position. The field names are also argument names of the
    stored function `sendbook_append`, so changing one needs a migration.
    """

    decided_at_ms: int = 0
    """The time on which the decision was based. 0 stands for the time of the append."""
    expected_absent: list[bytes] = field(default_factory=list)
    """IDs of streams that must not exist."""
    expected_versions: dict[int, int] = field(default_factory=dict)
    expected_leases: dict[int, int] = field(default_factory=dict)
    """The owner that each schedule row must have."""
    events: Sequence[LogRow] = ()
    content: list[ContentRow] = field(default_factory=list)
    content_erasures: dict[int, bool] = field(default_factory=dict)
    """For each position whose personal data is erased, whether its message is kept."""
    schedule_inserts: list[ScheduleRow] = field(default_factory=list)
    schedule_updates: list[ScheduleRow] = field(default_factory=list)
    schedule_deletes: list[int] = field(default_factory=list)
    group_head_resets: list[bytes] = field(default_factory=list)
    """Ordering groups whose head is replaced by a started row that a rebuild inserts."""
    changed_groups: set[bytes] = field(default_factory=set)
    """Ordering groups whose head must be chosen again."""
    inbox_deletes: list[int] = field(default_factory=list)
    result: AppendResult | None = None
    """Set by a successful `insert_events`."""

    def list_steps(self, steps: Iterable[Step]) -> list[tuple[Step, Sequence[Row]]]:
        """Return each of `steps` whose field is not empty, with that field as bulk rows."""
        steps_with_rows: list[tuple[Step, Sequence[Row]]] = []
        for step in steps:
            if values := getattr(self, step.field):
                if isinstance(values, dict):
                    values = list(values.items())
                elif len(step.columns.names) == 1:
                    values = list(zip(values, strict=True))
                steps_with_rows.append((step, values))
        return steps_with_rows


SELECT_HEAD = "SELECT position, recorded_at_ms FROM sendbook_log ORDER BY position DESC LIMIT 1"
# NULL if the stream does not exist.
FIRST_POSITION_OF_STREAM = """(SELECT position FROM sendbook_log
    WHERE stream_id = input_rows.stream_id AND first_position = position)"""

_RESOLVED_FIRST_POSITION = """CASE WHEN input_rows.first_position < 0
    THEN $1 - input_rows.first_position ELSE input_rows.first_position END"""
_LOWEST_IN_GROUP = """(SELECT first_position FROM sendbook_schedule
    WHERE ordering_group = input_rows.ordering_group ORDER BY sequence, due_at, first_position LIMIT 1)"""
_GROUP_HEAD = """(SELECT first_position FROM sendbook_schedule
    WHERE ordering_group = input_rows.ordering_group AND is_group_head)"""
_SCHEDULE_ROWS = BulkColumns(
    "first_position bigint, partition_key text, ready boolean, due_at bigint, wake_at bigint, expires_at bigint,"
    "owner bigint, ordering_group bytea, sequence bigint, started boolean"
)
_SCHEDULE_VALUES = ", ".join(_SCHEDULE_ROWS.names[1:])
# A row without `due_at` is due at the recording time.
_INSERT_SCHEDULE_ROWS = f"""INSERT INTO sendbook_schedule (first_position, {_SCHEDULE_VALUES}, is_group_head)
    SELECT {_RESOLVED_FIRST_POSITION}, {_SCHEDULE_VALUES.replace("due_at", "coalesce(due_at, $2)")},
    ordering_group IS NULL OR started FROM input_rows"""
_ORDERING_GROUPS = BulkColumns("ordering_group bytea")
_INBOX_IDS = BulkColumns("id bigint")

# A check fails if its query returns a row. Each uses a subquery for every input row, because the planner could turn a
# join into a scan.
CHECK_STEPS = (
    Step("expected_absent", STREAM_IDS, (f"SELECT 1 FROM input_rows WHERE {FIRST_POSITION_OF_STREAM} IS NOT NULL",)),
    Step(
        "expected_versions",
        BulkColumns("first_position bigint, version bigint"),
        (
            """SELECT 1 FROM input_rows WHERE (SELECT 1 FROM sendbook_log l
            WHERE l.first_position = input_rows.first_position AND l.version = input_rows.version + 1) IS NOT NULL""",
        ),
    ),
    Step(
        "expected_leases",
        BulkColumns("first_position bigint, owner bigint"),
        (
            """SELECT 1 FROM input_rows WHERE (SELECT owner = input_rows.owner FROM sendbook_schedule s
            WHERE s.first_position = input_rows.first_position) IS NOT TRUE""",
        ),
    ),
    Step(
        "inbox_deletes",
        _INBOX_IDS,
        (
            """SELECT 1 FROM input_rows
            WHERE (SELECT refusal IS NULL FROM sendbook_inbox i WHERE i.id = input_rows.id) IS NOT TRUE""",
        ),
    ),
)

WRITE_STEPS = (
    Step(
        "events",
        BulkColumns(
            "position bigint, first_position bigint, version bigint, stream_id bytea, type text, data bytea",
            LogRow._fields,
        ),
        (
            f"""INSERT INTO sendbook_log (position, first_position, recorded_at_ms, version, stream_id, type, data)
            SELECT $1 - position, {_RESOLVED_FIRST_POSITION}, $2, version, stream_id, type, data FROM input_rows""",
        ),
    ),
    Step(
        "content",
        BulkColumns("position bigint, personal_data bytea, message bytea"),
        (
            """INSERT INTO sendbook_content (position, personal_data, message)
            SELECT $1 - position, personal_data, message FROM input_rows""",
        ),
    ),
    Step(
        "content_erasures",
        BulkColumns("position bigint, keep_message boolean"),
        (
            # An UPDATE, because SQLite rebalances pages after a DELETE and leaves copies of neighbouring rows.
            """UPDATE sendbook_content SET personal_data = NULL, message = NULL
            WHERE position IN (SELECT position FROM input_rows WHERE NOT keep_message)""",
            """UPDATE sendbook_content SET personal_data = NULL
            WHERE position IN (SELECT position FROM input_rows WHERE keep_message)""",
        ),
    ),
    Step(
        "schedule_deletes",
        FIRST_POSITIONS,
        ("DELETE FROM sendbook_schedule WHERE first_position IN (SELECT first_position FROM input_rows)",),
    ),
    Step(
        "group_head_resets",
        _ORDERING_GROUPS,
        (
            """UPDATE sendbook_schedule SET is_group_head = false
            WHERE is_group_head AND ordering_group IN (SELECT ordering_group FROM input_rows)""",
        ),
    ),
    Step("schedule_inserts", _SCHEDULE_ROWS, (_INSERT_SCHEDULE_ROWS,)),
    # Releases the lease and keeps the ordering group. An upsert, unlike UPDATE FROM, has no join to plan.
    Step(
        "schedule_updates",
        _SCHEDULE_ROWS,
        (
            f"""{_INSERT_SCHEDULE_ROWS} WHERE true ON CONFLICT (first_position) DO UPDATE SET owner = NULL,
            parked = false, partition_key = excluded.partition_key, ready = excluded.ready, due_at = excluded.due_at,
            wake_at = excluded.wake_at, expires_at = excluded.expires_at, started = excluded.started""",
        ),
    ),
    # Only the head row of an ordering group is claimable. A row stays the head from its first claim until it closes.
    Step(
        "changed_groups",
        _ORDERING_GROUPS,
        (
            f"""UPDATE sendbook_schedule SET is_group_head = false WHERE NOT started AND owner IS NULL
            AND first_position IN (SELECT {_GROUP_HEAD} FROM input_rows WHERE {_GROUP_HEAD} <> {_LOWEST_IN_GROUP})""",
            f"""UPDATE sendbook_schedule SET is_group_head = true
            WHERE first_position IN (SELECT {_LOWEST_IN_GROUP} FROM input_rows WHERE {_GROUP_HEAD} IS NULL)""",
        ),
    ),
    Step("inbox_deletes", _INBOX_IDS, ("DELETE FROM sendbook_inbox WHERE id IN (SELECT id FROM input_rows)",)),
)
