"""Formats counts, durations and times for the console."""

import re
from datetime import UTC, datetime, timedelta

from sendbook.ledger.domain.times import format_duration

_SECONDS_PER_UNIT = frozendict(day=86_400, hour=3600, minute=60, second=1)


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` followed by its noun, as in "1,200 events"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_duration_label(duration_ms: int) -> str:
    """Return a label such as "15 min". Next to counts, "15m" would read as 15 million."""
    return re.sub(r"[a-z]+", lambda unit: " min" if unit[0] == "m" else f" {unit[0]}", format_duration(duration_ms))


def format_relative_time(timestamp: datetime) -> str:
    """Return the time until or since `timestamp`, as in "in 2 hours" or "3 days ago"."""
    offset = timestamp - datetime.now(UTC)
    if abs(offset) < timedelta(seconds=5):
        return "just now" if offset < timedelta(0) else "now"
    seconds = abs(offset.total_seconds())
    unit = next(unit for unit, unit_seconds in _SECONDS_PER_UNIT.items() if seconds >= unit_seconds)
    duration = format_count(int(seconds // _SECONDS_PER_UNIT[unit]), unit)
    return f"in {duration}" if offset > timedelta(0) else f"{duration} ago"
