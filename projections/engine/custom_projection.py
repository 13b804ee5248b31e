"""The public interface of a custom projection: the base class, and the events that it receives."""

import re
from collections.abc import Sequence
from dataclasses import is_dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar

from sendbook.ledger.domain.errors import ConfigError, NotFound
from sendbook.ledger.domain.events import Event, IntentRecorded
from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.store import Store

_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]{0,31}")


class Recorded:
    """An event with its log metadata. It has no address or content, so a projection never needs erasure."""

    __slots__ = ("_intent_loader", "_recorded", "event")

    def __init__(self, recorded: RecordedEvent, intent_loader: IntentLoader) -> None:
        self._recorded = recorded
        self._intent_loader = intent_loader
        self.event: Event = recorded.event

    @property
    def position(self) -> int:
        return self._recorded.position

    @property
    def at(self) -> datetime:
        """The time at which the event was recorded, in UTC."""
        return to_datetime(self._recorded.recorded_at_ms)

    @property
    def id(self) -> str:
        """The ID of the event's stream. For an event of a delivery, this is the delivery's ID."""
        return self._recorded.stream_id.hex()

    @property
    def intent(self) -> IntentRecorded:
        """The first event of the delivery, which has the channel, tenant, kind and category."""
        try:
            return self._intent_loader.intents[self._recorded.first_position]
        except KeyError:
            raise NotFound(f"{self.event.type} is not an event of a delivery, so it has no intent.") from None


class IntentLoader:
    """Loads the intents of a batch of log rows with one query, on first use."""

    def __init__(self, store: Store, rows: Sequence[LogRow]) -> None:
        self._store = store
        self._rows = rows

    @cached_property
    def intents(self) -> dict[int, IntentRecorded]:
        """The intent of each delivery in the batch, by the first position of its stream."""
        first_rows = self._store.recorder.select_at({row.first_position for row in self._rows})
        return {
            recorded.position: recorded.event
            for recorded in map(self._store.mapper.to_domain_event, first_rows)
            if isinstance(recorded.event, IntentRecorded)
        }


class Projection[R]:
    """A table in which each row is computed from the events that have its key.

    `row` is a dataclass whose fields all have defaults. `follows` lists the event classes to receive, by default all.
    An event may be applied several times before one result is committed, so the methods must modify only the row.
    Increment `version` whenever the code or the row changes: the table is then rebuilt while the old one serves.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    follows: ClassVar[tuple[type[Event], ...]] = (Event,)
    row: type[R]

    def key(self, recorded: Recorded) -> str | None:
        """Return the key of the row that `recorded` changes, or None to skip the event."""
        raise NotImplementedError(f"{type(self).__name__} needs a key method")

    def apply(self, row: R, recorded: Recorded) -> None:
        """Update `row` in place. A new row starts with its default values."""
        raise NotImplementedError(f"{type(self).__name__} needs an apply method")

    def keep(self, row: R) -> bool:
        """Return False to delete `row`. This is called after each `apply`."""
        return True


def validate_projection(projection: Projection[Any]) -> None:
    """Raise ConfigError if a class attribute of `projection` is missing or invalid."""
    name, version, follows = getattr(projection, "name", None), projection.version, projection.follows
    if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
        raise ConfigError(
            f"name must be up to 32 lowercase letters, digits and underscores, starting with a letter; got {name!r}."
        )
    if not isinstance(version, int) or not 1 <= version < 2**63:
        raise ConfigError(f"version must be an integer from 1 to 2**63 - 1; got {version!r}.")
    if not isinstance(follows, tuple) or not all(isinstance(cls, type) and issubclass(cls, Event) for cls in follows):
        raise ConfigError(f"follows must be a tuple of classes from sendbook.events; got {follows!r}.")
    if not is_dataclass(row_class := getattr(projection, "row", None)):
        raise ConfigError(f"row must be a dataclass; got {row_class!r}.")
