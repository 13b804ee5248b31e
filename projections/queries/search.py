"""Finds deliveries by any combination of filters, with cursor pagination."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import batched, chain, groupby, islice
from typing import Annotated, Self

from pydantic import Field

from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.domain.notification import Address, InputModel, Key, Label
from sendbook.ledger.domain.times import Instant, to_ms
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.search_plan import (
    PAGE_SIZE,
    build_scan_conditions,
    get_page_size,
    scan_index,
)
from sendbook.projections.queries.status import DeliveryStatus, build_statuses, get_display_status
from sendbook.projections.queries.wait_reasons import get_wait_reasons


class SearchQuery(InputModel):
    """A delivery must match every filter that is set. `since` (inclusive) and `until` (exclusive) bound `recorded_at`.

    `destination` is a name or a digest from `holds`. `after` is the `cursor` of the previous page's last delivery.
    """

    status: Status | None = None
    channel: Label | None = None
    tenant: Label | None = None
    category: Label | None = None
    cause: Label | None = None
    to: Address | None = None
    ref: Key | None = None
    key: Key | None = None
    provider_id: Key | None = None
    destination: Address | None = None
    since: Instant | None = None
    until: Instant | None = None
    after: Annotated[int, Field(ge=0, lt=MAX_POSITION)] | None = None
    limit: Annotated[int, Field(ge=0, lt=MAX_POSITION)] | None = None
    newest_first: bool = False
    _addresses: tuple[str, ...] = ()

    def with_addresses(self, addresses: Iterable[str]) -> Self:
        """Return a copy that matches any of `addresses` instead of `to`."""
        query = self.model_copy()
        query._addresses = tuple(dict.fromkeys(addresses))
        return query

    @property
    def addresses(self) -> tuple[str, ...]:
        return self._addresses or ((self.to,) if self.to else ())


def search_deliveries(store: Store, query: SearchQuery) -> Iterator[DeliveryStatus]:
    for deliveries in batched(iter_matching_deliveries(store, query), PAGE_SIZE, strict=False):
        yield from build_statuses(store, deliveries, store.database.get_time_ms())


def iter_matching_deliveries(store: Store, query: SearchQuery) -> Iterator[Delivery]:
    return islice(chain.from_iterable(_iter_delivery_pages(store, query)), query.limit)


def iter_matching_positions(store: Store, query: SearchQuery) -> Iterator[int]:
    """Return the first positions of the matches in the view, in the query's order and ignoring its limit.

    For a status in HOLD_DEPENDENT_STATUSES, the result may include deliveries that have the other one.
    """
    after = store.recorder.find_last_position_at(to_ms(query.since) - 1) if query.since else 0
    before = store.recorder.find_last_position_at(to_ms(query.until) - 1) + 1 if query.until else MAX_POSITION
    if query.after is not None:
        after, before = (after, min(before, query.after)) if query.newest_first else (max(after, query.after), before)
    scans = [scan_index(store, query, conditions, after, before) for conditions in build_scan_conditions(store, query)]
    return (first_position for first_position, _ in groupby(heapq.merge(*scans, reverse=query.newest_first)))


def _iter_delivery_pages(store: Store, query: SearchQuery) -> Iterator[list[Delivery]]:
    for first_positions in batched(iter_matching_positions(store, query), get_page_size(query), strict=False):
        deliveries = list(store.repository.get_deliveries_at(first_positions).values())
        if query.status:
            waits = get_wait_reasons(store, deliveries, store.database.get_time_ms())
            deliveries = [
                delivery
                for delivery in deliveries
                if get_display_status(delivery, waits.get(delivery.id)) is query.status
            ]
        yield deliveries[::-1] if query.newest_first else deliveries
