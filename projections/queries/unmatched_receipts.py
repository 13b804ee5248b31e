"""Reads the receipts that matched no delivery when they were recorded."""

from collections.abc import Iterator
from datetime import datetime

from pydantic import BaseModel

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.receipt_rules import CONSENT_RECEIPT_KINDS
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.store.store import Store

_PAGE_SIZE = 1000


class UnmatchedReceipt(BaseModel, defer_build=True):
    """`applied` is True for an opt-out or opt-in that was applied to `to`, which needs no delivery."""

    position: int
    at: datetime
    kind: str
    channel: str | None
    tenant: str | None
    id: str | None
    provider_id: str | None
    code: str | None
    to: str | None
    detail: str | None
    applied: bool = False


def list_matchable_receipts(store: Store, limit: int) -> list[tuple[bytes, int]]:
    """Return the stream ID of each receipt whose delivery is now known, with that delivery's first position."""
    sql = """SELECT stream_id, delivery FROM sendbook_unmatched
        WHERE delivery IS NOT NULL ORDER BY first_position LIMIT $1"""
    return store.database.fetch_rows(sql, limit)


def iter_unmatched_receipts(store: Store, after: int = 0) -> Iterator[UnmatchedReceipt]:
    """Yield the unmatched receipts after the position `after`, oldest first."""
    sql = f"""SELECT first_position FROM sendbook_unmatched
        WHERE first_position > $1 ORDER BY first_position LIMIT {_PAGE_SIZE}"""
    while first_positions := [first_position for (first_position,) in store.database.fetch_rows(sql, after)]:
        after = first_positions[-1]
        personal_data_by_position = store.content.load_personal_data_at(first_positions)
        for recorded in map(store.mapper.to_domain_event, store.recorder.select_streams_at(first_positions)):
            if isinstance(event := recorded.event, ev.ReceiptUnmatched):
                personal_data = personal_data_by_position.get(recorded.position, {})
                fields = {name: getattr(event, name) for name in ("kind", "channel", "tenant", "provider_id", "code")}
                fields |= {name: personal_data.get(name) for name in ("id", "to", "detail")}
                fields["applied"] = event.kind in CONSENT_RECEIPT_KINDS and "to" in personal_data
                yield UnmatchedReceipt(position=recorded.position, at=to_datetime(recorded.recorded_at_ms), **fields)
