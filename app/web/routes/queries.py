"""Routes for status, search, history and the event feed."""

from collections.abc import Iterable, Iterator
from typing import Annotated

import fastapi
from pydantic import BaseModel

from sendbook.auth import Principal
from sendbook.ledger.domain.notification import Label
from sendbook.ledger.domain.times import Instant
from sendbook.projections.queries.feed import EventPage
from sendbook.projections.queries.history import HistoryLine
from sendbook.projections.queries.search import SearchQuery
from sendbook.projections.queries.status import DeliveryStatus
from sendbook.web.auth import Caller, create_authenticated_router, require_scope
from sendbook.web.masking import mask_status
from sendbook.web.routes.models import RequestModel
from sendbook.web.routes.pagination import Cursor, Page, PageSize, build_page

router = create_authenticated_router("Reading")


class PagedSearchQuery(SearchQuery, RequestModel):
    """A delivery must match every filter that is set."""

    limit: PageSize = 100


class StatusQuery(RequestModel):
    tenant: Label | None = None
    as_of: Instant | None = None


class HistoryQuery(StatusQuery):
    for_recipient: bool = False


class Deliveries(BaseModel):
    items: list[DeliveryStatus]


class Timeline(BaseModel):
    items: list[HistoryLine]


def _mask_for_principal(statuses: Iterable[DeliveryStatus], principal: Principal) -> Iterator[DeliveryStatus]:
    return iter(statuses) if principal.reads_content else map(mask_status, statuses)


@router.get("/deliveries", name="search", openapi_extra=require_scope("read"))
def search_deliveries(caller: Caller, query: Annotated[PagedSearchQuery, fastapi.Query()]) -> Page[DeliveryStatus]:
    """List the matching deliveries, oldest first unless `newest_first`."""
    filters = {**dict(query), "tenant": caller.resolve_tenant(query.tenant), "limit": query.limit + 1}
    statuses = _mask_for_principal(caller.ledger.list(**filters), caller.principal)
    return build_page(statuses, query.limit, lambda status: status.cursor)


@router.get("/deliveries/{id:path}/history", name="history", openapi_extra=require_scope("read"))
def get_history(caller: Caller, id: str, query: Annotated[HistoryQuery, fastapi.Query()]) -> Timeline:
    """Return a delivery's history as readable lines. `for_recipient` omits what is unsafe to show the recipient."""
    lines = caller.ledger.history(
        id,
        tenant=caller.resolve_tenant(query.tenant),
        as_of=query.as_of,
        for_recipient=query.for_recipient,
        masked=not caller.principal.reads_content,
    )
    return Timeline(items=lines)


@router.get("/deliveries/{id:path}", name="status", openapi_extra=require_scope("read"))
def get_status(caller: Caller, id: str, query: Annotated[StatusQuery, fastapi.Query()]) -> DeliveryStatus:
    """Return a delivery's status, by ID or key. With several targets, use the first or the current fallback."""
    status = caller.ledger.status(id, tenant=caller.resolve_tenant(query.tenant), as_of=query.as_of)
    return next(_mask_for_principal([status], caller.principal))


@router.get("/notifications/{id:path}", name="targets", openapi_extra=require_scope("read"))
def list_targets(caller: Caller, id: str, query: Annotated[StatusQuery, fastapi.Query()]) -> Deliveries:
    """List the status of each target of a notification, by its ID or key."""
    statuses = caller.ledger.deliveries(id, tenant=caller.resolve_tenant(query.tenant), as_of=query.as_of)
    return Deliveries(items=list(_mask_for_principal(statuses, caller.principal)))


@router.get("/events", name="events", openapi_extra=require_scope("read"))
def list_events(caller: Caller, after: Cursor = 0, limit: PageSize = 100, tenant: Label | None = None) -> EventPage:
    """List events in commit order. Events contain no addresses and no message content."""
    return caller.ledger.event_page(after, limit, tenant=caller.resolve_tenant(tenant))
