"""Wraps console handlers as Starlette endpoints, with CSRF, session and scope checks and error pages."""

import hmac
import logging
from collections.abc import Awaitable, Callable
from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from sendbook.auth import KeyScope
from sendbook.client import Ledger
from sendbook.ledger.domain.errors import SendbookError
from sendbook.web.console.context import AuthenticatedContext, RequestContext
from sendbook.web.error_statuses import classify_error

logger = logging.getLogger("sendbook.console")
_SECURITY_HEADERS = frozendict(
    {
        "content-security-policy": (
            "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
            "frame-ancestors 'none'"
        ),
        "cache-control": "no-store",
        "referrer-policy": "same-origin",
        "x-content-type-options": "nosniff",
    }
)
_ERROR_TITLES = frozendict(
    {403: "Not allowed", 404: "Not found", 500: "The ledger reported a fault", 503: "The database is unavailable"}
)

type Handler = Callable[[RequestContext], Response]
type AuthenticatedHandler = Callable[[AuthenticatedContext], Response]


def build_endpoint(ledger: Ledger, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    """Return an endpoint that parses the parameters, runs `handler` on a thread and adds the security headers."""

    async def handle_request(request: Request) -> Response:
        encoded_params = await request.body() if request.method == "POST" else request.scope["query_string"]
        pairs = parse_qsl(encoded_params.decode(errors="replace"))
        context = RequestContext(request, ledger, {name: value.strip() for name, value in pairs if value.strip()})
        response = await run_in_threadpool(_run_handler, context, handler)
        response.headers.update(_SECURITY_HEADERS)
        return response

    return handle_request


def require_session(scope: KeyScope, handler: AuthenticatedHandler) -> Handler:
    """Wrap `handler` so that it requires `scope` and the read scope. Without a session, redirect to sign-in."""

    def authorize_and_handle(context: RequestContext) -> Response:
        principal_id = context.session and context.session.principal_id
        # Loaded on every request, so that revoking a key ends its sessions immediately.
        principal = context.sessions.get_principal(principal_id) if principal_id else None
        if not principal:
            next_url = context.build_url(context.path, **context.params) if context.request.method == "GET" else None
            return RedirectResponse(context.build_url("/sign-in", next=next_url), 303)
        authenticated_context = AuthenticatedContext(context, principal)
        try:
            authenticated_context.require_scope("read")
            authenticated_context.require_scope(scope)
            return handler(authenticated_context)
        except (HTTPException, SendbookError) as error:
            return _render_error(authenticated_context, "error.html", error)

    return authorize_and_handle


def _run_handler(context: RequestContext, handler: Handler) -> Response:
    try:
        if context.request.method == "POST":
            _check_csrf(context)
        return handler(context)
    except (HTTPException, SendbookError) as error:
        return _render_error(context, "error_unauthenticated.html", error)


def _check_csrf(context: RequestContext) -> None:
    token = context.params.get("csrf", "").encode()
    # Another port or subdomain can set the session cookie, and so choose the token. Sec-Fetch-Site detects that.
    is_cross_origin = context.request.headers.get("sec-fetch-site", "same-origin") != "same-origin"
    if is_cross_origin or not (context.session and hmac.compare_digest(token, context.session.csrf_token.encode())):
        raise HTTPException(403, "That form has expired, or came from another site. Reload the page and try again.")


def _render_error(context: RequestContext, template_name: str, error: HTTPException | SendbookError) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        api_status = classify_error(error).status
        # The console reports invalid input as 400.
        status, message = 400 if api_status == 422 else api_status, str(error)
    if status >= 500:
        # A database error message can name the host or the user, so it is only logged.
        logger.error("a console request failed: %s", error)
        message = "The server's log has the cause. If you were making a change, check whether it was recorded."
    title = _ERROR_TITLES.get(status, "That can't be done")
    return context.render_template(template_name, status, title=title, message=message)
