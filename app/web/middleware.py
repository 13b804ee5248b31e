"""ASGI middleware that limits concurrent requests, and counts and logs every response."""

import logging
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sendbook.web.problems import OverloadedError
from sendbook.web.state import APP_STATE_KEY, PRINCIPAL_KEY, AppState

logger = logging.getLogger("sendbook.web")


class RequestLimitMiddleware:
    """Responds with 503 above `Limits.requests`. Also stores the AppState in the ASGI scope, for `get_app_state`."""

    def __init__(self, app: ASGIApp, state: AppState) -> None:
        self._app = app
        self._state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        state = scope[APP_STATE_KEY] = self._state
        status, start_time = 500, monotonic()

        async def send_and_capture_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        state.active_request_count += 1
        try:
            # Liveness probes are exempt: restarting a busy server would add to the load on the other servers.
            if state.active_request_count > state.limits.requests and not _is_liveness_probe(scope):
                return await OverloadedError().problem.to_response()(scope, receive, send_and_capture_status)
            return await self._app(scope, receive, send_and_capture_status)
        finally:
            state.active_request_count -= 1
            self._record_response(scope, status, start_time)

    def _record_response(self, scope: Scope, status: int, start_time: float) -> None:
        """Count and log a response by its route template. Paths and queries can contain tokens, keys and addresses."""
        route = getattr(scope.get("route"), "path_format", "none")
        self._state.response_counts[route, status] += 1
        if logger.isEnabledFor(level := logging.INFO if status >= 400 else logging.DEBUG):
            log_fields = {
                "method": scope["method"],
                "route": route,
                "status": status,
                "took_ms": round((monotonic() - start_time) * 1000, 1),
                "actor": getattr(scope.get(PRINCIPAL_KEY), "name", None),
            }
            logger.log(level, "%s %s %d", scope["method"], route, status, extra={"log_fields": log_fields})


def _is_liveness_probe(scope: Scope) -> bool:
    return scope["path"] in ("/healthz", f"{scope.get('root_path', '')}/healthz")
