"""Converts exceptions to RFC 9457 problem details."""

import logging
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from sendbook.channels.base import UnverifiedReceipt
from sendbook.ledger.domain.errors import (
    Conflict,
    IllegalTransition,
    InvalidInput,
    SendbookError,
    format_validation_error,
)
from sendbook.web.error_statuses import SERVER_ERROR, UNAVAILABLE, classify_error

logger = logging.getLogger("sendbook.web")
PROBLEM_MEDIA_TYPE = "application/problem+json"
# These replace the error's message, which can name the server's files and hosts.
_FIXED_DETAILS = frozendict(
    {
        UNAVAILABLE.code: "the request may or may not have been recorded. It is safe to repeat.",
        SERVER_ERROR.code: "the server failed. Its log has the cause.",
    }
)


class Problem(BaseModel):
    """`code` is machine-readable, and `detail` is human-readable. `id` is the delivery that a 409 refers to."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    id: str | None = None

    @classmethod
    def from_status(cls, status: int, code: str, detail: str, **extra_fields: Any) -> Problem:
        return cls(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail, **extra_fields)

    def to_response(self, headers: dict[str, str] | None = None) -> Response:
        retry_headers = {"Retry-After": "1"} if self.status in (429, 503) else {}
        body = self.model_dump_json(exclude_none=True)
        return Response(body, self.status, retry_headers | (headers or {}), PROBLEM_MEDIA_TYPE)


class HttpProblemError(Exception):
    """A rejection by the HTTP layer. The ledger's own errors are SendbookErrors."""

    def __init__(self, status: int, code: str, detail: str, headers: dict[str, str] | None = None) -> None:
        self.problem = Problem.from_status(status, code, detail)
        self.headers = headers


class OverloadedError(HttpProblemError):
    def __init__(self) -> None:
        super().__init__(503, "overloaded", "the server is at its request or memory limit. Nothing was done. Retry.")


def build_problem(error: SendbookError) -> Problem:
    """Return the problem that describes `error`. The message of a server error is logged, and not included."""
    status, code = classify_error(error)
    if status >= 500:
        logger.error("a request failed: %s", error)
    delivery_id = error.id if isinstance(error, Conflict | IllegalTransition) else None
    return Problem.from_status(status, code, _FIXED_DETAILS.get(code) or str(error), id=delivery_id)


def register_exception_handlers(app: FastAPI) -> None:
    """Make `app` respond to every exception with a problem."""
    for exception_type in (HttpProblemError, SendbookError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(exception_type, _handle_exception)


async def _handle_exception(request: Request, error: Exception) -> Response:
    match error:
        case HttpProblemError():
            return error.problem.to_response(error.headers)
        case SendbookError():
            challenge = {"WWW-Authenticate": "Signature"} if isinstance(error, UnverifiedReceipt) else None
            return build_problem(error).to_response(challenge)
        case RequestValidationError():
            return build_problem(InvalidInput(_format_request_error(error))).to_response()
        case HTTPException():
            code = HTTPStatus(error.status_code).phrase.lower().replace(" ", "-")
            detail = "no route matches this path." if error.status_code == 404 else f"{error.detail}."
            return Problem.from_status(error.status_code, code, detail).to_response(dict(error.headers or {}))
    return Problem.from_status(*SERVER_ERROR, _FIXED_DETAILS[SERVER_ERROR.code]).to_response()


def _format_request_error(error: RequestValidationError) -> str:
    """Return the message that the Python API and the CLI use, without FastAPI's "body" or "query" prefix."""
    field_errors: list[Any] = [{**details, "loc": details["loc"][1:] or details["loc"]} for details in error.errors()]
    return format_validation_error(ValidationError.from_exception_data("request", field_errors))
