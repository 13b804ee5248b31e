"""The rules for a fallback chain: the deliveries of one notification, tried one step at a time.

Steps first open in target order. Then those that timed out alternate until one arrives or only one is left. Their
budgets double, and shrink again toward the expiry, so the number of events is logarithmic in the chain's lifetime.
A step that cannot start an attempt yields early to one that can. The interval of that review grows geometrically too.
"""

from collections.abc import Container, Iterable, Sequence

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.budget import (
    MAX_DEFAULT_BUDGET_MS,
    compute_default_deadline,
    compute_step_deadline,
    omit_default_deadline,
)
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.lifecycle import CLOSED, STANDBY, WAITING
from sendbook.ledger.domain.recipient import COMPLAINT, NON_REFUSAL_CAUSES, OPTED_OUT, ChannelTraits, Recipient

SYSTEM_ACTOR = "sendbook"
# A running worker notices a step's deadline sooner than this.
MAX_SCAN_DELAY_MS = 5000
# A step in a backlog leaves at least this much time to each step that could resume.
MIN_RESERVED_MS = 30_000
MIN_ORDERING_EXTENSION_MS = 1000
MIN_REVIEW_INTERVAL_MS = 10_000
# A step is reviewed again after this fraction of its notification's age.
REVIEW_AGE_DIVISOR = 4


def advance_chain(chain: Sequence[Delivery], now_ms: int) -> list[tuple[Delivery, ev.Event]]:
    """Return the events that open the next step of `chain` and close its unusable ones, each with its delivery.

    The next step opens once all others have ended without arriving. A step that this function cancelled can still open
    before its expiry, as when a bounce follows acceptance.
    """
    opened = [delivery for delivery in chain if _was_opened(delivery)]
    has_arrived = any(map(_has_arrived, opened))
    if not has_arrived and any(delivery.phase is not CLOSED or delivery.in_flight for delivery in opened):
        return []
    allowed = _list_allowed_steps(chain)
    disallowed = set(chain).difference(allowed)
    events: list[tuple[Delivery, ev.Event]] = []
    for delivery in chain:
        if delivery.phase is not STANDBY:
            continue
        if delivery in disallowed:
            events.append((delivery, _skip_step(delivery, has_arrived)))
        elif now_ms >= delivery.expires_at:
            events.append((delivery, ev.Expired(may_have_arrived=delivery.may_have_arrived)))
    if usable := [delivery for delivery in allowed if now_ms < delivery.expires_at]:
        unused = (delivery for delivery in usable if not delivery.is_timed_out)
        step = next(unused, None) or min(usable, key=lambda step: (max(now_ms, step.due_at), step.opened_position))
        events.append((step, _open_step(step, usable, now_ms)))
    return events


def compute_retry_deadline(delivery: Delivery, chain: Sequence[Delivery], due_at: int) -> int | None:
    """Return the step deadline for a manual retry of `delivery`, or None if no other step could follow it."""
    if delivery.recipient_refused or has_active_sibling(delivery, chain):
        return None
    return _compute_deadline(delivery, _list_usable_siblings(delivery, chain, due_at), due_at)


def extend_step(delivery: Delivery, now_ms: int) -> ev.StepExtended | None:
    """Return the event that restarts the budget of an untried step, if it ran out while no worker was running."""
    if delivery.phase is not WAITING or delivery.current_attempts or delivery.fallback_at is None:
        return None
    if delivery.is_step_extended or not delivery.ends_at + MAX_SCAN_DELAY_MS < now_ms < delivery.expires_at:
        return None
    intent = delivery.intent
    # An explicit timeout must not use up the time that is left for the later steps.
    deadline = compute_default_deadline(now_ms, delivery.expires_at, max(2, intent.targets - intent.index))
    return ev.StepExtended(step_deadline=min(deadline, now_ms + intent.timeout_ms) if intent.timeout_ms else deadline)


def extend_backlogged_step(delivery: Delivery, chain: Sequence[Delivery], now_ms: int) -> ev.StepExtended | None:
    """Return the event that keeps an untried step open, if every step that could follow it has already timed out.

    This is for a step that waits only for capacity. A timeout would send it to the back of its channel's queue.
    """
    if delivery.phase is not WAITING or delivery.current_attempts:
        return None
    usable = _list_usable_siblings(delivery, chain, now_ms)
    if not usable or not all(step.is_timed_out for step in usable):
        return None
    share_ms = _compute_share_ms(usable, now_ms)
    if share_ms < MIN_RESERVED_MS:
        return None
    # Doubling the wait so far keeps the number of extensions logarithmic.
    return ev.StepExtended(step_deadline=now_ms + min(share_ms, max(MIN_RESERVED_MS, now_ms - delivery.due_at)))


def extend_ordered_step(delivery: Delivery, predecessors: Iterable[Delivery], now_ms: int) -> ev.StepExtended | None:
    """Return the event that keeps a step open while an earlier step of its ordering group may still fall back.

    Return None close to the expiry, since a message that is out of order is better than one that is lost.
    """
    # An attempt in flight suspends `fallback_at`, which applies again if the attempt fails.
    deadlines = [
        step.step_deadline for step in predecessors if step.step_deadline and (step.in_flight or step.fallback_at)
    ]
    share_ms = (delivery.expires_at - now_ms) // max(2, delivery.intent.targets - delivery.intent.index)
    if delivery.phase is not WAITING or not deadlines or share_ms < MIN_RESERVED_MS:
        return None
    # A minimum that grows with the delay keeps the number of extensions logarithmic.
    min_extension_ms = max(MIN_ORDERING_EXTENSION_MS, (now_ms - max(deadlines)) // REVIEW_AGE_DIVISOR)
    return ev.StepExtended(step_deadline=now_ms + min(share_ms, max(min_extension_ms, max(deadlines) - now_ms)))


def review_step(
    delivery: Delivery, chain: Sequence[Delivery], held_steps: Container[Delivery], may_yield: bool, now_ms: int
) -> ev.Expired | ev.StepExtended:
    """Return the event that ends a waiting step in favor of one that timed out, or that schedules its next review.

    `held_steps` are those behind a pause, an open breaker or a missing worker. `may_yield` is False if the step
    would overtake an earlier one of its ordering group.
    """
    usable = _list_usable_siblings(delivery, chain, now_ms)
    timed_out = [step for step in usable if step.is_timed_out]
    # A backoff alone must not open an unused step ahead of its time.
    cannot_start = delivery in held_steps or (now_ms < delivery.due_at and len(timed_out) == len(usable))
    has_ready_sibling = any(step.due_at <= now_ms and step not in held_steps for step in timed_out)
    if may_yield and cannot_start and has_ready_sibling and not delivery.may_have_arrived:
        return ev.Expired(cause="timed-out", yielded=True)
    age_ms = now_ms - (delivery.intent.send_at or delivery.recorded_at)
    review_at = _compute_review_time(timed_out, now_ms + max(MIN_REVIEW_INTERVAL_MS, age_ms // REVIEW_AGE_DIVISOR))
    return ev.StepExtended(
        step_deadline=delivery.step_deadline or delivery.expires_at, review_at=review_at or delivery.expires_at
    )


def scope_suppression(
    event: ev.Suppressed, delivery: Delivery, recipient: Recipient, channel: ChannelTraits
) -> ev.Suppressed:
    """Return `event` with `step_only` set, if each refusal that covers the step is an operator's for its channel."""
    intent = delivery.intent
    if not intent.fallback or event.cause in NON_REFUSAL_CAUSES:
        return event
    step_only = all(
        entry.source not in (OPTED_OUT, COMPLAINT) and not entry.scope.covers_all_channels
        for entry in recipient.suppressions
        if entry.source not in NON_REFUSAL_CAUSES and entry.key.covers_message(intent.tenant, intent.category, channel)
    )
    return event.model_copy(update={"step_only": True}) if step_only else event


def has_active_sibling(delivery: Delivery, chain: Iterable[Delivery]) -> bool:
    """Return True if another target is accepted or scheduled, so that retrying `delivery` would send a second copy."""
    return any(sibling.is_scheduled or _has_arrived(sibling) for sibling in chain if sibling is not delivery)


def get_representative_step(chain: Sequence[Delivery]) -> Delivery:
    """Return the step that has arrived, or else is open, or else may have arrived, or else was opened last."""

    def rank_step(delivery: Delivery) -> tuple[int, ...]:
        has_arrived = _has_arrived(delivery)
        is_delivered = has_arrived and delivery.delivered
        return is_delivered, has_arrived, delivery.is_scheduled, delivery.may_have_arrived, delivery.opened_position

    return max([delivery for delivery in chain if _was_opened(delivery)] or chain, key=rank_step)


def _list_allowed_steps(chain: Sequence[Delivery]) -> list[Delivery]:
    """Return the steps that may open or resume once no other step is open, whether or not they have expired."""
    opened = [delivery for delivery in chain if _was_opened(delivery)]
    if any(map(_should_end_chain, opened)):
        return []
    refused_index = next((delivery.intent.index for delivery in opened if _was_refused(delivery)), None)
    if refused_index is None:
        return [delivery for delivery in chain if delivery.can_open]
    # A refusal concerns its own target. Without its time budget, an earlier step would have continued regardless.
    return [delivery for delivery in chain if delivery.is_resumable and delivery.intent.index < refused_index]


def _list_usable_siblings(delivery: Delivery, chain: Sequence[Delivery], at_ms: int) -> list[Delivery]:
    allowed = _list_allowed_steps([sibling for sibling in chain if sibling is not delivery])
    return [step for step in allowed if at_ms < step.expires_at]


def _compute_review_time(timed_out: Sequence[Delivery], earliest_ms: int) -> int | None:
    """Return when the first step of `timed_out` is due, but not before `earliest_ms`. None if there is no such step."""
    return max(earliest_ms, min(step.due_at for step in timed_out)) if timed_out else None


def _open_step(step: Delivery, usable: Sequence[Delivery], now_ms: int) -> ev.FallbackStarted:
    due_at, expires_at = max(now_ms, step.due_at), step.expires_at
    if not step.fixed_expiry:
        expires_at = min(expires_at, due_at + step.intent.retry.expire_after_ms)
    deadline = _compute_deadline(step, usable, due_at) or expires_at
    timed_out = [other for other in usable if other is not step and other.is_timed_out]
    return ev.FallbackStarted(
        expires_at=expires_at,
        step_deadline=omit_default_deadline(deadline, due_at, expires_at, step.intent.targets - step.intent.index),
        due_at=due_at if due_at > now_ms else None,
        resumed=step.is_timed_out,
        review_at=_compute_review_time(timed_out, now_ms + MIN_REVIEW_INTERVAL_MS),
    )


def _skip_step(step: Delivery, has_arrived: bool) -> ev.Cancelled:
    return ev.Cancelled(
        actor=SYSTEM_ACTOR, cause="not-needed" if has_arrived else "chain-ended", may_still_arrive=step.may_have_arrived
    )


def _compute_deadline(step: Delivery, usable: Sequence[Delivery], due_at: int) -> int | None:
    """Return the deadline of `step`, or None if no other step could follow. Its `timeout` applies only once."""
    others = [other for other in usable if other is not step]
    timeout_ms = None if step.timeout_count else step.intent.timeout_ms
    if unused := [other for other in others if not other.is_timed_out]:
        return compute_step_deadline(due_at, unused[0].expires_at, len(unused) + 1, timeout_ms)
    # A share that is shorter than the scan delay could end before a worker has seen it.
    resumable = [other for other in others if other.expires_at - due_at >= MAX_SCAN_DELAY_MS * (len(others) + 1)]
    if not resumable:
        return None
    budget_ms = timeout_ms or min(MAX_DEFAULT_BUDGET_MS << step.timeout_count, _compute_share_ms(resumable, due_at))
    return max(due_at + budget_ms, min(other.due_at for other in resumable))


def _compute_share_ms(others: Sequence[Delivery], start_at: int) -> int:
    """Return an equal share, among the open step and `others`, of the time until the first of `others` expires."""
    return (min(other.expires_at for other in others) - start_at) // (len(others) + 1)


def _has_arrived(delivery: Delivery) -> bool:
    return delivery.accepted and not delivery.bounce_cause


def _was_opened(delivery: Delivery) -> bool:
    """Return False for a target that never left standby. If cancelled, it is skipped and does not end the chain."""
    return (
        not delivery.intent.index
        or delivery.fallback_started
        or delivery.accepted
        or bool(delivery.retry_command_digests)
    )


def _was_refused(delivery: Delivery) -> bool:
    event = delivery.terminal_event
    is_refusal = isinstance(event, ev.Suppressed) and not event.step_only and event.cause not in NON_REFUSAL_CAUSES
    return delivery.recipient_refused or is_refusal


def _should_end_chain(delivery: Delivery) -> bool:
    """Return True if `delivery` arrived or was cancelled, or may have arrived when the chain does not allow that."""
    was_cancelled = isinstance(delivery.terminal_event, ev.Cancelled) and not delivery.discarded
    return _has_arrived(delivery) or was_cancelled or delivery.is_fallback_unsafe
