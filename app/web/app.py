"""The ASGI application factory."""

from functools import cache
from importlib.metadata import version

from fastapi import FastAPI

from sendbook.async_client import AsyncLedger
from sendbook.client import Ledger
from sendbook.web.console import mount_console
from sendbook.web.limits import Limits
from sendbook.web.middleware import RequestLimitMiddleware
from sendbook.web.problems import register_exception_handlers
from sendbook.web.routes import audit, control, interventions, operations, probes, queries, receipts, sending, signed
from sendbook.web.schema import build_openapi_schema
from sendbook.web.state import AppState

# Routes match in this order. `sending` has the most traffic. `queries` must follow `interventions` and `audit`, because
# its paths end in a key, which may contain slashes.
_ROUTE_MODULES = (sending, interventions, audit, queries, control, receipts, operations, signed, probes)


def create_app(ledger: Ledger | AsyncLedger, *, work: bool = False, limits: Limits | None = None) -> FastAPI:
    """Return an app that serves the API, the signed endpoints and the console. The caller closes `ledger`.

    With `work`, a worker runs for the app's lifespan. A mounted app gets no lifespan events, so it runs no worker.
    """
    state = AppState(ledger.sync if isinstance(ledger, AsyncLedger) else ledger, limits or Limits())
    app = FastAPI(
        title="Sendbook",
        summary="Send notifications, and see exactly what happened to each.",
        version=version("sendbook"),
        openapi_url=None,
        lifespan=(lambda app: state.run_worker()) if work else None,
        generate_unique_id_function=lambda route: route.name,
        # FastAPI's telemetry records paths, query strings and exception messages, which contain tokens and addresses.
        telemetry={"tracing": False, "operation_spans": False, "logs": False, "metrics": False},
    )
    app.state.sendbook = state
    app.openapi = cache(lambda: build_openapi_schema(app))  # type: ignore[method-assign]
    app.add_middleware(RequestLimitMiddleware, state)
    register_exception_handlers(app)
    for module in _ROUTE_MODULES:
        app.include_router(module.router)
    mount_console(app, state.ledger)
    return app
