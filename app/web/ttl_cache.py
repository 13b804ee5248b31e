"""An async cache with a TTL, in which concurrent misses for one key share a single load."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from anyio import CapacityLimiter, to_thread

_MAX_LOADER_THREADS = 4


class _CacheEntry[T](NamedTuple):
    value: T
    expiry_time: float


class AsyncTtlCache[T]:
    """Caches the results of the blocking function `load` for `ttl_seconds`.

    None is not cached, so requests with invalid keys cannot fill the cache. Loads have their own thread limiter, so
    slow requests cannot delay them.
    """

    def __init__(self, load: Callable[[str], T | None], ttl_seconds: float) -> None:
        self._load = load
        self._ttl_seconds = ttl_seconds
        self._thread_limiter = CapacityLimiter(_MAX_LOADER_THREADS)
        self._entries: dict[str, _CacheEntry[T]] = {}
        self._pending_loads: dict[str, asyncio.Task[T | None]] = {}

    async def get(self, key: str) -> T | None:
        entry = self._entries.get(key)
        if entry and monotonic() < entry.expiry_time:
            return entry.value
        if key not in self._pending_loads:
            self._pending_loads[key] = asyncio.create_task(self._refresh_entry(key))
        return await asyncio.shield(self._pending_loads[key])

    async def _refresh_entry(self, key: str) -> T | None:
        self._entries.pop(key, None)
        expiry_time = monotonic() + self._ttl_seconds
        try:
            value = await to_thread.run_sync(self._load, key, limiter=self._thread_limiter)
        finally:
            del self._pending_loads[key]
        if value is not None:
            self._entries[key] = _CacheEntry(value, expiry_time)
        return value
