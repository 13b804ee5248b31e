"""Reads the raw log from any position: as an iterator, or in pages that can be restricted to one tenant."""

import threading
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.store import Store

_POLL_INTERVAL_SECONDS = 0.05
# Bounds the work of one call for a tenant that has few events in a large log.
_MAX_SCANNED_EVENTS = 10_000
_TENANT_SCAN_PAGE_SIZE = 1000
# Only a stream that starts with one of these belongs to a single tenant. All tenants share a recipient's stream.
_TENANT_STREAM_FIRST_TYPES = frozenset(
    {ev.IntentRecorded.type, ev.DuplicateIgnored.type, ev.ConflictRefused.type, ev.ReceiptUnmatched.type}
)
_RECIPIENT_EVENT_TYPES = frozenset(
    {ev.RecipientSuppressed.type, ev.SuppressionLifted.type, ev.OptInRecorded.type, ev.ContentErased.type}
)


class LogEntry(BaseModel, frozen=True, defer_build=True):
    """`stream` is the delivery's ID, for the events of a delivery. `data` is the event as it is stored."""

    position: int
    at: datetime
    type: str
    stream: str
    version: int
    data: dict[str, Any]

    @classmethod
    def from_row(cls, row: LogRow) -> LogEntry:
        return cls(
            position=row.position,
            at=to_datetime(row.recorded_at_ms),
            type=row.type,
            stream=row.stream_id.hex(),
            version=row.version,
            data=from_json(row.data),
        )


class EventPage(BaseModel, frozen=True, defer_build=True):
    """Pass `cursor` as the next call's `after`. A tenant's page can be empty while `more` is true."""

    events: list[LogEntry]
    cursor: int
    more: bool


def iter_log_entries(store: Store, after: int, follow: bool, stop: threading.Event) -> Iterator[LogEntry]:
    """Yield the entries after the position `after`. With `follow`, poll for new ones until `stop` is set."""
    until = MAX_POSITION if follow else store.recorder.get_head_position()
    while True:
        for rows in store.recorder.iter_pages(after, until):
            yield from map(LogEntry.from_row, rows)
            after = rows[-1].position
        if not follow or stop.wait(_POLL_INTERVAL_SECONDS):
            return


def get_event_page(store: Store, after: int, limit: int, tenant: str | None) -> EventPage:
    """Return up to `limit` entries after the position `after`, only those of `tenant` unless it is None."""
    head, cursor = store.recorder.get_head_position(), after
    page_size = limit if tenant is None else _TENANT_SCAN_PAGE_SIZE
    matching_rows: list[LogRow] = []
    for rows in store.recorder.iter_pages(after, min(head, after + _MAX_SCANNED_EVENTS), page_size):
        matching_rows += rows if tenant is None else _filter_by_tenant(store, rows, tenant)
        if len(matching_rows) >= limit:
            cursor = matching_rows[limit - 1].position
            break
        cursor = rows[-1].position
    entries = [LogEntry.from_row(row) for row in matching_rows[:limit]]
    return EventPage(events=entries, cursor=cursor, more=cursor < head)


def _filter_by_tenant(store: Store, rows: list[LogRow], tenant: str) -> Iterator[LogRow]:
    # Only the first event of a delivery has its tenant.
    tenant_first_positions = {
        row.position
        for row in store.recorder.select_at({row.first_position for row in rows})
        if row.type in _TENANT_STREAM_FIRST_TYPES and _parse_tenant(row) == tenant
    }
    for row in rows:
        if row.first_position in tenant_first_positions:
            yield row
        elif row.type in _RECIPIENT_EVENT_TYPES and _parse_tenant(row) == tenant:
            # The version would reveal whether other tenants have suppressed the same address.
            yield row._replace(version=0)


def _parse_tenant(row: LogRow) -> object:
    return from_json(row.data).get("tenant")
