"""Routes for statistics, alerts, diagnostics, Prometheus metrics and the OpenAPI schema."""

from typing import Annotated, Any

from fastapi import Query
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from sendbook.diagnostics import Diagnosis
from sendbook.ledger.domain.notification import Label
from sendbook.ledger.domain.times import Instant
from sendbook.projections.queries.alerts import Alert
from sendbook.projections.queries.stats import Stats
from sendbook.web import metrics
from sendbook.web.auth import Caller, create_authenticated_router, require_scope
from sendbook.web.routes.models import Duration, RequestModel
from sendbook.web.state import get_app_state

router = create_authenticated_router("Operations", prefix="")


class StatsQuery(RequestModel):
    window: Duration | None = None
    since: Instant | None = None
    until: Instant | None = None
    step: Duration | None = None
    channel: Label | None = None
    tenant: Label | None = None


class Alerts(BaseModel):
    items: list[Alert]


@router.get("/v1/stats", name="stats", openapi_extra=require_scope("read"))
def get_stats(caller: Caller, query: Annotated[StatsQuery, Query()]) -> Stats:
    """Return totals, per-channel statistics and a time series for a period, by default the last 24 hours."""
    return caller.ledger.stats(**{**dict(query), "tenant": caller.resolve_tenant(query.tenant)})


@router.get("/v1/alerts", name="alerts", openapi_extra=require_scope("read", whole_ledger=True))
def list_alerts(caller: Caller) -> Alerts:
    """List the open alerts."""
    return Alerts(items=caller.ledger.alerts())


@router.get("/v1/doctor", name="doctor", openapi_extra=require_scope("read", whole_ledger=True))
def get_diagnosis(caller: Caller) -> Diagnosis:
    """Run the diagnostic checks, and return their findings."""
    return caller.ledger.doctor()


@router.get("/metrics", name="prometheus", response_class=PlainTextResponse, openapi_extra=require_scope("read"))
def get_metrics(request: Request, caller: Caller, window: Duration = "5m", tenant: Label | None = None) -> Response:
    """Return metrics in the Prometheus text format. With a tenant, return only that tenant's statistics."""
    state, tenant = get_app_state(request), caller.resolve_tenant(tenant)
    families = list(metrics.collect_stats_metrics(caller.ledger.stats(window=window, tenant=tenant)))
    if tenant is None:
        families += metrics.collect_diagnosis_metrics(caller.ledger.doctor())
        families += metrics.collect_http_metrics(dict(state.response_counts), state.active_request_count)
    return PlainTextResponse(metrics.render_metrics(families), media_type="text/plain; version=0.0.4")


@router.get("/openapi.json", name="openapi", openapi_extra=require_scope(None))
def get_openapi_schema(request: Request) -> dict[str, Any]:
    """Return this schema. Any API key may read it."""
    return {**request.app.openapi(), "servers": [{"url": request.scope.get("root_path") or "/"}]}
