"""Applies the rules that depend on elapsed time to a delivery whose schedule row is overdue."""

from collections.abc import Container

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.unit_of_work import UnitOfWork
from sendbook.ledger.domain import attempts, fallback
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.store.ordering_predecessors import list_predecessors
from sendbook.ledger.store.recorder import MAX_POSITION
lazy from sendbook.projections.queries.wait_reasons import get_flow_control_holds, get_wait_reasons

# Each predecessor waits for its own, so only the nearest need to be checked.
_MAX_PREDECESSORS = 8


def process_overdue_delivery(unit_of_work: UnitOfWork, policies: ChannelPolicies, delivery: Delivery) -> None:
    """Append the events that elapsed time causes: an expired lease, the end of a wait, a timeout or the expiry."""
    now_ms, channel = unit_of_work.now_ms, delivery.intent.channel
    capabilities = policies.get_capabilities(channel)
    if delivery.in_flight:
        unit_of_work.append_event(delivery, attempts.expire_lease(delivery, now_ms, capabilities))
    # The next event depends on the channel's capabilities, so it is left to a worker that has the channel.
    jitter = unit_of_work.store.random.random
    if channel in policies and (event := attempts.decide_next_event(delivery, now_ms, capabilities, jitter)):
        unit_of_work.append_event(delivery, event)
    if delivery.is_scheduled and now_ms >= delivery.expires_at:
        terminal_event = attempts.acknowledge_delivery(delivery) or attempts.expire_delivery(delivery)
        unit_of_work.append_event(delivery, terminal_event)
    elif delivery.is_scheduled and now_ms >= delivery.ends_at:
        unit_of_work.append_event(delivery, _extend_budget(unit_of_work, delivery) or attempts.time_out_step(delivery))
    if delivery.is_scheduled and now_ms >= delivery.deadline_at:
        unit_of_work.append_event(delivery, _review_step(unit_of_work, delivery))
    unit_of_work.release_lease(delivery)


def _review_step(unit_of_work: UnitOfWork, delivery: Delivery) -> ev.Expired | ev.StepExtended:
    store, now_ms = unit_of_work.store, unit_of_work.now_ms
    chain = list(unit_of_work.load_aggregates(Delivery, delivery.sibling_ids).values())
    holds = get_flow_control_holds(store, {(step.intent.channel, step.destination) for step in chain}, MAX_POSITION)
    held_steps = [step for step in chain if (step.intent.channel, step.destination) in holds]
    may_yield = _extend_for_ordering(unit_of_work, delivery) is None
    return fallback.review_step(delivery, chain, held_steps, may_yield, now_ms)


def _extend_for_ordering(unit_of_work: UnitOfWork, delivery: Delivery) -> ev.StepExtended | None:
    if not delivery.intent.ordered:
        return None
    positions = list_predecessors(unit_of_work.store.database, delivery.first_position, _MAX_PREDECESSORS)
    return fallback.extend_ordered_step(delivery, unit_of_work.load_deliveries_at(positions), unit_of_work.now_ms)


def _extend_budget(unit_of_work: UnitOfWork, delivery: Delivery) -> ev.StepExtended | None:
    """Return the event that extends the budget of a step which waits for a worker, capacity or its ordering group."""
    now_ms = unit_of_work.now_ms
    # The log may not yet record that the worker is back.
    if (event := fallback.extend_step(delivery, now_ms)) and _is_waiting_only_for(unit_of_work, delivery, {"worker"}):
        return event
    if event := _extend_for_ordering(unit_of_work, delivery):
        return event
    if not delivery.fallback_started:
        return None
    chain = list(unit_of_work.load_aggregates(Delivery, delivery.sibling_ids).values())
    event = fallback.extend_backlogged_step(delivery, chain, now_ms)
    return event if event and _is_waiting_only_for(unit_of_work, delivery, {"worker", "rate-limit"}) else None


def _is_waiting_only_for(unit_of_work: UnitOfWork, delivery: Delivery, reasons: Container[str]) -> bool:
    """Return True if a live worker serves the delivery's channel, and no hold outside `reasons` delays it."""
    store, now_ms = unit_of_work.store, unit_of_work.now_ms
    if delivery.intent.channel not in store.worker_registry.list_channels_served_since(now_ms):
        return False
    wait = get_wait_reasons(store, [delivery], now_ms).get(delivery.id)
    return wait is None or wait.reason in reasons
