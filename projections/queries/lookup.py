"""Single-index lookups of deliveries: by ID, key, provider ID, channel or open status."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.identity import get_delivery_id, get_notification_id, parse_id
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store
from sendbook.projections.views.deliveries import INDEX_ORDER_EXPRESSION, QUEUED_IN_ORDER
from sendbook.projections.views.unmatched_receipts import BLIND_INDEXES


def find_by_id_or_key(store: Store, id_or_key: str, tenant: str | None, until: int = MAX_POSITION) -> list[Delivery]:
    """Return the delivery with this ID or handoff key, or all deliveries of the notification with this ID or key."""
    parsed_id = parse_id(id_or_key)
    candidate_ids = (*(parsed_id[:1] if parsed_id else ()), store.id_factory.compute_notification_id(tenant, id_or_key))
    for candidate_id in candidate_ids:
        is_notification_id = candidate_id == get_notification_id(candidate_id)
        delivery_id = get_delivery_id(candidate_id, 0) if is_notification_id else candidate_id
        for delivery in store.repository.get_deliveries([delivery_id], until).values():
            if tenant not in (None, delivery.intent.tenant):
                continue
            if is_notification_id and delivery.intent.targets > 1:
                return list(store.repository.get_deliveries(delivery.sibling_ids, until).values())
            return [delivery]
    return []


def find_tenants_with_key(store: Store, key: str) -> list[str]:
    """Return up to two tenants that have used `key`, which is enough to tell whether it is ambiguous."""
    sql = "SELECT DISTINCT tenant FROM sendbook_deliveries WHERE key = $1 LIMIT 2"
    return [tenant for (tenant,) in store.database.fetch_rows(sql, store.id_factory.compute_blind_index("key", key))]


def has_channel(store: Store, channel: str) -> bool:
    """Return True if any delivery has been recorded for `channel`."""
    return bool(store.database.fetch_rows("SELECT 1 FROM sendbook_deliveries WHERE channel = $1 LIMIT 1", channel))


def find_by_provider_id(store: Store, provider_ids: Iterable[str]) -> dict[str, list[Delivery]]:
    """Return the deliveries that have each provider ID, newest first."""
    provider_ids_by_index = {
        store.id_factory.compute_provider_id_index(provider_id): provider_id for provider_id in provider_ids
    }
    sql = """SELECT first_position, blind_index FROM sendbook_aliases
        WHERE blind_index IN (SELECT blind_index FROM input_rows)"""
    rows = store.database.fetch_bulk(BLIND_INDEXES, [(blind_index,) for blind_index in provider_ids_by_index], sql)
    deliveries = store.repository.get_deliveries_at({first_position for first_position, _ in rows}).values()
    deliveries_by_position = {delivery.first_position: delivery for delivery in deliveries}
    matches = defaultdict(list)
    for first_position, blind_index in sorted(rows, reverse=True):
        matches[provider_ids_by_index[blind_index]].append(deliveries_by_position[first_position])
    return matches


def iter_open_position_pages(store: Store, page_size: int) -> Iterator[list[int]]:
    """Yield the first positions of the deliveries that the view shows as in flight or waiting for a worker."""
    scans = [("in_flight", "first_position")]
    statuses = ("uncertain", "delayed", QUEUED_IN_ORDER, "queued")
    scans += [(f"status = '{status}'", INDEX_ORDER_EXPRESSION) for status in statuses]
    for condition, order_by in scans:
        sql = f"""SELECT first_position FROM sendbook_deliveries
            WHERE {condition} AND {order_by} > $1 ORDER BY {order_by} LIMIT $2"""
        after = 0
        while positions := [position for (position,) in store.database.fetch_rows(sql, after, page_size)]:
            yield positions
            after = positions[-1]
