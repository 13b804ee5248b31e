"""The claim that a dispatch cycle returns for each attempt or lookup."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.message import Message


class SlotKind(Enum):
    """The slot in which a send to a destination starts, if it is not a regular one. See `destination_slots`."""

    TRIAL = auto()
    """A regular slot that is held only briefly, because the host has not answered yet."""
    SLOW = auto()
    """The slow pool's share for destinations that answer late or with errors."""
    UNRESPONSIVE = auto()
    """The slow pool's share for destinations that keep timing out."""


class Isolation(IntEnum):
    """How the resend of an attempt that lapsed is kept apart from other sends. See `crash_isolation`."""

    GROUPED = auto()
    """It may start together with others of this level."""
    ALONE = auto()
    EXCLUSIVE = auto()
    """It starts alone, and never overlaps with another of this level."""


@dataclass(slots=True, eq=False)
class Claim:
    """The right to make one attempt or, if `is_lookup`, to query the provider about the last one. It can be pickled."""

    message: Message
    is_lookup: bool
    id: bytes = field(repr=False)
    first_position: int = field(repr=False)
    owner: int = field(repr=False)
    partition_key: str = field(repr=False)
    destination: str = field(repr=False)
    # The bytes that count towards the in-flight limit. It is 0 for a small message.
    size: int = field(repr=False)
    # Avoids a second read of the stream when the result is recorded. The append still checks its version.
    delivery: Delivery | None = field(repr=False)
    release_count: int = field(default=0, repr=False)
    slot_kind: SlotKind | None = field(default=None, repr=False)
    isolation: Isolation | None = field(default=None, repr=False)
    # Set by the worker when the send outlasts its regular slot, and moves to the slow pool.
    has_overflowed: bool = field(default=False, repr=False)
    # Set by the worker when it returns the claim without calling the channel.
    is_released: bool = field(default=False, repr=False)

    @property
    def is_in_slow_pool(self) -> bool:
        """True if the send holds no regular slot."""
        return self.has_overflowed or (self.slot_kind is not None and self.slot_kind is not SlotKind.TRIAL)

    def is_current(self, delivery: Delivery) -> bool:
        """Return True if this claim is for the latest attempt of `delivery`, and is a lookup or still in flight."""
        return len(delivery.attempts) == self.message.attempt and (self.is_lookup or delivery.in_flight is not None)
