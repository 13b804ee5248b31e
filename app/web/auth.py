"""Authentication and authorization of API routes.

The API key, its scope and its concurrency limit are all checked before the request body is read.
"""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any, override

from fastapi import APIRouter, Depends
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response

from sendbook.auth import KeyScope, Principal
from sendbook.client import Ledger
from sendbook.ledger.domain.errors import InvalidInput, quote_value, suggest_closest_match
from sendbook.web.bodies import BodyReader, parse_json
from sendbook.web.confinement import confine_ledger
from sendbook.web.problems import HttpProblemError
from sendbook.web.state import PRINCIPAL_KEY, AppState, get_app_state

type RawHeaders = dict[bytes, bytes]
type AuthenticatedHandler = Callable[[Request, RawHeaders, BodyReader], Awaitable[Response]]


class MissingScopeError(HttpProblemError):
    def __init__(self, scope: KeyScope) -> None:
        super().__init__(403, "wrong-scope", f'this request requires the scope "{scope}", which the API key lacks.')


class WrongTenantError(HttpProblemError):
    def __init__(self, principal: Principal) -> None:
        detail = f"the API key is restricted to the tenant {quote_value(principal.tenant or '')}."
        super().__init__(403, "wrong-tenant", detail)


def require_scope(scope: KeyScope | None, *, whole_ledger: bool = False) -> dict[str, Any]:
    """Return the `openapi_extra` that documents a route's access rule, and that AuthenticatedRoute enforces.

    A `scope` of None accepts any valid key. `whole_ledger` rejects keys that are restricted to a tenant.
    """
    return {"security": [{"key": [scope] if scope else []}], "x-scope": scope, "x-whole-ledger": whole_ledger}


def resolve_tenant(principal: Principal, requested_tenant: str | None) -> str | None:
    """Return the key's tenant, or `requested_tenant` if the key has none. Raise WrongTenantError if they differ."""
    if principal.tenant is None:
        return requested_tenant
    if requested_tenant is not None and requested_tenant != principal.tenant:
        raise WrongTenantError(principal)
    return principal.tenant


@dataclass(frozen=True)
class _Caller:
    ledger: Ledger
    principal: Principal

    def resolve_tenant(self, requested_tenant: str | None) -> str | None:
        return resolve_tenant(self.principal, requested_tenant)


async def _get_caller(request: Request) -> _Caller:
    principal = request.scope[PRINCIPAL_KEY]
    return _Caller(confine_ledger(get_app_state(request).ledger, principal), principal)


Caller = Annotated[_Caller, Depends(_get_caller)]
"""A FastAPI dependency that provides the ledger and the authenticated principal."""


class _BufferedRequest(Request):
    """Provides FastAPI with a body that was already read and parsed under the app's limits."""

    raw_body: bytes
    parsed_body: Any

    @override
    async def body(self) -> bytes:
        return self.raw_body

    @override
    async def json(self) -> Any:
        return self.parsed_body


class AuthenticatedRoute(APIRoute):
    """A route that requires an API key. Without `require_scope` it raises KeyError, so none is public by accident."""

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        access_rule = self.openapi_extra or {}
        required_scope, whole_ledger = access_rule["x-scope"], access_rule["x-whole-ledger"]
        handler, parameter_names = self.build_handler(), self._get_query_parameter_names()

        async def authorize_and_handle(request: Request) -> Response:
            state, headers = get_app_state(request), dict(request.scope["headers"])
            principal = request.scope[PRINCIPAL_KEY] = await _authenticate_request(state, headers)
            if required_scope and not principal.has_scope(required_scope):
                raise MissingScopeError(required_scope)
            if whole_ledger and principal.tenant is not None:
                raise WrongTenantError(principal)
            if request.scope["query_string"]:
                _reject_unknown_parameters(request, parameter_names)
            if state.active_requests_by_key[principal.id] >= state.limits.requests_per_key:
                detail = f"this key has {state.limits.requests_per_key} requests in progress, which is the limit."
                raise HttpProblemError(429, "too-many-requests", detail)
            state.active_requests_by_key[principal.id] += 1
            try:
                with BodyReader(state.api_body_budget) as body_reader:
                    return await handler(request, headers, body_reader)
            finally:
                state.active_requests_by_key[principal.id] -= 1

        return authorize_and_handle

    def build_handler(self) -> AuthenticatedHandler:
        """Return the handler that runs after authorization. It reads the body, then calls FastAPI's handler."""
        fastapi_handler = super().get_route_handler()

        async def handle_request(request: Request, headers: RawHeaders, body_reader: BodyReader) -> Response:
            buffered_request = _BufferedRequest(request.scope, request.receive)
            if self.body_field:
                limits, content_length = get_app_state(request).limits, headers.get(b"content-length")
                raw_body = await body_reader.read(request, content_length, limits.other_bytes, limits.body_seconds)
                buffered_request.raw_body = raw_body
                buffered_request.parsed_body = parse_json(raw_body, headers.get(b"content-type")) if raw_body else None
            return await fastapi_handler(buffered_request)

        return handle_request

    def _get_query_parameter_names(self) -> set[str]:
        """Return the accepted names. A parameter that is a model contributes the names of its fields."""
        return {
            name
            for field in self.dependant.query_params
            for name in getattr(field.field_info.annotation, "model_fields", [field.alias])
        }


async def _authenticate_request(state: AppState, headers: RawHeaders) -> Principal:
    scheme, _, api_key = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
    if scheme.lower() != "bearer":
        detail = 'send an API key as "Authorization: Bearer KEY". `sendbook keys create` creates one.'
    elif principal := await state.principal_cache.get(api_key.strip()):
        return principal
    else:
        detail = "the API key is unknown, expired or revoked."
    raise HttpProblemError(401, "unauthenticated", detail, {"WWW-Authenticate": "Bearer"})


def _reject_unknown_parameters(request: Request, parameter_names: set[str]) -> None:
    """Raise InvalidInput, because ignoring a misspelled filter or a `preview` meant for the body is unsafe."""
    for name in request.query_params:
        if name not in parameter_names:
            suggestion = suggest_closest_match(name, parameter_names)
            raise InvalidInput(f"unknown query parameter {quote_value(name)}.{suggestion}")


def create_authenticated_router(tag: str, prefix: str = "/v1") -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=AuthenticatedRoute)
