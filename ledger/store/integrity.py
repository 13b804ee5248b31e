"""The queries with which `verify` checks the log, the content table and the schedule."""

from collections.abc import Iterable, Iterator
from typing import cast

from sendbook.ledger.domain.events import ContentErased
from sendbook.ledger.store.backends.base import FIRST_POSITIONS, BulkColumns, Database
from sendbook.ledger.store.recorder import LOG_COLUMNS
from sendbook.ledger.store.rows import LogRow, to_named_rows
from sendbook.ledger.store.snapshot import iter_query_pages

# This check runs in the database, because a stream's previous event can be any distance back in the log.
# The "+ 0" stops a planner with stale statistics from choosing the index on position.
_SELECT_VERSION_ERRORS = """SELECT l.position FROM sendbook_log l WHERE l.position >= $1 AND l.position <= $2
    AND NOT CASE WHEN l.first_position = l.position THEN l.version = 1 AND 1 = (
        SELECT count(*) FROM sendbook_log p WHERE p.stream_id = l.stream_id AND p.first_position = p.position)
    ELSE 1 = (
        SELECT count(*) FROM sendbook_log p WHERE p.first_position = l.first_position AND p.version >= l.version - 1
        AND p.version <= l.version AND p.position + 0 < l.position AND p.stream_id = l.stream_id) END
    ORDER BY l.position"""
_STREAM_IDS = BulkColumns("stream_id bytea")
_IS_ERASURE = f"type = '{ContentErased.type}'"
_SELECT_ERASURES = f"""SELECT {LOG_COLUMNS} FROM sendbook_log l
    WHERE first_position IN (SELECT first_position FROM input_rows) AND {_IS_ERASURE}"""
_SELECT_ERASED_STREAMS = f"""SELECT stream_id FROM sendbook_log head
    WHERE stream_id IN (SELECT stream_id FROM input_rows) AND first_position = position
    AND EXISTS (SELECT 1 FROM sendbook_log WHERE {_IS_ERASURE} AND first_position = head.first_position)"""


def find_version_errors(database: Database, start: int, stop: int) -> list[int]:
    """Return the positions from `start` to `stop`, inclusive, whose event is not the next version of its stream."""
    return [position for (position,) in database.fetch_rows(_SELECT_VERSION_ERRORS, start, stop)]


def select_erasures(database: Database, first_positions: Iterable[int]) -> list[LogRow]:
    """Return the ContentErased rows of the streams that start at `first_positions`."""
    keys = [(first_position,) for first_position in first_positions]
    return to_named_rows(LogRow, database.fetch_bulk(FIRST_POSITIONS, keys, _SELECT_ERASURES))


def count_erased_streams(database: Database, stream_ids: Iterable[bytes]) -> int:
    """Return how many of `stream_ids` have a ContentErased event."""
    return len(database.fetch_bulk(_STREAM_IDS, [(stream_id,) for stream_id in stream_ids], _SELECT_ERASED_STREAMS))


def find_content_after(database: Database, position: int) -> int | None:
    """Return the lowest position after `position` that has a content row, or None."""
    rows = database.fetch_rows("SELECT min(position) FROM sendbook_content WHERE position > $1", position)
    [(next_position,)] = rows
    return cast(int | None, next_position)


def iter_schedule_position_pages(database: Database) -> Iterator[list[int]]:
    """Yield the `first_position` of every schedule row, in any order. Requires an open snapshot."""
    for rows in iter_query_pages(database, "SELECT first_position FROM sendbook_schedule"):
        yield [first_position for (first_position,) in rows]
