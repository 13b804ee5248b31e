"""The schedule: one row for each open delivery. Appends insert and delete rows, and this module leases them.

A row is ready, parked, waiting or leased. Its `wake_at` is its deadline in the first two states, and otherwise its due
time or the end of its lease. `expires_at` is the deadline: the expiry, or the earlier end of a fallback step.

A queue holds the ready rows of one channel, priority and tenant. It has a partition for each destination, and for each
paced bulk retry.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.notification import MAX_PRIORITY
from sendbook.ledger.store.backends.base import FIRST_POSITIONS, PREPARED_MARKER, BulkColumns, Database, Row
from sendbook.ledger.store.parking import SELECT_OLDEST_READY, PartitionParking
from sendbook.ledger.store.rows import ScheduleRow, to_named_rows

# The owner of a lease that a rebuild restored. The worker that renews it first takes it.
UNKNOWN_OWNER = 0

_PARTITION_RANGES = BulkColumns("after text, before text, row_limit bigint")
_NEXT_PARTITION = """(SELECT partition_key FROM sendbook_schedule WHERE ready AND is_group_head
    AND partition_key > {after} AND partition_key < {before} ORDER BY partition_key LIMIT 1)"""
# A loose index scan.
_SELECT_READY_PARTITIONS = f""", scan(partition_key, before, row_limit) AS (
        SELECT {_NEXT_PARTITION.format(after="input_rows.after", before="input_rows.before")}, before, row_limit
        FROM input_rows
        UNION ALL
        SELECT {_NEXT_PARTITION.format(after="scan.partition_key", before="scan.before")}, before, row_limit - 1
        FROM scan WHERE partition_key IS NOT NULL AND row_limit > 1)
    SELECT partition_key FROM scan WHERE partition_key IS NOT NULL{PREPARED_MARKER}"""
# The upper bound of the queue of `scan.partition_key`, as `get_upper_bound` computes it.
_QUEUE_END = "rtrim(scan.partition_key, '0123456789abcdef:') || '~'"
# The same scan over the first partition of each queue.
_SELECT_READY_QUEUES = f""", scan(partition_key, before, row_limit) AS (
        SELECT {_NEXT_PARTITION.format(after="input_rows.after", before="input_rows.before")}, before, row_limit
        FROM input_rows
        UNION ALL
        SELECT {_NEXT_PARTITION.format(after=_QUEUE_END, before="scan.before")}, before, row_limit - 1
        FROM scan WHERE partition_key IS NOT NULL AND row_limit > 1)
    SELECT partition_key, {_NEXT_PARTITION.format(after="scan.partition_key", before=_QUEUE_END)} IS NOT NULL
    FROM scan WHERE partition_key IS NOT NULL{PREPARED_MARKER}"""
_PARTITION_KEYS = BulkColumns("partition_key text")
_OLDEST_ROW = """(SELECT first_position FROM sendbook_schedule WHERE ready AND is_group_head
    AND partition_key = input_rows.partition_key AND {condition} ORDER BY due_at, first_position LIMIT 1)"""
_SELECT_PROBE_ROWS = f"""SELECT partition_key, first_position, started FROM sendbook_schedule WHERE first_position IN
    (SELECT coalesce({_OLDEST_ROW.format(condition="NOT started")}, {_OLDEST_ROW.format(condition="started")})
    FROM input_rows)"""
_SELECT_NEXT_WAKE_TIMES = """SELECT (SELECT min(wake_at) FROM sendbook_schedule WHERE wake_at > $1),
    (SELECT min(wake_at) FROM sendbook_parked_partitions WHERE wake_at > $1)"""
_IS_OVERDUE = "(s.wake_at + 0 >= s.expires_at OR s.owner IS NOT NULL)"
# The row with position 0 stands for the parked partitions that are due.
_SELECT_DUE_ROWS = f"""SELECT * FROM (SELECT first_position, {_IS_OVERDUE} FROM sendbook_schedule s
        WHERE wake_at <= $1 ORDER BY wake_at, first_position + 0 LIMIT $2) due
    UNION ALL SELECT 0, NULL WHERE (SELECT min(wake_at) FROM sendbook_parked_partitions) <= $1{PREPARED_MARKER}"""
_FROM_INPUT_ROWS = "FROM sendbook_schedule s WHERE s.first_position IN (SELECT first_position FROM input_rows)"
_LEASE = """UPDATE sendbook_schedule SET owner = $1, ready = false, parked = false, wake_at = $2
    WHERE first_position IN ({positions})"""
_PROMOTE = "UPDATE sendbook_schedule SET ready = true, wake_at = expires_at WHERE first_position IN ({positions})"
# Ends the tenant in a partition key. A tenant cannot contain it.
_TENANT_END = "\x1f"
# A row that became due this recently may have been missed by the last scan.
_WAKE_TOLERANCE_MS = 50


class QueuePartition(NamedTuple):
    """`rank` sorts the highest priority first. `tenant` and `destination` are empty if the delivery has none."""

    channel: str
    rank: str
    tenant: str
    destination: str
    pace: tuple[int, int] | None
    """The ID of a bulk retry, and its interval in microseconds."""
    queue_key: str
    """The prefix that the partitions of one queue share."""

    @staticmethod
    @lru_cache(maxsize=8192)
    def parse_key(partition_key: str) -> QueuePartition:
        head, _, tail = partition_key.partition(_TENANT_END)
        channel, rank, tenant = head.split(" ", 2)
        destination, *pace_fields = tail.split(":")
        pace = (int(pace_fields[0]), int(pace_fields[1])) if pace_fields else None
        return QueuePartition(channel, rank, tenant, destination, pace, head + _TENANT_END)


class ProbeRow(NamedTuple):
    """The row of a partition that is best suited for a probe."""

    partition_key: str
    first_position: int
    started: bool


class DueRows(NamedTuple):
    promoted_count: int
    overdue: list[int]
    """The rows that are past their deadline or their lease."""
    has_parked_partitions: bool
    """True if the wake time of a parked partition has come."""


def get_partition_key(delivery: Delivery) -> str:
    intent = delivery.intent
    key = _format_partition_key(intent.channel, intent.priority, delivery.destination, intent.tenant)
    if delivery.pace and not delivery.current_attempts:
        return "{}:{}:{}".format(key, *delivery.pace)
    return key


@lru_cache(maxsize=8192)
def _format_partition_key(channel: str, priority: int, destination: str, tenant: str | None) -> str:
    return f"{channel} {MAX_PRIORITY - priority:03} {tenant or ''}{_TENANT_END}{destination}"


def get_partition_bounds(prefix: str) -> tuple[str, str]:
    """Return the exclusive bounds of the partition keys under `prefix`: a channel, or a channel and a rank."""
    return f"{prefix} ", f"{prefix}!"


def get_queue_bounds(queue_key: str) -> tuple[str, str]:
    """Return the exclusive bounds of the queue's partition keys. One without a destination equals `queue_key`."""
    return queue_key[:-1] + "\x1e", get_upper_bound(queue_key)


def get_upper_bound(prefix: str) -> str:
    """Return a key that follows all those under `prefix`: a queue key, or one with a host digest."""
    return prefix + "~"


def build_schedule_row(
    delivery: Delivery, now_ms: int, ordering_group: bytes | None = None, sequence: int | None = None
) -> ScheduleRow:
    """Return the unleased row of an open delivery."""
    due_at, deadline_at = delivery.due_at, delivery.deadline_at
    ready = due_at <= now_ms
    # The review of an uncertain attempt may come after the expiry, but not after the end of a fallback step.
    wakes_at_deadline = ready or deadline_at < min(due_at, delivery.expires_at)
    started = len(delivery.attempts) > delivery.first_current_attempt_index
    fields = (
        delivery.first_position,
        get_partition_key(delivery),
        ready,
        due_at,
        deadline_at if wakes_at_deadline else due_at,
        deadline_at,
        None,
        ordering_group,
        sequence,
        started,
    )
    return tuple.__new__(ScheduleRow, fields)  # A third of the cost of ScheduleRow(...).


class Schedule:
    """Rows are identified by the first position of their delivery's stream."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.parking = PartitionParking(database)

    def list_ready_partitions(self, ranges: Sequence[tuple[str, str, int]]) -> list[str]:
        """Return the first keys with ready rows in each (after, before, limit) range, at one index probe a key."""
        return sorted(key for (key,) in self._database.fetch_bulk(_PARTITION_RANGES, ranges, _SELECT_READY_PARTITIONS))

    def list_ready_queues(self, ranges: Sequence[tuple[str, str, int]]) -> list[tuple[str, bool]]:
        """As `list_ready_partitions`, with only the first key of each queue, and whether the queue has more."""
        return sorted(self._database.fetch_bulk(_PARTITION_RANGES, ranges, _SELECT_READY_QUEUES))

    def find_probe_rows(self, partition_keys: Iterable[str]) -> list[ProbeRow]:
        """Return the oldest ready row of each partition, preferring one that has had no attempt."""
        rows = self._database.fetch_bulk(_PARTITION_KEYS, [(key,) for key in partition_keys], _SELECT_PROBE_ROWS)
        return to_named_rows(ProbeRow, sorted(rows))

    def sample_probe_rows(self, partition_key: str, limit: int) -> list[ProbeRow]:
        """Return the `limit` oldest ready rows of the partition, followed by its `limit` newest."""
        sql = """SELECT partition_key, first_position, started FROM sendbook_schedule
            WHERE ready AND is_group_head AND partition_key = $1 ORDER BY due_at {0}, first_position {0} LIMIT $2"""
        rows = [*self._database.fetch_rows(sql.format(order), partition_key, limit) for order in ("ASC", "DESC")]
        return to_named_rows(ProbeRow, dict.fromkeys(rows))

    def list_ready_channels(self) -> list[str]:
        channels: list[str] = []
        after = ""
        while partition_keys := self.list_ready_partitions([(after, "\x7f", 1)]):
            channels.append(QueuePartition.parse_key(partition_keys[0]).channel)
            _, after = get_partition_bounds(channels[-1])
        return channels

    def acquire_leases(self, quotas: Mapping[str, int], owner: int, until_ms: int) -> dict[str, list[int]]:
        """Lease up to `quotas[key]` of the oldest ready rows in each partition. Return the rows by partition key."""
        update_sql = f"{_LEASE} RETURNING partition_key, first_position"
        leased: dict[str, list[int]] = defaultdict(list)
        for key, position in self._database.lease_oldest_rows(quotas, SELECT_OLDEST_READY, update_sql, owner, until_ms):
            leased[key].append(position)
        return leased

    def acquire_ready_rows(self, positions: Iterable[int], owner: int, until_ms: int) -> list[int]:
        """Lease and return the rows that are still ready."""
        return self._update_rows(_LEASE, positions, "(s.ready AND s.is_group_head) IS TRUE", owner, until_ms)

    def get_next_wake_time(self, now_ms: int) -> int | None:
        """Return the earliest time at which a row becomes due or overdue, or a parked partition wakes."""
        [wake_times] = self._database.fetch_rows(_SELECT_NEXT_WAKE_TIMES, now_ms - _WAKE_TOLERANCE_MS)
        return min((wake_at for wake_at in wake_times if wake_at is not None), default=None)

    def promote_due_rows(self, now_ms: int, limit: int) -> DueRows:
        """Make due rows ready, and report what else is due."""
        rows = self._database.fetch_rows(_SELECT_DUE_ROWS, now_ms, limit)
        due = [position for position, is_overdue in rows if position and not is_overdue]
        promoted = self._update_rows(_PROMOTE, due, f"s.wake_at + 0 <= $1 AND NOT {_IS_OVERDUE}", now_ms)
        return DueRows(len(promoted), [position for position, is_overdue in rows if is_overdue], (0, None) in rows)

    def acquire_overdue_rows(self, positions: Iterable[int], now_ms: int, owner: int, until_ms: int) -> list[int]:
        """Lease and return the rows that are still past their deadline or their lease."""
        condition = f"s.wake_at + 0 <= $3 AND {_IS_OVERDUE}"
        return self._update_rows(_LEASE, positions, condition, owner, until_ms, now_ms)

    def renew_leases(self, positions: Iterable[int], owner: int, until_ms: int) -> list[int]:
        """Extend and return the leases that belong to `owner` or to UNKNOWN_OWNER."""
        return self._update_rows(_LEASE, positions, f"s.owner IN ($1, {UNKNOWN_OWNER})", owner, until_ms)

    def filter_owned(self, positions: Iterable[int], owner: int) -> list[int]:
        return [position for (position,) in self._select_rows("s.first_position", positions, "s.owner = $1", owner)]

    def find_blocked_by_ordering(self, positions: Iterable[int]) -> set[int]:
        """Return the rows that wait for an earlier delivery in their ordering group."""
        return {position for (position,) in self._select_rows("s.first_position", positions, "NOT s.is_group_head")}

    def get_rows(self, positions: Iterable[int]) -> dict[int, ScheduleRow]:
        rows = self._select_rows(", ".join(f"s.{name}" for name in ScheduleRow._fields), positions, "true")
        return {row.first_position: row for row in to_named_rows(ScheduleRow, rows)}

    def get_ordering_groups(self, positions: Iterable[int]) -> set[bytes]:
        return {group for (group,) in self._select_rows("s.ordering_group", positions, "s.ordering_group IS NOT NULL")}

    def list_leased_channels(self, until_ms: int) -> set[str]:
        """Return the channels that have a lease ending by `until_ms`. An index on `owner` would slow every claim."""
        sql = "SELECT DISTINCT partition_key FROM sendbook_schedule WHERE wake_at <= $1 AND owner IS NOT NULL"
        return {QueuePartition.parse_key(key).channel for (key,) in self._database.fetch_rows(sql, until_ms)}

    def iter_position_pages(self, page_size: int) -> Iterator[list[int]]:
        """Yield every row in ascending order. Rows may be changed between pages."""
        sql = "SELECT first_position FROM sendbook_schedule WHERE first_position > $1 ORDER BY first_position LIMIT $2"
        after = 0
        while positions := [position for (position,) in self._database.fetch_rows(sql, after, page_size)]:
            yield positions
            after = positions[-1]

    def is_empty(self) -> bool:
        sql = "SELECT first_position FROM sendbook_schedule ORDER BY first_position LIMIT 1"
        return not self._database.fetch_rows(sql)

    def _update_rows(self, update_sql: str, positions: Iterable[int], condition: str, *params: int) -> list[int]:
        # "wake_at + 0" in a condition keeps the planner on the primary key. Skipping locked rows prevents deadlocks
        # with an append.
        matching = f"SELECT s.first_position {_FROM_INPUT_ROWS} AND {condition} {self._database.skip_locked_clause}"
        sql = f"{update_sql.format(positions=matching)} RETURNING first_position"
        rows = self._database.execute_bulk(FIRST_POSITIONS, [(position,) for position in positions], sql, *params)
        return [position for (position,) in rows]

    def _select_rows(self, columns: str, positions: Iterable[int], condition: str, *params: int) -> list[Row]:
        sql = f"SELECT {columns} {_FROM_INPUT_ROWS} AND {condition}"
        return self._database.fetch_bulk(FIRST_POSITIONS, [(position,) for position in positions], sql, *params)
