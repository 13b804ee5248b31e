"""Finds the target that kept a later fallback target from opening."""

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.recipient import NON_REFUSAL_CAUSES
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.history_text import describe_suppression


def describe_chain_end(store: Store, skipped: Delivery, position: int) -> str | None:
    """Return why `skipped` was cancelled as "chain-ended" at `position`, as a clause, or None if no target shows it."""
    reasons = []
    for step in store.repository.get_deliveries(skipped.sibling_ids, position).values():
        was_opened = not step.intent.index or step.opened_position
        if step.id != skipped.id and was_opened and (reason := _describe_step(step)):
            reasons.append(f"target {step.intent.index + 1} {reason}")
    return ", and ".join(sorted(reasons)) or None


def _describe_step(step: Delivery) -> str | None:
    event = step.terminal_event
    if isinstance(event, ev.Cancelled) and not step.discarded:
        return "was cancelled"
    if step.recipient_refused:
        return "got an opt-out or a complaint"
    if isinstance(event, ev.Suppressed) and not event.step_only and event.cause not in NON_REFUSAL_CAUSES:
        return f"was suppressed ({describe_suppression(event.cause)})"
    return "may have arrived and fallback_if_uncertain is not set" if step.is_fallback_unsafe else None
