"""The events that record providers' receipts."""

from sendbook.ledger.domain.events.base import Event
from sendbook.ledger.domain.receipt import BounceCause, ReceiptKind


class ReceiptEventBase(Event):
    """The base class of receipt events. `identity` is the digest by which a repeated receipt is detected."""

    kind: ReceiptKind
    identity: bytes
    cause: BounceCause | None = None
    code: str | None = None
    provider_id: str | None = None
    occurred_at: int | None = None
    all_categories: bool = False


class ReceiptRecorded(ReceiptEventBase):
    """A provider's receipt was matched to this delivery. `edition` is the generation that it concerns."""

    type = "receipt-recorded"
    edition: int = 1


class ReceiptUnmatched(ReceiptEventBase):
    """A receipt matched no delivery, and was stored so that it can be matched later."""

    type = "receipt-unmatched"
    channel: str | None = None
    tenant: str | None = None


class ReceiptMatched(Event):
    """A previously unmatched receipt was matched to the delivery whose ID is `delivery`."""

    type = "receipt-matched"
    delivery: str
