"""Cursor pagination for the console's tables."""

from collections.abc import Iterable
from itertools import islice

from sendbook.projections.queries.status import DeliveryStatus
from sendbook.projections.queries.suppressions import Suppression

PAGE_SIZE = 25


def paginate_rows[Row: (DeliveryStatus, Suppression)](rows: Iterable[Row]) -> tuple[list[Row], int | None]:
    """Return the first PAGE_SIZE rows, and the cursor of the next page, or None if there is none."""
    fetched_rows = list(islice(rows, PAGE_SIZE + 1))
    next_cursor = fetched_rows[PAGE_SIZE - 1].cursor if len(fetched_rows) > PAGE_SIZE else None
    return fetched_rows[:PAGE_SIZE], next_cursor
