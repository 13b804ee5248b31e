"""The liveness and readiness probes. They require no API key, so they report only which check failed."""

import asyncio
from time import monotonic
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.requests import Request

from sendbook.ledger.domain.errors import StoreError
from sendbook.web.problems import HttpProblemError
from sendbook.web.state import AppState, get_app_state

_DATABASE_TIMEOUT_SECONDS = 2
# A healthy worker completes a dispatch cycle several times a second, even when idle.
_READINESS_STALL_SECONDS = 15
_LIVENESS_STALL_SECONDS = 120
# How long the server is not ready after a failed commit.
_COMMIT_FAILURE_WINDOW_SECONDS = 5

router = APIRouter(tags=["Health"])


class Healthy(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/healthz", name="liveness")
async def check_liveness(request: Request) -> Healthy:
    """Return 503 if a restart would help: the worker has failed, or is stalled while the database is reachable."""
    state = get_app_state(request)
    is_stalled = _get_seconds_since_progress(state) > _LIVENESS_STALL_SECONDS
    if state.has_worker_failed or (is_stalled and await _is_database_reachable(state)):
        raise HttpProblemError(503, "worker-stalled", "the worker has stopped making progress.")
    return Healthy()


@router.get("/readyz", name="readiness")
async def check_readiness(request: Request) -> Healthy:
    """Return 503 while the database is unreachable, commits fail, or the worker is stalled."""
    state = get_app_state(request)
    if not await _is_database_reachable(state):
        raise HttpProblemError(503, "database-unreachable", "the database is unreachable.")
    failure_time = state.last_commit_failure_time
    if failure_time and monotonic() - failure_time < _COMMIT_FAILURE_WINDOW_SECONDS:
        raise HttpProblemError(503, "commits-failing", "the database has just failed to commit.")
    if state.has_worker_failed or _get_seconds_since_progress(state) > _READINESS_STALL_SECONDS:
        raise HttpProblemError(503, "worker-stalled", "the worker has stopped making progress.")
    return Healthy()


def _get_seconds_since_progress(state: AppState) -> float:
    return monotonic() - state.worker.last_cycle_at if state.worker else 0


async def _is_database_reachable(state: AppState) -> bool:
    try:
        await asyncio.wait_for(state.log_head_cache.get(""), _DATABASE_TIMEOUT_SECONDS)
    except TimeoutError, StoreError:
        return False
    return True
