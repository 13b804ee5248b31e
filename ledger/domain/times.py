"""Instants and durations. Internally both are integer milliseconds, and instants count from the Unix epoch."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import AfterValidator, AwareDatetime, BeforeValidator

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_INSTANT = datetime(9000, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_UNIT_MS = frozendict(d=86_400_000, h=3_600_000, m=60_000, s=1000, ms=1)
_DURATION_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) *(ms|[smhd]) *")
_MAX_DURATION = timedelta(days=36_500)


def to_ms(value: datetime | timedelta) -> int:
    return (value - _EPOCH if isinstance(value, datetime) else value) // _MILLISECOND


def to_datetime(instant_ms: int) -> datetime:
    return _EPOCH + instant_ms * _MILLISECOND


def parse_duration(value: object) -> timedelta:
    """Parse a string such as "250ms", "1.5h" or "1h30m". Raise ValueError for a number with no unit."""
    if isinstance(value, str) and 0 < len(text := value.strip().lower()) <= 64 and not _DURATION_PART.sub("", text):
        total_ms = sum(float(amount) * _UNIT_MS[unit] for amount, unit in _DURATION_PART.findall(text))
        value = round(min(total_ms, to_ms(_MAX_DURATION) + 1)) * _MILLISECOND
    if not isinstance(value, timedelta):
        raise ValueError('must be a duration with a unit (ms, s, m, h or d), such as "30s"')
    if not timedelta(0) <= value <= _MAX_DURATION:
        raise ValueError("must be between zero and 100 years")
    return value


def format_duration(duration_ms: float) -> str:
    """Return `duration_ms` in the largest unit that fits, to one decimal, such as "1.5h"."""
    unit = next((unit for unit, unit_ms in _UNIT_MS.items() if duration_ms >= unit_ms), "ms")
    return f"{round(duration_ms / _UNIT_MS[unit], 1):g}{unit}"


def _reject_numeric_instant(value: object) -> object:
    # pydantic would parse 20270131 as a Unix timestamp.
    if isinstance(value, datetime) or (isinstance(value, str) and value[4:5] == "-"):
        return value
    raise ValueError("must be a date and time with a zone, as in 2027-01-31T09:00:00Z")


def _check_instant_range(value: datetime) -> datetime:
    if not _EPOCH <= value < _MAX_INSTANT:
        raise ValueError("must be in the years 1970 to 8999")
    return value


Duration = Annotated[timedelta, BeforeValidator(parse_duration)]
Instant = Annotated[AwareDatetime, BeforeValidator(_reject_numeric_instant), AfterValidator(_check_instant_range)]
