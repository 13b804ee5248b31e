"""The events about a reused idempotency key."""

from sendbook.ledger.domain.events.base import Event


class RepeatedKeyEvent(Event):
    """The base class of events about a reused idempotency key. `notification` is the ID of the original."""

    notification: str
    channel: str
    tenant: str | None = None


class DuplicateIgnored(RepeatedKeyEvent):
    """An idempotency key was reused with the same content, so no delivery was created."""

    type = "duplicate-ignored"


class ConflictRefused(RepeatedKeyEvent):
    """An idempotency key was reused with different content, so the notification was rejected."""

    type = "conflict-refused"
