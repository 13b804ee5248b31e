"""Counts the deliveries of a selection that may have arrived."""

from collections.abc import Iterable
from itertools import batched

from sendbook.ledger.domain import events as ev
from sendbook.ledger.store.backends.base import FIRST_POSITIONS
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.search_plan import PAGE_SIZE

# Most dead letters have only failed attempts, and no receipt or restore. Those need no replay.
_SELECT_CANDIDATES = f"""SELECT first_position FROM sendbook_log
    WHERE first_position IN (SELECT first_position FROM input_rows) AND position + 0 <= $1 GROUP BY first_position
    HAVING count(*) FILTER (WHERE type = '{ev.AttemptStarted.type}')
        <> count(*) FILTER (WHERE type = '{ev.AttemptFailed.type}')
    OR count(*) FILTER (WHERE type IN ('{ev.AttemptUncertain.type}', '{ev.SinkAccepted.type}',
        '{ev.ReceiptRecorded.type}', '{ev.DeliveryRestored.type}')) > 0"""


def count_possible_arrivals(store: Store, first_positions: Iterable[int], position: int) -> int:
    """Return the number of the deliveries at `first_positions` that had `may_have_arrived` at `position`."""
    count = 0
    for page in batched(first_positions, PAGE_SIZE, strict=False):
        rows = store.database.fetch_bulk(FIRST_POSITIONS, [(first,) for first in page], _SELECT_CANDIDATES, position)
        candidates = store.repository.get_deliveries_at([first for (first,) in rows], position)
        count += sum(delivery.may_have_arrived for delivery in candidates.values())
    return count
