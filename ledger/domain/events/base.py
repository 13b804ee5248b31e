"""The base classes of events, and the registry of their types."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict


class Event(BaseModel):
    """The base class of events. `type` is the stored type name, which registers the subclass in EVENT_TYPES."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64", defer_build=True)

    type: ClassVar[str]
    digest: bytes | None = None

    def __init_subclass__(cls) -> None:
        if "type" in vars(cls):
            EVENT_TYPES[cls.type] = cls

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Return `cls(**fields)`, in a third of the time."""
        event: Self = cls.__pydantic_validator__.validate_python(fields)
        return event


EVENT_TYPES: dict[str, type[Event]] = {}


class Intervention(Event):
    """The base class of events that `actor`, a person or program, requested. The reason is stored as content."""

    actor: str
