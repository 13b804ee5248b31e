"""The log, as an application recorder of the eventsourcing library."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast, override
from uuid import UUID

from eventsourcing.persistence import ApplicationRecorder, IntegrityError, StoredEvent, Subscription

from sendbook.ledger.domain.errors import StoreUnavailable
from sendbook.ledger.store.backends.base import (
    FIRST_POSITIONS,
    POSITIONS,
    PREPARED_MARKER,
    STREAM_IDS,
    BulkColumns,
    ConnectionLost,
    Database,
)
from sendbook.ledger.store.rows import LogRow, to_named_rows
from sendbook.ledger.store.subscription import PollingSubscription
from sendbook.ledger.store.write_set import CHECK_STEPS, FIRST_POSITION_OF_STREAM, SELECT_HEAD, AppendResult, WriteSet

MAX_POSITION = 2**63 - 1
LOG_COLUMNS = ", ".join(f"l.{name}" for name in LogRow._fields)

_SELECT = f"SELECT {LOG_COLUMNS} FROM sendbook_log l"
_SELECT_RANGE = f"{_SELECT} WHERE position > $1 AND position <= $2 ORDER BY position{PREPARED_MARKER}"
_SELECT_BY_POSITION = f"{_SELECT} WHERE position IN (SELECT position FROM input_rows)"
_SELECT_BY_STREAM_ID = f"{_SELECT} WHERE first_position IN (SELECT {FIRST_POSITION_OF_STREAM} FROM input_rows)"
_SELECT_LAST_BY_STREAM_ID = f"""{_SELECT} WHERE position IN (SELECT (SELECT position FROM sendbook_log
    WHERE first_position = {FIRST_POSITION_OF_STREAM} ORDER BY version DESC LIMIT 1) FROM input_rows)"""
_SELECT_BY_FIRST_POSITION = f"""{_SELECT}
    WHERE first_position IN (SELECT first_position FROM input_rows) AND position + 0 <= $1"""
_TOPIC_SCAN_PAGE_SIZE = 1000
_RECONNECT_DELAYS_SECONDS = (0, 0.1, 0.4, 1.5)


class LogRecorder(ApplicationRecorder):
    """Positions count from 1 with no gaps, in commit order. Every read returns its rows in that order."""

    def __init__(self, database: Database) -> None:
        self.database = database

    @override
    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> Sequence[int]:
        """Append the events atomically with the keyword `write_set`, and return their positions.

        With a `write_set`, the events are LogRows with provisional positions. Without one, they are checked only
        against the current versions of their streams. Raise IntegrityError, and write nothing, if a check fails.
        """
        write_set: WriteSet | None = kwargs.get("write_set")
        if write_set is None:
            write_set = self._build_write_set(stored_events)
        else:
            write_set.events = cast(Sequence[LogRow], stored_events)
        result = write_set.result = self.append_write_set(write_set)
        if result is None:
            raise IntegrityError("another writer changed a stream, lease or inbox row that this append depends on")
        return list(range(result.previous_head + 1, result.previous_head + 1 + len(stored_events)))

    def _build_write_set(self, stored_events: Sequence[StoredEvent]) -> WriteSet:
        stream_ids = [_to_stream_id(event.originator_id) for event in stored_events]
        last_rows = {row.stream_id: row for row in self.select_streams(set(stream_ids), last=1)}
        write_set = WriteSet(
            expected_absent=list(set(stream_ids) - last_rows.keys()),
            expected_versions={row.first_position: row.version for row in last_rows.values()},
        )
        rows: list[LogRow] = []
        for stream_id, event in zip(stream_ids, stored_events, strict=True):
            position, version, previous = -len(rows) - 1, event.originator_version, last_rows.get(stream_id)
            if previous and version <= previous.version:
                raise IntegrityError(f"stream {stream_id.hex()} already has version {version}")
            first_position = previous.first_position if previous else position
            last_rows[stream_id] = LogRow(position, first_position, 0, version, stream_id, event.topic, event.state)
            rows.append(last_rows[stream_id])
        write_set.events = rows
        return write_set

    def append_write_set(self, write_set: WriteSet) -> AppendResult | None:
        """Write all of `write_set` durably, or write nothing and return None if one of its checks fails."""
        try:
            return self.database.append_write_set(write_set)
        except ConnectionLost as error:
            last_error: StoreUnavailable = error
        # The append may have committed. Repeating it is safe, because its checks then fail.
        for delay_seconds in _RECONNECT_DELAYS_SECONDS:
            time.sleep(delay_seconds)
            try:
                return self.database.append_write_set(write_set) or self._find_committed_append(write_set)
            except StoreUnavailable as error:
                last_error = error
        raise last_error

    def _find_committed_append(self, write_set: WriteSet) -> AppendResult | None:
        """Return the result of an earlier append of `write_set` whose reply was lost, or None if there was none."""
        events = write_set.events
        if not events:
            return None
        first = next((r for r in self.select_streams([events[0].stream_id]) if r.version == events[0].version), None)
        if first is None:
            return None
        stored = self.select_page(first.position - 1, len(events))
        if list(map(_get_event_identity, stored)) != list(map(_get_event_identity, events)):
            return None
        # Two workers can produce identical attempt-started events, and only the lease tells which one committed.
        released = {*write_set.schedule_deletes, *(row.first_position for row in write_set.schedule_updates)}
        retained = {key: owner for key, owner in write_set.expected_leases.items() if key not in released}
        for step, rows in WriteSet(expected_leases=retained).list_steps(CHECK_STEPS):
            if any(self.database.fetch_bulk(step.columns, rows, statement) for statement in step.statements):
                return None
        return AppendResult(first.position - 1, first.recorded_at_ms)

    @override
    def select_events(  # type: ignore[override]
        self,
        originator_id: UUID | str,
        *,
        gt: int | None = None,
        lte: int | None = None,
        desc: bool = False,
        limit: int | None = None,
    ) -> list[LogRow]:
        after_version, max_version = -1 if gt is None else gt, MAX_POSITION if lte is None else lte
        rows = self.select_streams([_to_stream_id(originator_id)])
        rows = [row for row in rows if after_version < row.version <= max_version]
        return (rows[::-1] if desc else rows)[:limit]

    @override
    def select_notifications(  # type: ignore[override]
        self,
        start: int | None,
        limit: int,
        stop: int | None = None,
        topics: Sequence[str] = (),
        *,
        inclusive_of_start: bool = True,
    ) -> list[LogRow]:
        after, until = max(0, (start or 0) - inclusive_of_start), MAX_POSITION if stop is None else stop
        if not topics:
            return self.select_page(after, min(limit, until - after))
        matches: list[LogRow] = []
        for rows in self.iter_pages(after, until, _TOPIC_SCAN_PAGE_SIZE):
            matches += (row for row in rows if row.type in topics)
            if len(matches) >= limit:
                break
        return matches[:limit]

    @override
    def max_notification_id(self) -> int | None:
        return self.get_head_position() or None

    @override
    def subscribe(self, gt: int | None = None, topics: Sequence[str] = ()) -> Subscription[ApplicationRecorder]:
        return PollingSubscription(self, gt, topics)

    def get_head_position(self) -> int:
        """Return the position of the last event, or 0 if the log is empty."""
        rows = self.database.fetch_rows(SELECT_HEAD + PREPARED_MARKER)
        return rows[0][0] if rows else 0

    def select_page(self, after: int, limit: int) -> list[LogRow]:
        """Return up to `limit` events that follow the position `after`."""
        return to_named_rows(LogRow, self.database.fetch_rows(_SELECT_RANGE, after, min(after + limit, MAX_POSITION)))

    def iter_pages(self, after: int = 0, until: int = MAX_POSITION, page_size: int = 2000) -> Iterator[list[LogRow]]:
        while after < until and (rows := self.select_page(after, min(page_size, until - after))):
            yield rows
            after = rows[-1].position

    def select_at(self, positions: Iterable[int]) -> list[LogRow]:
        return self._select_bulk(POSITIONS, positions, _SELECT_BY_POSITION)

    def select_streams(self, stream_ids: Iterable[bytes], *, last: int | None = None) -> list[LogRow]:
        """Return all events of the streams, or only the `last` events of each."""
        sql = _SELECT_BY_STREAM_ID if last is None else _SELECT_LAST_BY_STREAM_ID
        rows = self._select_bulk(STREAM_IDS, stream_ids, sql)
        if last is None or last == 1:
            return rows
        sql = f"{_SELECT} WHERE first_position = $1 AND version > $2"
        tails = (self.database.fetch_rows(sql, row.first_position, row.version - last) for row in rows)
        return to_named_rows(LogRow, sorted([*tail for tail in tails]))

    def select_streams_at(self, first_positions: Iterable[int], until: int = MAX_POSITION) -> list[LogRow]:
        """Return the events, up to the position `until`, of the streams that begin at `first_positions`."""
        return self._select_bulk(FIRST_POSITIONS, first_positions, _SELECT_BY_FIRST_POSITION, until)

    def _select_bulk(self, columns: BulkColumns, keys: Iterable[object], sql: str, *params: int) -> list[LogRow]:
        rows = self.database.fetch_bulk(columns, [(key,) for key in keys], sql + PREPARED_MARKER, *params)
        return to_named_rows(LogRow, sorted(rows))

    def find_last_position_at(self, time_ms: int) -> int:
        """Return the last position recorded at or before `time_ms`, by bisection: times never decrease in the log."""
        low, high = 0, self.get_head_position()
        while low < high:
            middle = (low + high + 1) // 2
            sql = "SELECT recorded_at_ms FROM sendbook_log WHERE position = $1"
            [(recorded_at_ms,)] = self.database.fetch_rows(sql, middle)
            low, high = (middle, high) if recorded_at_ms <= time_ms else (low, middle - 1)
        return low


def _to_stream_id(originator_id: UUID | str) -> bytes:
    return (UUID(originator_id) if isinstance(originator_id, str) else originator_id).bytes


def _get_event_identity(row: LogRow) -> tuple[bytes, int, str, bytes]:
    """Return the fields that do not depend on where and when the row was appended."""
    return row.stream_id, row.version, row.type, row.data
