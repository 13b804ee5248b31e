"""Resends the attempts that lapsed in a crash apart from other work, because any of them may have caused it.

A send is fragile if a second lapse would duplicate its message or make it a dead letter. Each resend gets a window:
the fragile sends in flight finish first, and no new ones start until it has ended. Either wait lasts at most
WINDOW_MS, and new fragile work gets a turn between two windows, so a hanging resend cannot hold up other deliveries.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.dispatch.claim import Claim, Isolation, SlotKind
from sendbook.ledger.domain.attempt import Attempt
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.lifecycle import WAITING
from sendbook.ledger.domain.outcome import OutcomeKind
from sendbook.ledger.store.rate_limiter import RateLimiter

WINDOW_MS = 2000


class DeferredResend(NamedTuple):
    """A resend that keeps its lease while it waits for its window, so that it blocks no other row."""

    channel: str
    isolation: Isolation
    slot_kind: SlotKind | None


@dataclass(slots=True)
class IsolationPlan:
    """The restrictions on one dispatch cycle, and the decisions of its latest run."""

    free_slots: Mapping[str, int]
    """The slots that are left for the lease allocator."""
    resumed: dict[int, DeferredResend] = field(default_factory=dict)
    """The deferred resends that may start now, by first position."""
    allowed: Collection[Isolation] = tuple(Isolation)
    """The levels at which a newly leased resend may start."""
    is_window_open: bool = False
    has_fragile_channels: bool = False
    next_permit_at_ms: int | None = None
    """The time of the earliest permit that a deferred resend waits for."""
    started: dict[int, Isolation] = field(default_factory=dict)
    deferred: dict[int, DeferredResend] = field(default_factory=dict)


class CrashIsolation:
    def __init__(self, policies: ChannelPolicies, rate_limiter: RateLimiter, lease_ms: int) -> None:
        self._policies = policies
        self._rate_limiter = rate_limiter
        self._lease_ms = lease_ms
        self._fragile_channels = {name for name, policy in policies.items() if not policy.tolerates_repeats}
        self.deferred: dict[int, DeferredResend] = {}
        """By first position, oldest first."""
        self._is_new_work_next = False
        self._hold_end_ms = 0
        self._last_resumed_channel = ""

    def plan_cycle(self, free_slots: Mapping[str, int], active_claims: Collection[Claim], now_ms: int) -> IsolationPlan:
        plan = IsolationPlan(free_slots, has_fragile_channels=not self._fragile_channels.isdisjoint(free_slots))
        resends = [claim for claim in active_claims if claim.isolation]
        in_window = {claim.isolation for claim in resends if now_ms - claim.message.started_at_ms < WINDOW_MS}
        has_exclusive = any(claim.isolation is Isolation.EXCLUSIVE for claim in resends)
        candidates = [level for level in Isolation if not (has_exclusive and level is Isolation.EXCLUSIVE)]
        plan.is_window_open = bool(in_window)
        if in_window:
            can_join = in_window == {Isolation.GROUPED} and not plan.has_fragile_channels
            plan.allowed = [Isolation.GROUPED] if can_join else []
        else:
            plan.allowed = [] if self._has_recent_fragile_send(active_claims, now_ms) else candidates
        permit_times_ms = self._get_pending_permit_times(now_ms) if self.deferred else {}
        plan.next_permit_at_ms = min(permit_times_ms.values(), default=None)
        waiting = {
            position: resend
            for position, resend in self.deferred.items()
            if resend.isolation in candidates
            and free_slots.get(resend.channel, 0) > 0
            and resend.channel not in permit_times_ms
        }
        if waiting:
            self._resume_resends(plan, waiting, now_ms)
            # The hold outlasts this cycle, because a busy channel has no free slot in most cycles.
            self._hold_end_ms = 0 if plan.resumed else now_ms + WINDOW_MS
        is_holding = bool(waiting) or (bool(self.deferred) and now_ms < self._hold_end_ms)
        if in_window or (is_holding and not self._is_new_work_next):
            plan.free_slots = {name: n for name, n in plan.free_slots.items() if name not in self._fragile_channels}
        return plan

    def select_deliveries(
        self, plan: IsolationPlan, deliveries: list[Delivery], slot_kinds: Mapping[int, SlotKind], now_ms: int
    ) -> list[Delivery]:
        """Return the leased `deliveries` that may start now. Record the resends in `plan`."""
        plan.started, plan.deferred = {}, {}
        levels = {d: level for d in deliveries if d.attempts and (level := self._classify_resend(d, now_ms))}
        if not levels:
            return deliveries
        new_work = [delivery for delivery in deliveries if delivery not in levels]
        robust_work = [d for d in new_work if d.intent.channel not in self._fragile_channels or d.phase is not WAITING]
        resends = [d for d, level in levels.items() if d.first_position in plan.resumed or level in plan.allowed]
        if self._is_new_work_next and len(robust_work) < len(new_work):
            resends = []
        elif resends:
            is_grouped = levels[resends[0]] is Isolation.GROUPED
            resends = [d for d in resends if levels[d] is Isolation.GROUPED] if is_grouped else resends[:1]
        plan.started = {delivery.first_position: levels[delivery] for delivery in resends}
        for delivery, level in levels.items():
            if (position := delivery.first_position) not in plan.started:
                # Its share of the slow pool is not kept for it, so it starts as if its destination were unknown.
                slot_kind = SlotKind.TRIAL if position in slot_kinds else None
                plan.deferred[position] = DeferredResend(delivery.intent.channel, level, slot_kind)
        return resends + robust_work if resends else new_work

    def commit_plan(self, plan: IsolationPlan, leased_positions: Collection[int]) -> None:
        """Update the state after the commit of a cycle that decided on the rows at `leased_positions`."""
        if self.deferred:
            for position in (*plan.resumed, *leased_positions):
                if position not in plan.deferred:
                    self.deferred.pop(position, None)
        self.deferred |= plan.deferred
        for position in plan.started.keys() & plan.resumed.keys():
            self._last_resumed_channel = plan.resumed[position].channel
        self._is_new_work_next = bool(plan.started) or plan.is_window_open

    def _get_pending_permit_times(self, now_ms: int) -> dict[str, int]:
        """Return the time of the next permit for each channel whose deferred resends have none now."""
        channels = {resend.channel for resend in self.deferred.values() if self._policies[resend.channel].rate_limit}
        permit_times_ms = self._rate_limiter.get_limited_channels(now_ms) if channels else {}
        return {name: time_ms for name, time_ms in permit_times_ms.items() if name in channels and time_ms > now_ms}

    def _resume_resends(self, plan: IsolationPlan, waiting: dict[int, DeferredResend], now_ms: int) -> None:
        """Give slots to the oldest of `waiting`, or to all those that can start together with it."""
        # Channels alternate, so that one channel's hanging resends do not all precede another's.
        waiting = dict(sorted(waiting.items(), key=lambda item: item[1].channel == self._last_resumed_channel))
        oldest = next(iter(waiting.values()))
        level, free_slots = oldest.isolation, dict(plan.free_slots)
        if level not in plan.allowed:
            # New work must take neither the slot nor the permit before the window opens.
            has_rate_limit = self._policies[oldest.channel].rate_limit
            free_slots[oldest.channel] = 0 if has_rate_limit else free_slots[oldest.channel] - 1
        for position, resend in waiting.items() if level in plan.allowed else ():
            if resend.isolation is level and free_slots[resend.channel] > 0:
                # The permit of its lease is long past, and would allow a burst.
                if rate_limit := self._policies[resend.channel].rate_limit:
                    permit_count, permit_at_ms = self._rate_limiter.acquire_permits(
                        resend.channel, rate_limit, 1, now_ms
                    )
                    if not permit_count:
                        plan.next_permit_at_ms = permit_at_ms
                        break
                plan.resumed[position] = resend
                free_slots[resend.channel] -= 1
                if level is not Isolation.GROUPED:
                    break
        plan.free_slots, plan.allowed = free_slots, ()

    def _has_recent_fragile_send(self, active_claims: Collection[Claim], now_ms: int) -> bool:
        return bool(self._fragile_channels) and any(
            claim.message.channel in self._fragile_channels
            and not claim.is_lookup
            and now_ms - claim.message.started_at_ms < WINDOW_MS
            for claim in active_claims
        )

    def _classify_resend(self, delivery: Delivery, now_ms: int) -> Isolation | None:
        """Return None unless the last attempt of `delivery` lapsed."""
        attempts, channel = delivery.current_attempts, delivery.intent.channel
        if delivery.phase is not WAITING or not attempts or not _has_lapsed(attempts[-1]):
            return None
        capabilities = self._policies[channel].capabilities
        window_end_ms = attempts[0].started_at + capabilities.deduplicates_for_ms
        is_repeat_safe = capabilities.expects_repeats or now_ms + 2 * self._lease_ms < window_end_ms
        is_last_attempt = len(attempts) + 1 >= delivery.intent.retry.max_attempts
        if channel in self._fragile_channels or not is_repeat_safe or is_last_attempt:
            return Isolation.EXCLUSIVE
        # Most crashes have other causes, so resends that do no harm are separated only after a second lapse.
        return Isolation.ALONE if len(attempts) > 1 and _has_lapsed(attempts[-2]) else Isolation.GROUPED


def _has_lapsed(attempt: Attempt) -> bool:
    return attempt.outcome is OutcomeKind.UNCERTAIN and not attempt.is_reported
