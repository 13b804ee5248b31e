"""The rules for matching and recording receipts."""

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.receipt import ACCEPTANCE_RECEIPT_KINDS, ReceiptKind
from sendbook.ledger.domain.recipient import COMPLAINT, HARD_BOUNCE, OPTED_OUT

# These kinds state what the recipient consents to, so they apply to an address even without a delivery.
CONSENT_RECEIPT_KINDS = frozenset({"opted-out", "opted-in"})


def can_match_delivery(delivery: Delivery, kind: ReceiptKind, generation: int | None) -> bool:
    """Return True if a receipt of `kind` can concern `generation`, or any generation if that is None.

    A receipt that implies acceptance requires an attempt of that generation. An opt-out or opt-in requires none.
    """
    if kind not in ACCEPTANCE_RECEIPT_KINDS:
        return (generation or 1) <= delivery.generation
    return any(generation in (None, known) for known in delivery.handoff_generations)


def record_receipt(delivery: Delivery, receipt_event: ev.ReceiptEventBase, generation: int | None) -> list[ev.Event]:
    """Return the events that record a receipt, or [] for a repeat. It never counts for a later generation."""
    if receipt_event.identity in delivery.receipts:
        return []
    generation = generation or resolve_generation(delivery, receipt_event.provider_id)
    fields = {name: getattr(receipt_event, name) for name in ev.ReceiptEventBase.model_fields if name != "digest"}
    events: list[ev.Event] = [ev.ReceiptRecorded(**fields, edition=generation)]
    if receipt_event.kind in ACCEPTANCE_RECEIPT_KINDS and generation == delivery.generation and not delivery.accepted:
        events.append(ev.SinkAccepted(source="receipt", provider_id=receipt_event.provider_id, edition=generation))
    return events


def resolve_generation(delivery: Delivery, provider_id: str | None) -> int:
    """Return the generation that has `provider_id`, or else the last one attempted: never one that is still unsent."""
    known_ids = [(attempt.provider_id, attempt.generation) for attempt in delivery.attempts]
    known_ids += [(receipt.provider_id, receipt.edition) for receipt in delivery.receipts.values()]
    matches = (generation for known_id, generation in known_ids if provider_id and known_id == provider_id)
    return next(matches, max(delivery.handoff_generations, default=1))


def get_suppression_source(receipt_event: ev.ReceiptEventBase) -> str | None:
    """Return the source of the suppression that the receipt causes, or None."""
    if receipt_event.kind == "bounced":
        return HARD_BOUNCE if receipt_event.cause == "invalid-address" else None
    return {"complained": COMPLAINT, "opted-out": OPTED_OUT}.get(receipt_event.kind)


def concerns_recipient(receipt_event: ev.ReceiptEventBase) -> bool:
    """Return True if the receipt can add or lift a suppression."""
    return receipt_event.kind == "opted-in" or get_suppression_source(receipt_event) is not None


def get_evidence_time(delivery: Delivery, receipt_event: ev.ReceiptEventBase, generation: int) -> int | None:
    """Return the time at which the receipt's statement was true, or None if that is unknown.

    An opt-out with the code of a bounce is the reason for that bounce, so it dates from the attempt.
    """
    if receipt_event.occurred_at or receipt_event.kind != "opted-out" or not receipt_event.code:
        return receipt_event.occurred_at
    if not any(other.kind == "bounced" and other.code == receipt_event.code for other in delivery.receipts.values()):
        return None
    return max((attempt.started_at for attempt in delivery.attempts if attempt.generation == generation), default=None)
