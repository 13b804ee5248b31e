"""Parks the rows behind a destination's open breaker outside the ready index, where no dispatch cycle scans them.

Each partition with parked rows has a wake time in sendbook_parked_partitions. A transaction locks that row before it
parks or unparks any, so no parked row is left without one. A parked row still becomes overdue at its deadline.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from sendbook.ledger.store.backends.base import FIRST_POSITIONS, BulkColumns, Database

SELECT_OLDEST_READY = """SELECT first_position FROM sendbook_schedule WHERE ready AND is_group_head
    AND partition_key = {partition_key} ORDER BY due_at, first_position LIMIT {row_limit}"""
_SELECT_PARKED = """SELECT first_position FROM sendbook_schedule WHERE parked AND partition_key = {{partition_key}}
    AND {condition} ORDER BY started, due_at, first_position LIMIT {{row_limit}}"""
_SET_PARKED = """UPDATE sendbook_schedule SET ready = NOT {parked}, parked = {parked}
    WHERE first_position IN ({{positions}}) RETURNING 1"""
_WAKE_TIMES = BulkColumns("partition_key text, destination text, wake_at bigint")
_UPSERT_WAKE_TIMES = """INSERT INTO sendbook_parked_partitions (partition_key, destination, wake_at)
    SELECT * FROM input_rows WHERE true ON CONFLICT (partition_key) DO UPDATE SET wake_at = excluded.wake_at"""
_DELETE_EMPTY = """DELETE FROM sendbook_parked_partitions WHERE partition_key IN (SELECT partition_key FROM input_rows
    WHERE (SELECT 1 FROM sendbook_schedule s WHERE parked AND s.partition_key = input_rows.partition_key
    ORDER BY started, due_at, first_position LIMIT 1) IS NULL)"""
_SELECT_STRANDED = """SELECT first_position FROM sendbook_schedule s
    WHERE first_position IN (SELECT first_position FROM input_rows) AND parked IS TRUE
    AND (SELECT 1 FROM sendbook_parked_partitions p WHERE p.partition_key = s.partition_key) IS NULL"""
# Bounds the duration of one transaction. The next dispatch cycle continues with the remaining rows.
_MAX_ROWS_PER_STATEMENT = 20_000


class WakeTime(NamedTuple):
    partition_key: str
    destination: str
    wake_at: int


class PartitionParking:
    def __init__(self, database: Database) -> None:
        self._database = database

    def open_transaction(self) -> AbstractContextManager[None]:
        """If a crash loses the commit, the next dispatch cycle makes the same changes again."""
        return self._database.transaction(durable=False)

    def park_partitions(self, wake_times: Sequence[WakeTime]) -> int:
        """Park the ready rows of each partition, and return their number."""
        with self.open_transaction():
            self._database.execute_bulk(_WAKE_TIMES, sorted(wake_times), _UPSERT_WAKE_TIMES)
            keys = [wake_time.partition_key for wake_time in wake_times]
            return self._set_parked(keys, SELECT_OLDEST_READY, "true", _MAX_ROWS_PER_STATEMENT // len(keys) + 1)

    def lock_due_partitions(self, now_ms: int, limit: int) -> list[str]:
        """Return the partitions whose wake time has come. Requires an open transaction."""
        sql = "SELECT partition_key FROM sendbook_parked_partitions s WHERE wake_at <= $1 ORDER BY wake_at"
        sql += f", partition_key LIMIT $2 {self._database.skip_locked_clause}"
        return [key for (key,) in self._database.fetch_rows(sql, now_ms, limit)]

    def unpark_rows(self, partition_keys: Collection[str]) -> int:
        """Make the parked rows of locked partitions ready, and return their number."""
        row_limit = _MAX_ROWS_PER_STATEMENT // (len(partition_keys) or 1) + 1
        return self._set_parked(partition_keys, _SELECT_PARKED.format(condition="true"), "false", row_limit)

    def unpark_probe_rows(self, partition_keys: Collection[str]) -> int:
        """Make one row of each locked partition ready, preferring one that has had no attempt."""
        return self._set_parked(partition_keys, _SELECT_PARKED.format(condition="is_group_head"), "false", 1)

    def update_wake_times(self, wake_times: Sequence[WakeTime]) -> None:
        """Set the wake times of locked partitions, and drop those that have no parked rows left."""
        self._database.execute_bulk(_WAKE_TIMES, wake_times, _UPSERT_WAKE_TIMES)
        self._database.execute_bulk(_WAKE_TIMES, wake_times, _DELETE_EMPTY)

    def wake_destination(self, destination: str) -> None:
        sql = "UPDATE sendbook_parked_partitions SET wake_at = 0 WHERE destination = $1"
        self._database.execute_write(sql, destination)

    def has_parked_rows(self, destination: str) -> bool:
        sql = "SELECT 1 FROM sendbook_parked_partitions WHERE destination = $1 LIMIT 1"
        return bool(self._database.fetch_rows(sql, destination))

    def find_stranded_rows(self, positions: Iterable[int]) -> set[int]:
        """Return the parked rows whose partition has no wake time, which only damage to the database can cause."""
        rows = self._database.fetch_bulk(FIRST_POSITIONS, [(position,) for position in positions], _SELECT_STRANDED)
        return {position for (position,) in rows}

    def _set_parked(self, partition_keys: Collection[str], select_sql: str, parked: str, row_limit: int) -> int:
        quotas = dict.fromkeys(partition_keys, row_limit)
        return len(self._database.lease_oldest_rows(quotas, select_sql, _SET_PARKED.format(parked=parked)))
