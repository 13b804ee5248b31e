"""Reads the active suppressions: by address from the recipient streams, or in pages through SuppressionsView."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from pydantic import BaseModel

from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.events.recipient import SuppressionOrigin
from sendbook.ledger.domain.recipient import Recipient, SuppressionEntry, SuppressionKey, SuppressionScope
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.store.store import Store
from sendbook.projections.views.unmatched_receipts import BLIND_INDEXES

_PAGE_SIZE = 30


class Suppression(BaseModel, defer_build=True):
    """`to` is None once the person has been erased. The suppression still applies.

    With neither `medium` nor `channel`, it covers every channel. `origin` is "provider" for an opt-out that an opt-in
    lifts, and "tenant" if a tenant's API key added it.
    """

    to: str | None
    tenant: str | None
    all_tenants: bool
    category: str | None
    source: str
    actor: str
    reason: str | None
    at: datetime
    cursor: int
    medium: Medium | None = None
    channel: str | None = None
    suppression_group: str | None = None
    origin: SuppressionOrigin | None = None

    def to_key(self) -> SuppressionKey:
        return SuppressionKey(SuppressionScope.from_attributes(self), self.source, self.origin)

    def describe_channels(self) -> str:
        """Return the channels that the suppression covers, as in "by email" or "on channel sms"."""
        parts = [
            self.medium and f"by {self.medium}",
            self.channel and f"on channel {self.channel}",
            self.suppression_group and f"in group {self.suppression_group}",
        ]
        return " and ".join(filter(None, parts)) or "on every channel"


def find_suppressions(store: Store, addresses: Iterable[str]) -> list[Suppression]:
    """Return the suppressions of `addresses`, newest first."""
    recipient_ids = [store.id_factory.compute_recipient_id(address) for address in addresses]
    recipients = store.repository.get_many(Recipient, recipient_ids).values()
    return _build_suppressions(store, [entry for recipient in recipients for entry in recipient.suppressions])


def iter_suppressions(store: Store, tenant: str | None, before: int) -> Iterator[Suppression]:
    """Yield the suppressions before the position `before`, newest first, only those of `tenant` if it is set."""
    # "+ 0" makes the planner use the tenant index instead of the primary key.
    order_by, tenant_filter, params = ("position + 0", "AND tenant = $2", [tenant]) if tenant else ("position", "", [])
    sql = f"""SELECT position, first_position FROM sendbook_suppressions WHERE {order_by} < $1 {tenant_filter}
        ORDER BY {order_by} DESC LIMIT {_PAGE_SIZE}"""
    while first_position_by_position := dict[int, int](store.database.fetch_rows(sql, before, *params)):
        before = min(first_position_by_position)
        log_rows = store.recorder.select_streams_at(set(first_position_by_position.values()))
        entries = [
            entry
            for recipient in store.repository.reconstruct_aggregates(Recipient, log_rows).values()
            for entry in recipient.suppressions
            if entry.position in first_position_by_position
        ]
        yield from _build_suppressions(store, entries)


def find_used_addresses(store: Store, addresses: Iterable[str], tenant: str | None) -> list[str]:
    """Return those of `addresses` that have a delivery, in `tenant` if it is set."""
    addresses_by_index = {store.id_factory.compute_blind_index("to", address): address for address in addresses}
    tenant_filter, params = ("AND tenant = $1", [tenant]) if tenant else ("", [])
    sql = f"""SELECT blind_index FROM input_rows
        WHERE EXISTS (SELECT 1 FROM sendbook_deliveries WHERE recipient = blind_index {tenant_filter})"""
    rows = store.database.fetch_bulk(BLIND_INDEXES, [(index,) for index in addresses_by_index], sql, *params)
    return sorted(addresses_by_index[blind_index] for (blind_index,) in rows)


def _build_suppressions(store: Store, entries: list[SuppressionEntry]) -> list[Suppression]:
    personal_data = store.content.load_personal_data_at(entry.position for entry in entries)
    return [
        Suppression(
            to=personal_data.get(entry.position, {}).get("to"),
            reason=personal_data.get(entry.position, {}).get("reason"),
            source=entry.source,
            origin=entry.key.origin,
            actor=entry.actor,
            at=to_datetime(entry.recorded_at_ms),
            cursor=entry.position,
            **entry.scope._asdict(),
        )
        for entry in sorted(entries, key=lambda entry: -entry.position)
    ]
