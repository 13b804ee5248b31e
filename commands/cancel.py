"""Cancels deliveries. A concurrent claim either fails its version check, or makes the result "may-still-arrive"."""

from collections.abc import Callable, Collection
from typing import get_args

from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.moved_ledger import require_active_ledger
from sendbook.commands.unit_of_work import UnitOfWork, run_command
from sendbook.ledger.domain import interventions
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.interventions import CancelResult
from sendbook.ledger.store.store import Store


def cancel_deliveries(
    store: Store, ids: Collection[bytes], audit_info: AuditInfo, predicate: Callable[[Delivery], bool]
) -> list[CancelResult]:
    """Cancel the deliveries that satisfy `predicate`, and return a result for each of those."""

    def decide_events(unit_of_work: UnitOfWork) -> list[CancelResult]:
        deliveries = filter(predicate, unit_of_work.load_aggregates(Delivery, ids).values())
        return [_cancel_delivery(unit_of_work, delivery, audit_info) for delivery in deliveries]

    return run_command(store, decide_events)


def cancel_notification(store: Store, ids: Collection[bytes], audit_info: AuditInfo) -> CancelResult:
    """Cancel the deliveries, and return the most severe result: too-late, may-still-arrive, then stopped."""

    def decide_events(unit_of_work: UnitOfWork) -> CancelResult:
        deliveries = unit_of_work.load_aggregates(Delivery, ids).values()
        # A target that ended without arriving must not make the result too-late while others are open.
        relevant = [delivery for delivery in deliveries if delivery.is_scheduled or delivery.may_have_arrived]
        results = {delivery: _cancel_delivery(unit_of_work, delivery, audit_info) for delivery in deliveries}
        return max((results[delivery] for delivery in relevant or deliveries), key=get_args(CancelResult).index)

    return run_command(store, decide_events)


def _cancel_delivery(unit_of_work: UnitOfWork, delivery: Delivery, audit_info: AuditInfo) -> CancelResult:
    require_active_ledger(unit_of_work)
    result, event = interventions.cancel_delivery(delivery, audit_info.actor)
    if event:
        unit_of_work.append_with_personal_data(delivery, event, audit_info.personal_data)
    return result
