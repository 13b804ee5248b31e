"""The input model of a notification, shared by the Python API, file imports and the HTTP API."""

import base64
import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from sendbook.ledger.domain.attachment import parse_attachment_content
from sendbook.ledger.domain.errors import NAME_PATTERN, ONE_LINE_PATTERN, InvalidInput, format_validation_error
from sendbook.ledger.domain.times import Duration, Instant, to_ms

MAX_CONTENT_BYTES = 25 * 1024 * 1024
MAX_NESTING = 64
MAX_TARGETS = 1000
MAX_PRIORITY = 100
CONTENT_TOO_LARGE_MESSAGE = "the content is over the limit of 25 MiB"

Key = Annotated[str, StringConstraints(min_length=1, max_length=512, pattern=ONE_LINE_PATTERN)]
Label = Annotated[str, StringConstraints(min_length=1, max_length=128, pattern=ONE_LINE_PATTERN)]
Line = Annotated[str, StringConstraints(max_length=4096, pattern=ONE_LINE_PATTERN)]
Address = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096, pattern=ONE_LINE_PATTERN)
]
ChannelName = Annotated[str, StringConstraints(max_length=64, pattern=NAME_PATTERN)]
# Any constraint also makes pydantic reject lone surrogates, which no database can store.
Text = Annotated[str, StringConstraints(min_length=0)]


def _validate_json_value(value: Any, depth: int = 1) -> Any:
    """Return `value`, or raise ValueError if it would not survive a JSON round trip."""
    if isinstance(value, dict | list | tuple):
        if depth > MAX_NESTING:
            raise ValueError(f"is nested deeper than the limit of {MAX_NESTING}")
        if isinstance(value, dict) and not all(isinstance(_validate_json_value(name), str) for name in value):
            raise ValueError("has a key that is not text")
        for item in value.values() if isinstance(value, dict) else value:
            _validate_json_value(item, depth + 1)
    elif isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError("holds text that is not valid Unicode") from None
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError("holds NaN or infinity, which JSON can't")
    elif isinstance(value, int):
        if value.bit_length() > 256:
            raise ValueError("holds a number of more than 256 bits")
    elif value is not None:
        raise ValueError(f"holds a {type(value).__name__}, which is not JSON")
    return value


def _require_positive_timeout(value: timedelta) -> timedelta:
    if not to_ms(value):
        raise ValueError('must be at least "1ms". Remove the target to skip it')
    return value


Timeout = Annotated[
    Duration,
    AfterValidator(_require_positive_timeout),
    PlainSerializer(lambda value: f"{value.total_seconds():.3f}s", when_used="json"),
    WithJsonSchema({"type": "string", "examples": ["30s"]}),
]


class InputModel(BaseModel):
    """The base class of caller input. It is immutable, and rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)

    @classmethod
    def parse(cls, given: Self | Mapping[str, Any]) -> Self:
        """Return `given` as a validated model. Raise InvalidInput with a one-line message that names the field."""
        try:
            parsed: Self = cls.__pydantic_validator__.validate_python(given)
        except ValidationError as error:
            raise InvalidInput(format_validation_error(error, cls.model_fields)) from None
        return parsed


class Attachment(InputModel):
    filename: Key
    content: Annotated[
        bytes, BeforeValidator(parse_attachment_content), PlainSerializer(base64.b64encode, when_used="json")
    ]
    content_type: Annotated[str, StringConstraints(max_length=255, pattern=r"^[\w.+-]+/[\w.+-]+$")] | None = None


class Target(InputModel):
    """In a fallback chain, the next target opens if this one has not been sent within `timeout`."""

    channel: ChannelName
    to: Address | None = None
    timeout: Timeout | None = None


class Notification(InputModel):
    """A request to send a message. Only `key`, a target (`channel` or `targets`) and some content are required."""

    key: Key
    channel: ChannelName | None = None
    to: Address | None = None
    subject: Line | None = None
    body: Text | None = None
    html: Text | None = None
    data: Annotated[Any, AfterValidator(_validate_json_value)] = None
    attachments: tuple[Attachment, ...] = ()
    kind: Label | None = None
    tenant: Label | None = None
    ref: Key | None = None
    category: Label | None = None
    priority: Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    ordering_key: Key | None = None
    sequence: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    send_at: Instant | None = None
    expires_at: Instant | None = None
    targets: Annotated[tuple[Target, ...], Field(max_length=MAX_TARGETS)] = ()
    fallback: bool = False
    fallback_if_uncertain: bool = False
    traceparent: Label | None = None

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        if self.targets:
            if self.channel or self.to:
                raise ValueError("give either channel and to, or targets, not both")
            if len({(target.channel, target.to) for target in self.targets}) < len(self.targets):
                raise ValueError("targets: the same target is listed twice")
            if not self.fallback and any(target.timeout for target in self.targets):
                raise ValueError("targets: a timeout needs fallback. To limit a target that has none, set expires_at")
        elif not self.channel:
            raise ValueError("channel: is required, unless targets are given")
        elif self.fallback:
            raise ValueError("fallback: needs a list of targets")
        if not (self.body or self.html or self.subject or self.attachments) and self.data is None:
            raise ValueError("body: some content is required (body, html, subject, data or attachments)")
        if self.fallback_if_uncertain and not self.fallback:
            raise ValueError("fallback_if_uncertain: needs fallback")
        if self.sequence is not None and self.ordering_key is None:
            raise ValueError("sequence: needs an ordering_key")
        if self.send_at and self.expires_at and self.expires_at.timestamp() <= self.send_at.timestamp():
            raise ValueError("expires_at: must be after send_at")
        return self
