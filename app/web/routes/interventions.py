"""Routes that cancel and retry deliveries, singly or in bulk. The name of the API key is recorded as the actor."""

from typing import Any, Literal

from pydantic import BaseModel

from sendbook.commands.bulk import BulkResult
from sendbook.commands.retry import RetryOptions
from sendbook.ledger.domain.interventions import CancelResult
from sendbook.ledger.domain.notification import Label
from sendbook.ledger.domain.times import Instant
from sendbook.projections.queries.search import SearchQuery
from sendbook.web.auth import Caller, MissingScopeError, create_authenticated_router, require_scope
from sendbook.web.routes.models import ReasonBody

router = create_authenticated_router("Interventions")


class RetryRequest(RetryOptions, ReasonBody):
    """`to` corrects the address. `new_copy` resends an accepted message. `command_key` is an idempotency key."""


class BulkCancel(SearchQuery, ReasonBody):
    """`status` defaults to "failed". With `preview`, the matches are counted and nothing changes.

    With the `position` of a preview, only the deliveries that it counted are affected, and a repeat changes nothing.
    """

    preview: bool = False
    position: str | None = None


class BulkRetry(BulkCancel):
    per_second: float = 100
    expires_at: Instant | None = None


class Cancelled(BaseModel):
    result: CancelResult


class Retried(BaseModel):
    id: str
    result: Literal["retrying", "already-retried"]
    handoff_key: str
    new_copy: bool


class DeadLetterGroup(BaseModel):
    channel: str
    cause: str
    deliveries: int


class DeadLetters(BaseModel):
    items: list[DeadLetterGroup]


class BulkOutcome(BaseModel):
    """`results` counts the deliveries by result. `refusals` counts the "refused" ones by reason.

    `may_have_arrived` counts the matches that may already have reached their recipient. `position` is an opaque
    string that identifies the selection.
    """

    matched: int
    results: dict[str, int]
    refusals: dict[str, int]
    may_have_arrived: int
    position: str


@router.post("/deliveries/{id:path}/cancel", name="cancel", openapi_extra=require_scope("retry"))
def cancel_delivery(caller: Caller, id: str, body: ReasonBody | None = None, tenant: Label | None = None) -> Cancelled:
    """Cancel a delivery, or every delivery of a notification. `result` reports whether it may still arrive."""
    reason, actor = body.reason if body else None, caller.principal.name
    return Cancelled(result=caller.ledger.cancel(id, tenant=caller.resolve_tenant(tenant), actor=actor, reason=reason))


@router.post("/deliveries/{id:path}/retry", name="retry", openapi_extra=require_scope("retry"))
def retry_delivery(caller: Caller, id: str, body: RetryRequest | None = None, tenant: Label | None = None) -> Retried:
    """Authorize new attempts for a delivery in a terminal status."""
    if body and body.to and not caller.principal.reads_content:
        # Redirecting a message to an arbitrary address discloses its content.
        raise MissingScopeError("content")
    tenant = caller.resolve_tenant(tenant)
    result = caller.ledger.retry(id, tenant=tenant, actor=caller.principal.name, **dict(body or {}))
    return Retried(**result._asdict())


@router.get("/dead-letters", name="dead_letters", openapi_extra=require_scope("read"))
def list_dead_letters(caller: Caller, channel: Label | None = None, tenant: Label | None = None) -> DeadLetters:
    """Count the failed deliveries by channel and cause, largest group first."""
    groups = caller.ledger.dead_letters(channel=channel, tenant=caller.resolve_tenant(tenant))
    return DeadLetters(items=[DeadLetterGroup(**group._asdict()) for group in groups])


@router.post("/bulk/retry", name="retry_all", openapi_extra=require_scope("retry"))
def retry_deliveries(caller: Caller, body: BulkRetry) -> BulkOutcome:
    """Retry the matching deliveries, at a rate of `per_second`."""
    return _to_bulk_outcome(caller.ledger.retry_all(**_build_bulk_arguments(caller, body)))


@router.post("/bulk/cancel", name="cancel_all", openapi_extra=require_scope("retry"))
def cancel_deliveries(caller: Caller, body: BulkCancel) -> BulkOutcome:
    """Cancel the matching deliveries."""
    return _to_bulk_outcome(caller.ledger.cancel_all(**_build_bulk_arguments(caller, body)))


def _build_bulk_arguments(caller: Caller, body: BulkCancel) -> dict[str, Any]:
    return {**dict(body), "tenant": caller.resolve_tenant(body.tenant), "actor": caller.principal.name}


def _to_bulk_outcome(result: BulkResult) -> BulkOutcome:
    return BulkOutcome.model_validate(result, from_attributes=True)
