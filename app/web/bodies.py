"""Reads request bodies under size, time and memory limits, and parses them as JSON."""

import asyncio
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from sendbook.ledger.domain.notification import MAX_NESTING
from sendbook.web.limits import Budget
from sendbook.web.problems import HttpProblemError, OverloadedError


class BodyReader:
    """Reads one request body. Its bytes count against `memory_budget` from their arrival until the block exits."""

    __slots__ = ("_memory_budget", "_received_bytes")

    def __init__(self, memory_budget: Budget) -> None:
        self._memory_budget = memory_budget
        self._received_bytes = 0

    def __enter__(self) -> BodyReader:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._memory_budget.remaining += self._received_bytes

    async def read(
        self, request: Request, content_length: bytes | None, max_bytes: int, timeout_seconds: float
    ) -> bytes:
        """Return the body. If the `content_length` header exceeds a limit, raise before reading anything."""
        if content_length and content_length.isdigit():
            self._check_size(int(content_length[:20]), max_bytes)
        chunks, more_body = [], True
        try:
            async with asyncio.timeout(timeout_seconds):
                while more_body:
                    message = await request.receive()
                    if message["type"] != "http.request":
                        detail = "the connection closed before the body was complete."
                        raise HttpProblemError(400, "incomplete-body", detail)
                    chunk, more_body = message.get("body", b""), message.get("more_body", False)
                    self._check_size(len(chunk), max_bytes)
                    self._received_bytes += len(chunk)
                    self._memory_budget.remaining -= len(chunk)
                    chunks.append(chunk)
        except TimeoutError:
            detail = f"the body took longer than the limit of {timeout_seconds:g} s to arrive."
            raise HttpProblemError(408, "slow-body", detail, {"Connection": "close"}) from None
        return b"".join(chunks)

    def _check_size(self, incoming_bytes: int, max_bytes: int) -> None:
        if self._received_bytes + incoming_bytes > max_bytes:
            raise HttpProblemError(413, "too-large", f"the body is over this route's limit of {max_bytes:,} bytes.")
        if incoming_bytes > self._memory_budget.remaining:
            raise OverloadedError


def parse_json(body: bytes, content_type: bytes | None) -> Any:
    """Return the parsed `body`. Raise a 415 problem for another `content_type`, and a 400 for invalid JSON."""
    if (content_type or b"").partition(b";")[0].strip().lower() != b"application/json":
        raise HttpProblemError(415, "not-json", 'the body must be JSON, with "Content-Type: application/json".')
    try:
        return from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            detail = f"the JSON is nested deeper than the limit of {MAX_NESTING}."
            raise HttpProblemError(400, "too-deep", detail) from None
        raise HttpProblemError(400, "broken-json", f"the body is not valid JSON: {error}.") from None
