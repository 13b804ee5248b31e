"""Reads the number of dead letters for each channel and cause."""

from typing import NamedTuple

from sendbook.ledger.store.rows import to_named_rows
from sendbook.ledger.store.store import Store


class DeadLetterGroup(NamedTuple):
    channel: str
    cause: str
    deliveries: int


def count_dead_letters(store: Store, channel: str | None, tenant: str | None) -> list[DeadLetterGroup]:
    """Return the groups that match `channel` and `tenant`, largest first."""
    sql = """SELECT channel, cause, n FROM sendbook_dead_letters
        WHERE tenant = $1 AND ($2 = '' OR channel = $2) ORDER BY n DESC, channel, cause"""
    return to_named_rows(DeadLetterGroup, store.database.fetch_rows(sql, tenant or "", channel or ""))
