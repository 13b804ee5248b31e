"""Finds the schedule rows that precede a row in its ordering group."""

from sendbook.ledger.store.backends.base import Database

_SELECT_ROW = """SELECT ordering_group, sequence, due_at FROM sendbook_schedule
    WHERE first_position = $1 AND NOT is_group_head"""
_SELECT_PREDECESSORS = """SELECT first_position FROM sendbook_schedule
    WHERE ordering_group = $1 AND (sequence, due_at, first_position) < ($2, $3, $4)
    ORDER BY sequence DESC, due_at DESC, first_position DESC LIMIT $5"""


def list_predecessors(database: Database, first_position: int, limit: int) -> list[int]:
    """Return the first positions of the nearest `limit` rows that sort before this one. A group's head has none."""
    if not (rows := database.fetch_rows(_SELECT_ROW, first_position)):
        return []
    return [position for (position,) in database.fetch_rows(_SELECT_PREDECESSORS, *rows[0], first_position, limit)]
