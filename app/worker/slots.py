"""A channel's regular slots, its slow pool and its prefetch limit."""

from collections import deque
from collections.abc import Iterable
from math import inf

from sendbook.commands.channel_policy import ChannelPolicy
from sendbook.commands.dispatch.claim import Claim, SlotKind
from sendbook.commands.dispatch.destination_slots import OVERFLOW_UNITS, SLOW_SEND_MS, TRIAL_SEND_MS
from sendbook.worker.tuning import WorkerTuning


class ChannelSlots:
    """Without prefetched claims, a slot would be idle from the end of each send until the next commit."""

    def __init__(self, policy: ChannelPolicy, tuning: WorkerTuning, slow_pool_unit: int) -> None:
        self.free_count = self._concurrency = policy.concurrency
        self._max_overflow_count = OVERFLOW_UNITS * slow_pool_unit
        self.overflow_count = 0
        self.prefetched: deque[tuple[Claim, float]] = deque()
        """The claims that wait for a slot, oldest first, each with the monotonic time at which it was claimed."""
        self._tuning = tuning
        # Prefetch would make rate-limited sends bursty. And a crash leaves prefetched claims uncertain.
        self._allows_prefetch = policy.tolerates_repeats and not policy.rate_limit
        self._max_latency_seconds = 0.0

    def observe_latency(self, latency_seconds: float, was_accepted: bool) -> None:
        """Record a finished send. One that was not accepted disables prefetch for the next dispatch cycle."""
        self._max_latency_seconds = max(self._max_latency_seconds, latency_seconds if was_accepted else inf)

    def compute_claim_limit(self, elapsed_seconds: Iterable[float]) -> int:
        """Return the free slot count plus a prefetch of at most `concurrency`, and reset the observed latency.

        `elapsed_seconds` has the duration so far of each send in a regular slot.
        """
        latency_seconds, self._max_latency_seconds = self._max_latency_seconds, 0.0
        is_low_latency = 0 < latency_seconds < self._tuning.max_prefetch_latency_seconds
        if not (self._allows_prefetch and is_low_latency):
            return self.free_count
        window_seconds = self._tuning.prefetch_window_seconds
        if latency_seconds < self._tuning.max_prefetch_wait_seconds:
            prefetch_count = int(self._concurrency * min(1, window_seconds / latency_seconds))
        else:
            # Sends often end in waves, and a claim that waited for the next wave would be released.
            prefetch_count = sum(abs(latency_seconds - elapsed) < window_seconds for elapsed in elapsed_seconds)
        return self.free_count + max(0, prefetch_count - len(self.prefetched))

    def move_to_slow_pool(self, claim: Claim, elapsed_ms: float) -> bool:
        """Move a send to a destination if it has outlasted its regular slot. If True, the caller frees that slot."""
        max_elapsed_ms = TRIAL_SEND_MS if claim.slot_kind is SlotKind.TRIAL else SLOW_SEND_MS
        if not claim.destination or elapsed_ms < max_elapsed_ms or claim.is_in_slow_pool:
            return False
        if self.overflow_count >= self._max_overflow_count:
            return False
        self.overflow_count += 1
        claim.has_overflowed = True
        return True
