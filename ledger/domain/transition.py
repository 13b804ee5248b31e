"""The effect of consecutive events on one delivery."""

from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.domain.recorded_event import RecordedEvent


class DeliveryTransition:
    """A delivery's state before and after `events`. `previous_status` is None for a new delivery.

    Construct it before applying the events, and call `capture_state` after. `delivery` may change later, so read
    mutable state from the transition.
    """

    __slots__ = (
        "attempt_count",
        "cause",
        "delivery",
        "events",
        "in_flight",
        "previous_cause",
        "previous_status",
        "status",
    )
    previous_status: Status | None
    previous_cause: str | None
    status: Status
    cause: str | None
    in_flight: bool
    attempt_count: int

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        if delivery.version:
            self.previous_status, self.previous_cause = delivery.status, delivery.cause
        else:
            self.previous_status = self.previous_cause = None
        self.events: list[RecordedEvent] = []

    def capture_state(self) -> DeliveryTransition:
        delivery = self.delivery
        self.status, self.cause = delivery.status, delivery.cause
        self.in_flight, self.attempt_count = delivery.in_flight is not None, len(delivery.attempts)
        return self

    def merge_earlier(self, earlier: DeliveryTransition) -> None:
        """Take the previous state and the event list from `earlier`, the transition that directly precedes this one."""
        self.previous_status, self.previous_cause = earlier.previous_status, earlier.previous_cause
        self.events = earlier.events
