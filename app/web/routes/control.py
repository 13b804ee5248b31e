"""Routes for suppressions, pauses and holds."""

from typing import Any, Literal

from pydantic import BaseModel

from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.notification import Address, ChannelName, Label
from sendbook.projections.queries.holds import Hold
from sendbook.projections.queries.suppressions import Suppression
from sendbook.web.auth import Caller, WrongTenantError, create_authenticated_router, require_scope
from sendbook.web.masking import mask_suppression
from sendbook.web.routes.models import ReasonBody
from sendbook.web.routes.pagination import Cursor, Page, PageSize, build_page

router = create_authenticated_router("Control")


class SuppressionRequest(ReasonBody):
    """An omitted field does not narrow the scope. `all_tenants: false` covers only messages with no tenant."""

    to: Address
    tenant: Label | None = None
    category: Label | None = None
    all_tenants: bool | None = None
    medium: Medium | None = None
    channel: ChannelName | None = None


class LiftRequest(SuppressionRequest):
    """Selects the suppressions with exactly this `tenant` and `category`, or the listed one that has `cursor`."""

    source: ChannelName | None = None
    cursor: Cursor | None = None


class SuppressionResult(BaseModel):
    """`still_suppressed` and `remaining` are present if suppressions of the address remain after a lift.

    For a tenant's key, `remaining` omits those that cover all tenants. Without the scope "read", it is empty.
    """

    result: Literal["suppressed", "already-suppressed", "lifted", "not-suppressed"]
    still_suppressed: bool = False
    remaining: list[Suppression] = []


class PauseResult(BaseModel):
    result: Literal["paused", "already-paused", "resumed", "still-paused", "not-paused"]


class Holds(BaseModel):
    items: list[Hold]


@router.get("/suppressions", name="suppressions", openapi_extra=require_scope("read"))
def list_suppressions(
    caller: Caller,
    to: Address | None = None,
    tenant: Label | None = None,
    after: Cursor | None = None,
    limit: PageSize = 100,
) -> Page[Suppression]:
    """List the active suppressions, newest first."""
    suppressions = caller.ledger.suppressions(to, tenant=caller.resolve_tenant(tenant), after=after)
    if not caller.principal.reads_content:
        suppressions = map(mask_suppression, suppressions)
    return build_page(suppressions, limit, lambda suppression: suppression.cursor)


@router.post(
    "/suppressions", name="suppress", response_model_exclude_unset=True, openapi_extra=require_scope("operate")
)
def add_suppression(caller: Caller, body: SuppressionRequest) -> SuppressionResult:
    """Stop sending to an address."""
    return SuppressionResult(result=caller.ledger.suppress(**_build_suppression_arguments(caller, body)))


@router.post(
    "/suppressions/lift", name="unsuppress", response_model_exclude_unset=True, openapi_extra=require_scope("operate")
)
def lift_suppression(caller: Caller, body: LiftRequest) -> SuppressionResult:
    """Lift suppressions, and list those that remain. A tenant's key cannot lift one that the operator added."""
    result = caller.ledger.unsuppress(**_build_suppression_arguments(caller, body))
    if not result.remaining:
        return SuppressionResult.model_validate({"result": str(result)})
    remaining = [item for item in result.remaining if caller.principal.tenant in (None, item.tenant)]
    if not caller.principal.has_scope("read"):
        remaining = []
    elif not caller.principal.reads_content:
        remaining = list(map(mask_suppression, remaining))
    return SuppressionResult.model_validate({"result": str(result), "still_suppressed": True, "remaining": remaining})


def _build_suppression_arguments(caller: Caller, body: SuppressionRequest) -> dict[str, Any]:
    as_tenant = caller.principal.tenant is not None
    if body.all_tenants and as_tenant:
        raise WrongTenantError(caller.principal)
    tenant = caller.resolve_tenant(body.tenant)
    return {**dict(body), "tenant": tenant, "as_tenant": as_tenant, "actor": caller.principal.name}


@router.post("/channels/{channel}/pause", name="pause", openapi_extra=require_scope("operate", whole_ledger=True))
def pause_channel(caller: Caller, channel: str, body: ReasonBody | None = None) -> PauseResult:
    """Pause a channel on all workers. The channel "*" pauses every channel."""
    return PauseResult(result=caller.ledger.pause(channel, actor=caller.principal.name, **dict(body or {})))


@router.post("/channels/{channel}/resume", name="resume", openapi_extra=require_scope("operate", whole_ledger=True))
def resume_channel(caller: Caller, channel: str, body: ReasonBody | None = None) -> PauseResult:
    """Resume a paused channel, or undo the pause of "*"."""
    return PauseResult(result=caller.ledger.resume(channel, actor=caller.principal.name, **dict(body or {})))


@router.get("/holds", name="holds", openapi_extra=require_scope("read"))
def list_holds(caller: Caller, tenant: Label | None = None) -> Holds:
    """List the pauses, open circuit breakers and missing workers that block deliveries, or a tenant's deliveries."""
    masked = not caller.principal.reads_content
    return Holds(items=caller.ledger.holds(tenant=caller.resolve_tenant(tenant), masked=masked))
