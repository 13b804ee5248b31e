"""Executes claims: one asyncio task for each, within its channel's concurrency limit and timeout."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from time import monotonic

from sendbook.channels.base import Channel
from sendbook.channels.redaction import redact_secrets
from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.dispatch.claim import Claim
from sendbook.commands.dispatch.record_results import WORKER_STOPPED, AttemptResult
from sendbook.ledger.domain.outcome import ACCEPTED_OUTCOMES, Outcome, clean_code
from sendbook.worker.file_limit import compute_slow_pool_units
from sendbook.worker.slots import ChannelSlots
from sendbook.worker.tracing import call_with_trace
from sendbook.worker.tuning import WorkerTuning

logger = logging.getLogger("sendbook.worker")
_MAX_DETAIL_LENGTH = 64 * 1024


class AttemptExecutor:
    """Appends each attempt's result to `results`, then calls `on_result` with whether its slot is now idle.

    It also calls `on_result` when a send in the slow pool leaves a regular slot idle.
    """

    def __init__(
        self,
        channels: Mapping[str, Channel],
        policies: ChannelPolicies,
        on_result: Callable[[bool], None],
        tuning: WorkerTuning,
    ) -> None:
        self._channels = channels
        self._on_result = on_result
        self._loop = asyncio.get_running_loop()
        self._timeout_seconds = {name: channel.timeout.total_seconds() for name, channel in channels.items()}
        self._max_prefetch_wait_seconds = tuning.max_prefetch_wait_seconds
        self.slow_pool_units = compute_slow_pool_units(channels)
        self.slots = {name: ChannelSlots(policies[name], tuning, unit) for name, unit in self.slow_pool_units.items()}
        self.running: dict[Claim, tuple[asyncio.Task[None], float, float]] = {}
        """Each value is `(task, claimed_at, started_at)`, in monotonic seconds. A plain tuple is cheapest to build."""
        self.results: list[AttemptResult] = []

    def list_unfinished_claims(self) -> list[Claim]:
        """Return the running and the prefetched claims."""
        return [*self.running, *(claim for slots in self.slots.values() for claim, _ in slots.prefetched)]

    def compute_claim_limit(self, channel: str) -> int:
        now_seconds = monotonic()
        return self.slots[channel].compute_claim_limit(
            now_seconds - started_at
            for claim, (_, _, started_at) in self.running.items()
            if claim.message.channel == channel and not claim.is_in_slow_pool
        )

    def submit_claims(self, claims: list[Claim]) -> None:
        """Start each claim that has a free slot or belongs to the slow pool, and queue the others."""
        now_seconds = monotonic()
        for claim in claims:
            slots = self.slots[claim.message.channel]
            if claim.slot_kind and claim.is_in_slow_pool:
                self.running[claim] = self._loop.create_task(self._execute_attempt(claim)), now_seconds, now_seconds
                self._on_result(True)  # The regular slot for which it was claimed is still free.
            elif slots.free_count:
                slots.free_count -= 1
                self.running[claim] = self._loop.create_task(self._execute_attempt(claim)), now_seconds, now_seconds
            else:
                slots.prefetched.append((claim, now_seconds))

    def enforce_time_limits(self) -> None:
        """Abort timed-out sends, move slow ones, and release stale claims. One scan costs less than many timers."""
        self.release_prefetched(self._max_prefetch_wait_seconds)
        now_seconds = monotonic()
        for claim, (_, _, started_at) in list(self.running.items()):
            elapsed_seconds, channel = now_seconds - started_at, claim.message.channel
            if elapsed_seconds >= self._timeout_seconds[channel]:
                self._abort_attempt(claim, "timeout")
            elif claim.destination and self.slots[channel].move_to_slow_pool(claim, elapsed_seconds * 1000):
                self._on_result(not self._start_next_claim(self.slots[channel], now_seconds))

    def release_prefetched(self, min_wait_seconds: float = 0) -> None:
        """Release the claims that have waited for a slot for at least `min_wait_seconds`."""
        claimed_before = monotonic() - min_wait_seconds
        for slots in self.slots.values():
            while slots.prefetched and slots.prefetched[0][1] <= claimed_before:
                self._release_claim(slots, slots.prefetched.popleft()[0])

    def abort_all(self) -> None:
        self.release_prefetched()
        for claim in list(self.running):
            self._abort_attempt(claim, WORKER_STOPPED)

    def _abort_attempt(self, claim: Claim, code: str) -> None:
        """Complete the attempt as uncertain without awaiting its task, because a channel may ignore cancellation."""
        task, _, _ = self.running[claim]
        task.cancel()
        self._complete_attempt(claim, Outcome.uncertain(code))

    def _release_claim(self, slots: ChannelSlots, claim: Claim) -> None:
        """Return a claim that never had a slot, which costs its delivery no attempt."""
        claim.is_released = True
        self.results.append(AttemptResult(claim, None, 0))
        slots.observe_latency(0, False)
        self._on_result(False)

    async def _execute_attempt(self, claim: Claim) -> None:
        channel = self._channels[claim.message.channel]
        outcome: Outcome | None
        try:
            outcome = await call_with_trace(channel.lookup if claim.is_lookup else channel.send, claim.message)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            outcome = Outcome.uncertain(type(error).__name__, _get_error_message(error))
        if not isinstance(outcome, Outcome) and not (claim.is_lookup and outcome is None):
            call = f"{'lookup' if claim.is_lookup else 'send'}() returned {type(outcome).__name__}"
            outcome = Outcome.uncertain("no-outcome", f"{call}, so the message may have been sent. Return an Outcome.")
        if claim not in self.running:
            return  # The attempt was aborted, and already has a result.
        if outcome is not None and outcome.detail is not None:
            outcome = outcome.with_detail(redact_secrets(channel, str(outcome.detail)[:_MAX_DETAIL_LENGTH]))
        self._complete_attempt(claim, outcome)

    def _complete_attempt(self, claim: Claim, outcome: Outcome | None) -> None:
        _, claimed_at, started_at = self.running.pop(claim)
        now_seconds, slots = monotonic(), self.slots[claim.message.channel]
        self.results.append(AttemptResult(claim, outcome, int((now_seconds - claimed_at) * 1000)))
        was_accepted = outcome is not None and outcome.kind in ACCEPTED_OUTCOMES
        if outcome is not None and not was_accepted:
            _log_failure(claim, outcome)
        if claim.destination and claim.is_in_slow_pool:
            slots.overflow_count -= claim.has_overflowed
            self._on_result(True)
            return
        slots.observe_latency(now_seconds - started_at, was_accepted)
        self._on_result(not self._start_next_claim(slots, now_seconds))

    def _start_next_claim(self, slots: ChannelSlots, now_seconds: float) -> bool:
        """Start the oldest prefetched claim that may still be sent and return True, or free the slot."""
        while slots.prefetched:
            claim, claimed_at = slots.prefetched.popleft()
            message = claim.message
            max_wait_seconds = min(
                self._max_prefetch_wait_seconds, (message.expires_at_ms - message.started_at_ms) / 1000
            )
            if now_seconds - claimed_at < max_wait_seconds:
                self.running[claim] = self._loop.create_task(self._execute_attempt(claim)), claimed_at, now_seconds
                return True
            self._release_claim(slots, claim)
        slots.free_count += 1
        return False


def _get_error_message(error: BaseException) -> str | None:
    """Return `str(error)`, or None if that raises."""
    try:
        return str(error)
    except Exception:
        return None


def _log_failure(claim: Claim, outcome: Outcome) -> None:
    message = claim.message
    operation = f"{'lookup of ' if claim.is_lookup else ''}attempt {message.attempt}"
    logger.info("%s on %s, %s: %s (%s)", message.id, message.channel, operation, outcome.kind, clean_code(outcome.code))
