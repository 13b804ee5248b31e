"""The state that the routes and the middleware of one app share."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from sendbook.async_client import AsyncLedger
from sendbook.client import Ledger, create_worker, get_log_head
from sendbook.web.limits import Budget, Limits
from sendbook.web.ttl_cache import AsyncTtlCache
from sendbook.worker.entry_points import run_worker_async
lazy from sendbook.worker.worker import Worker

logger = logging.getLogger("sendbook.web")
# Keys in the ASGI scope.
APP_STATE_KEY = "sendbook.app_state"
PRINCIPAL_KEY = "sendbook.principal"
# A revoked API key keeps working for at most this long.
_PRINCIPAL_TTL_SECONDS = 0.5
_LOG_HEAD_TTL_SECONDS = 0.5


class AppState:
    """Fully initialized by its constructor, because the lifespan of a mounted app never runs."""

    def __init__(self, ledger: Ledger, limits: Limits) -> None:
        self.ledger = ledger
        self.async_ledger = AsyncLedger(ledger)
        self.limits = limits
        self.principal_cache = AsyncTtlCache(ledger.authenticate, _PRINCIPAL_TTL_SECONDS)
        self.log_head_cache = AsyncTtlCache(lambda _: get_log_head(ledger), _LOG_HEAD_TTL_SECONDS)
        self.active_request_count = 0
        self.active_requests_by_key = Counter[str]()
        self.response_counts = Counter[tuple[str, int]]()
        """The number of responses, by route template and status."""
        self.api_body_budget = Budget(limits.held_bytes)
        # The signed endpoints require no API key. Separate budgets prevent them from starving the API.
        self.signed_body_budget = Budget(limits.held_bytes // 4)
        self.signed_request_budget = Budget(max(1, limits.requests // 4))
        # Large bodies are parsed one at a time, because parsed JSON can be many times the size of its text.
        self.large_body_lock = asyncio.Lock()
        self.last_commit_failure_time: float | None = None
        """The value of `time.monotonic()` when a send last failed to commit."""
        self.worker: Worker | None = None
        self.has_worker_failed = False

    @asynccontextmanager
    async def run_worker(self) -> AsyncIterator[None]:
        """Run a worker on this event loop. On exit, wait until its in-flight attempts are finished and recorded."""
        self.worker = create_worker(self.ledger)
        worker_task = asyncio.create_task(self._run_until_stopped(self.worker))
        try:
            yield
        finally:
            self.worker.stopping.set()
            await worker_task

    async def _run_until_stopped(self, worker: Worker) -> None:
        try:
            await run_worker_async(worker, drain=False)
        except Exception:
            self.has_worker_failed = True
            logger.exception("the worker failed")


def get_app_state(request: Request) -> AppState:
    state: AppState = request.scope[APP_STATE_KEY]
    return state
