"""The settings that every channel has."""

import re
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sendbook.ledger.domain.retry import RetryProfile
from sendbook.ledger.domain.times import Duration, parse_duration, to_ms

PositiveDuration = Annotated[Duration, Field(ge=timedelta(milliseconds=1))]


def _parse_rate(value: object) -> object:
    """Convert a string such as "600/m" to a rate per second. Return any other type unchanged."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r" *([0-9]{1,9}(?:\.[0-9]{1,6})?) *(?:/ *([0-9]{0,9})(ms|[smhd]) *)?", value):
        period = parse_duration((match[2] or "1") + (match[3] or "s"))
        if period:
            return float(match[1]) / period.total_seconds()
    raise ValueError('must be a rate such as "100/s" or "600/m"')


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass

    class _CoercingMetaclass(ModelMetaclass):
        """With pydantic's own metaclass, mypy accepts only a field's validated type, and rejects `timeout="5s"`."""
else:
    _CoercingMetaclass = type(BaseModel)


class Settings(BaseModel, metaclass=_CoercingMetaclass):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)


class Retry(Settings):
    """The retry policy. Even with the minimum jitter, the defaults retry for more than a day."""

    max_attempts: Annotated[int, Field(ge=1, le=1000)] = 26
    base: PositiveDuration = timedelta(seconds=5)
    cap: PositiveDuration = timedelta(hours=4)
    max_hint: Duration = timedelta(hours=1)
    expire_after: PositiveDuration = timedelta(days=3)
    max_uncertain_resends: Annotated[int, Field(ge=0, le=1000)] = 1

    @model_validator(mode="after")
    def _validate_cap(self) -> Self:
        if {"base", "cap"} <= self.model_fields_set and self.cap < self.base:
            raise ValueError("cap must not be shorter than base")
        return self

    def to_profile(self) -> RetryProfile:
        cap = self.cap if "cap" in self.model_fields_set else max(self.cap, self.base)
        base_ms, cap_ms, hint_ms, expiry_ms = map(to_ms, (self.base, cap, self.max_hint, self.expire_after))
        return RetryProfile(self.max_attempts, base_ms, cap_ms, hint_ms, expiry_ms, self.max_uncertain_resends)


class Breaker(Settings):
    """Opens after `failures` consecutive failed deliveries (0 disables it). Probe intervals grow to `cooldown`."""

    failures: Annotated[int, Field(ge=0, le=100_000)] = 20
    cooldown: PositiveDuration = timedelta(seconds=30)


RatePerSecond = Annotated[float, BeforeValidator(_parse_rate), Field(gt=0, le=1e9)]
