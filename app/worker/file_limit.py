"""Fits the channels' slow pools into the process's limit of open files, since each send holds a socket."""

import sys
from collections.abc import Mapping
from contextlib import suppress
lazy import resource

from sendbook.channels.base import Channel
from sendbook.commands.dispatch.destination_slots import SLOW_POOL_UNITS

# macOS refuses a higher soft limit.
_RAISED_LIMIT = 10_240
_SLOW_POOL_FRACTION = 0.625


def raise_file_limit() -> None:
    """Raise the soft limit, which is often only 256 or 1,024, as far as the hard limit allows."""
    if sys.platform == "win32":
        return
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _RAISED_LIMIT if hard_limit == resource.RLIM_INFINITY else min(_RAISED_LIMIT, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < limit:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))


def compute_slow_pool_units(channels: Mapping[str, Channel]) -> dict[str, int]:
    """Return the unit of each channel's slow pool: its concurrency, or less if the pools would not fit."""
    pooled_count = sum(
        channel.uses_address and type(channel).destination is not Channel.destination for channel in channels.values()
    )
    max_unit = int(_get_file_limit() * _SLOW_POOL_FRACTION) // (SLOW_POOL_UNITS * max(1, pooled_count))
    return {name: max(1, min(channel.concurrency, max_unit)) for name, channel in channels.items()}


def _get_file_limit() -> int:
    if sys.platform == "win32":
        return _RAISED_LIMIT
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _RAISED_LIMIT if soft_limit == resource.RLIM_INFINITY else soft_limit
