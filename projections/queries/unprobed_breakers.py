"""Finds the open breakers of destinations whose probe is overdue."""

from sendbook.ledger.store.store import Store

_SELECT_STALE = """SELECT stream_id FROM sendbook_log
    WHERE position IN (SELECT position FROM sendbook_holds WHERE destination <> '' AND probe_at <= $1)
    ORDER BY position"""


def list_unprobed_breakers(store: Store, before_ms: int) -> list[bytes]:
    """Return the stream ID of each destination's open breaker whose probe was due by `before_ms`."""
    return [stream_id for (stream_id,) in store.database.fetch_rows(_SELECT_STALE, before_ms)]
