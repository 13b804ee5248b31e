"""The route that records notifications. It is the hot path, so it bypasses FastAPI's dependencies and serialization."""

from contextlib import suppress
from time import monotonic
from typing import Any, Literal, override

from anyio import to_thread
from fastapi import APIRouter
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from sendbook.auth import Principal
from sendbook.client import Ledger
from sendbook.commands.send import Sent
from sendbook.commands.send_many import PartlyRefused, SentMany
from sendbook.keywords import NotificationLike
from sendbook.ledger.domain.attachment import decode_json_attachments
from sendbook.ledger.domain.errors import InvalidInput, StoreError
from sendbook.ledger.domain.message import is_traceparent
from sendbook.web.auth import AuthenticatedHandler, AuthenticatedRoute, RawHeaders, require_scope, resolve_tenant
from sendbook.web.bodies import BodyReader, parse_json
from sendbook.web.confinement import check_targets
from sendbook.web.problems import Problem, build_problem
from sendbook.web.state import PRINCIPAL_KEY, get_app_state
from sendbook.worker.tracing import get_current_traceparent

MAX_BATCH_SIZE = 1000
# A larger body is processed on a thread, because validating and hashing it would block the event loop.
_MAX_INLINE_BODY_BYTES = 256 * 1024
_JSON_MEDIA_TYPE = "application/json"


class Recorded(BaseModel):
    """`id` is the delivery ID, or the notification ID if there are several targets."""

    id: str
    duplicate: bool


class RecordedBatch(BaseModel):
    recorded: int
    duplicates: int
    results: list[Recorded]


class PartlyRecorded(Problem):
    """Some rows were rejected, and all the others were recorded. `results` has an entry for each row, in order."""

    code: Literal["partly-refused"]
    results: list[Recorded | Problem]


async def _handle_send(request: Request, headers: RawHeaders, body_reader: BodyReader) -> Response:
    state, principal = get_app_state(request), request.scope[PRINCIPAL_KEY]
    limits = state.limits
    raw_body = await body_reader.read(request, headers.get(b"content-length"), limits.send_bytes, limits.body_seconds)
    try:
        if len(raw_body) > _MAX_INLINE_BODY_BYTES:
            async with state.large_body_lock:
                return await to_thread.run_sync(_send_large_body, state.ledger, raw_body, headers, principal)
        payload = parse_json(raw_body, headers.get(b"content-type"))
        if isinstance(payload, list):
            return await to_thread.run_sync(_send_batch, state.ledger, payload, headers, principal)
        notification = check_targets(state.ledger, principal, _add_request_fields(payload, headers, principal))
        return _build_response(await state.async_ledger.send(notification))
    except StoreError:
        state.last_commit_failure_time = monotonic()
        raise


def _send_large_body(ledger: Ledger, raw_body: bytes, headers: RawHeaders, principal: Principal) -> Response:
    payload = parse_json(raw_body, headers.get(b"content-type"))
    if isinstance(payload, list):
        return _send_batch(ledger, payload, headers, principal)
    return _build_response(
        ledger.send(check_targets(ledger, principal, _add_request_fields(payload, headers, principal)))
    )


def _build_response(sent: Sent) -> Response:
    if sent.duplicate:
        return Response(f'{{"id":"{sent.id}","duplicate":true}}', 200, None, _JSON_MEDIA_TYPE)
    return Response(f'{{"id":"{sent.id}","duplicate":false}}', 201, None, _JSON_MEDIA_TYPE)


def _send_batch(ledger: Ledger, rows: list[Any], headers: RawHeaders, principal: Principal) -> Response:
    if b"idempotency-key" in headers:
        raise InvalidInput("Idempotency-Key: not allowed with a batch. Set `key` in each notification.")
    if len(rows) > MAX_BATCH_SIZE:
        raise InvalidInput(f"a batch of {len(rows):,} is over the limit of {MAX_BATCH_SIZE:,}. Nothing was recorded.")
    rows = [_add_request_fields(row, headers, principal) if isinstance(row, dict) else row for row in rows]
    try:
        sent = ledger.send_many(rows) if principal.tenant is None else _send_granted_rows(ledger, principal, rows)
    except PartlyRefused as error:
        accepted_rows, errors_by_index = iter(error.result), error.result.refused
        results = [
            build_problem(errors_by_index[index]) if index in errors_by_index else next(accepted_rows)._asdict()
            for index in range(len(rows))
        ]
        return PartlyRecorded.from_status(422, "partly-refused", str(error), results=results).to_response()
    recorded_rows = [Recorded(id=id, duplicate=duplicate) for id, duplicate in sent]
    batch = RecordedBatch(recorded=sent.recorded, duplicates=sent.duplicates, results=recorded_rows)
    return Response(batch.model_dump_json(), 201 if sent.recorded else 200, None, _JSON_MEDIA_TYPE)


def _send_granted_rows(ledger: Ledger, principal: Principal, rows: list[Any]) -> SentMany:
    """Do as `send_many`, and also refuse each row that has a target on a channel that is not granted."""
    notifications: dict[int, NotificationLike] = {}
    errors: dict[int, InvalidInput] = {}
    for index, row in enumerate(rows):
        try:
            notifications[index] = check_targets(ledger, principal, row)
        except InvalidInput as error:
            errors[index] = error
    result, row_indexes = SentMany(), list(notifications)
    with suppress(PartlyRefused):
        ledger.send_many(notifications.values(), result)
    result.refused = {row_indexes[index]: error for index, error in result.refused.items()} | errors
    if result.refused:
        raise PartlyRefused(result)
    return result


def _add_request_fields(payload: Any, headers: RawHeaders, principal: Principal) -> dict[str, Any]:
    """Set `key`, `tenant` and `traceparent` in `payload` from `headers` and `principal`, and return it."""
    if not isinstance(payload, dict):
        raise InvalidInput("the body must be a notification as a JSON object, or an array of them.")
    if b"idempotency-key" in headers:
        key = _parse_idempotency_key(headers[b"idempotency-key"])
        if payload.setdefault("key", key) != key:
            raise InvalidInput("key: differs from the Idempotency-Key header. Set only one of them.")
    if principal.tenant is not None:
        payload["tenant"] = resolve_tenant(principal, payload.get("tenant"))
    # An active span in this process is a closer parent than the client's. Without the header, the ledger uses it too.
    if b"traceparent" in headers and is_traceparent(client_traceparent := headers[b"traceparent"].decode("latin-1")):
        payload.setdefault("traceparent", get_current_traceparent() or client_traceparent)
    decode_json_attachments(payload)
    return payload


def _parse_idempotency_key(header_value: bytes) -> str:
    """Return the key without surrounding quotes, which the IETF draft requires and most clients omit."""
    try:
        key = header_value.decode()
    except UnicodeDecodeError:
        raise InvalidInput("Idempotency-Key: must be valid UTF-8.") from None
    return key[1:-1] if len(key) > 1 and key[0] == key[-1] == '"' else key


class _SendRoute(AuthenticatedRoute):
    @override
    def build_handler(self) -> AuthenticatedHandler:
        return _handle_send


_NOTIFICATION_SCHEMA = {"$ref": "#/components/schemas/Notification"}
_BATCH_SCHEMA = {"type": "array", "items": _NOTIFICATION_SCHEMA, "maxItems": MAX_BATCH_SIZE}
_BODY_SCHEMA = {"anyOf": [_NOTIFICATION_SCHEMA, _BATCH_SCHEMA]}
_HEADER_DESCRIPTIONS = frozendict(
    {"Idempotency-Key": "An alternative to the `key` of a single notification.", "traceparent": "W3C trace context."}
)

router = APIRouter(prefix="/v1", tags=["Sending"], route_class=_SendRoute)
router.add_api_route(
    "/notifications",
    lambda: None,  # Never called. `openapi_extra` declares what FastAPI would derive from the signature.
    methods=["POST"],
    name="send",
    description="Record one notification, or an array of them. A 2xx means that all of it is committed.",
    status_code=201,
    response_model=Recorded | RecordedBatch,
    responses={200: {"model": Recorded | RecordedBatch, "description": "Only duplicates, which send nothing."}},
    openapi_extra={
        **require_scope("send"),
        "requestBody": {"required": True, "content": {_JSON_MEDIA_TYPE: {"schema": _BODY_SCHEMA}}},
        "parameters": [
            {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}
            for name, description in _HEADER_DESCRIPTIONS.items()
        ],
    },
)
