"""The search page. One text field matches an address, a destination, a ref, a key or any kind of ID."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

from starlette.responses import Response

from sendbook.ledger.domain.errors import InvalidInput, NotFound
from sendbook.ledger.domain.identity import parse_id
from sendbook.projections.queries.search import SearchQuery
from sendbook.projections.queries.status import DeliveryStatus
from sendbook.web.console.context import AuthenticatedContext
from sendbook.web.console.pagination import PAGE_SIZE, paginate_rows

_SEARCH_FIELDS = ("to", "ref", "key", "provider_id", "destination")
_get_cursor = attrgetter("cursor")


def render_search(context: AuthenticatedContext) -> Response:
    """Return the results, or a redirect if the search text is an ID that matches exactly one delivery."""
    ledger, search_text = context.ledger, context.params.get("q")
    filters = context.get_params("status", "channel", "cause", "destination", "after") | {
        "tenant": context.resolve_tenant()
    }
    query = SearchQuery.parse({**filters, "newest_first": True, "limit": PAGE_SIZE + 1})
    if search_text and parse_id(search_text) and len(id_matches := _find_by_id(context, search_text, query)) == 1:
        return context.redirect_to(f"/deliveries/{id_matches[0].id}")
    matches = _search_all_fields(context, search_text, query) if search_text else ledger.list(**_to_filters(query))
    rows, next_cursor = paginate_rows(matches)
    suppressions = list(ledger.suppressions(search_text, tenant=query.tenant, limit=PAGE_SIZE)) if search_text else []
    return context.render_template("search.html", rows=rows, next_cursor=next_cursor, suppressions=suppressions)


def _search_all_fields(context: AuthenticatedContext, search_text: str, query: SearchQuery) -> Iterator[DeliveryStatus]:
    """Query every index for `search_text`, and merge the results, newest first and without duplicates."""
    result_sets: list[Iterable[DeliveryStatus]] = []
    if parse_id(search_text):
        result_sets.append(_find_by_id(context, search_text, query))
    for field in _SEARCH_FIELDS:
        if getattr(query, field):
            continue
        # A value that is too long for a key can still be a valid address.
        with suppress(InvalidInput):
            filters: dict[str, Any] = {**_to_filters(query), field: search_text}
            result_sets.append(context.ledger.list(**filters))
    merged = heapq.merge(*result_sets, key=_get_cursor, reverse=True)
    return islice((next(duplicates) for _, duplicates in groupby(merged, _get_cursor)), query.limit)


def _find_by_id(context: AuthenticatedContext, id: str, query: SearchQuery) -> list[DeliveryStatus]:
    """Return the deliveries with this delivery or notification `id` that match `query`, newest first."""
    try:
        deliveries = context.ledger.deliveries(id, tenant=query.tenant)
    except NotFound, InvalidInput:
        return []
    return [
        delivery
        for delivery in reversed(deliveries)
        if all(getattr(query, field) in (None, getattr(delivery, field)) for field in ("status", "channel", "cause"))
        and (query.after is None or delivery.cursor < query.after)
    ]


def _to_filters(query: SearchQuery) -> dict[str, Any]:
    return query.model_dump(exclude_none=True)
