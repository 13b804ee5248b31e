"""The console's routing table. Pages require the read scope, and forms also require the retry or operate scope."""

from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from sendbook.auth import KeyScope
from sendbook.client import Ledger
from sendbook.web.console import channels, dead_letters, delivery, overview, proofs, search, sign_in, suppressions
from sendbook.web.console.context import AuthenticatedContext
from sendbook.web.console.endpoints import AuthenticatedHandler, Handler, build_endpoint, require_session

MAX_FORM_BYTES = 64 * 1024
PAGE_HANDLERS: frozendict[str, AuthenticatedHandler] = frozendict(
    {
        "/": overview.render_overview,
        "/deliveries": search.render_search,
        "/deliveries/{id}": delivery.render_delivery,
        "/deliveries/{id}/proof": proofs.render_proof,
        "/deliveries/{id}/proof.json": proofs.download_proof,
        "/dead-letters": dead_letters.render_dead_letters,
        "/dead-letters/preview": dead_letters.preview_group,
        "/channels": channels.render_channels,
        "/suppressions": suppressions.render_suppressions,
        "/checkpoint": proofs.render_checkpoint,
        "/checkpoint.txt": proofs.download_checkpoint,
    }
)
FORM_HANDLERS: frozendict[str, AuthenticatedHandler] = frozendict(
    {
        "/deliveries/{id}/cancel": delivery.cancel_delivery,
        "/deliveries/{id}/retry": delivery.retry_delivery,
        "/dead-letters/retry": dead_letters.retry_group,
        "/dead-letters/discard": dead_letters.discard_group,
        "/channels/pause": channels.pause_channel,
        "/channels/resume": channels.resume_channel,
        "/suppressions/add": suppressions.add_suppression,
        "/suppressions/lift": suppressions.lift_suppression,
    }
)
# A form that is not listed requires the operate scope.
_FORM_SCOPES: frozendict[str, KeyScope] = frozendict.fromkeys(
    ("/deliveries/{id}/cancel", "/deliveries/{id}/retry", "/dead-letters/retry", "/dead-letters/discard"), "retry"
)


def mount_console(app: Starlette, ledger: Ledger) -> None:
    """Mount the console at /console, and redirect the root of `app` to it."""

    def build_route(method: str, path: str, handler: Handler) -> Route:
        return Route(path, build_endpoint(ledger, handler), methods=[method])

    routes: list[BaseRoute] = [
        Mount("/static", StaticFiles(packages=[("sendbook.web.console", "static")], follow_symlink=True)),
        build_route("GET", "/sign-in", sign_in.render_sign_in),
        build_route("POST", "/sign-in", sign_in.start_session),
        build_route("POST", "/sign-out", sign_in.end_session),
        *(build_route("GET", path, require_session("read", handler)) for path, handler in PAGE_HANDLERS.items()),
        *(
            build_route("POST", path, require_session(_FORM_SCOPES.get(path, "operate"), handler))
            for path, handler in FORM_HANDLERS.items()
        ),
        build_route("GET", "/{unknown:path}", require_session("read", _raise_not_found)),
    ]
    for path in ("/", "/console"):
        app.add_route(path, _redirect_to_console, include_in_schema=False)
    app.mount("/console", Starlette(routes=routes, max_body_size=MAX_FORM_BYTES))


def _raise_not_found(context: AuthenticatedContext) -> Response:
    raise HTTPException(404, "The console has no page at this address.")


async def _redirect_to_console(request: Request) -> Response:
    return RedirectResponse(f"{quote(request.scope.get('root_path', ''))}/console/", 303)
