"""The retry profile of a delivery, and the channel capabilities that affect retries."""

import math
from typing import NamedTuple


class RetryProfile(NamedTuple):
    """The retry settings, recorded with each intent so that a configuration change does not affect its delivery.

    `base_ms` and `cap_ms` are the first and the maximum backoff. `max_retry_after_ms` is the maximum retry-after.
    """

    max_attempts: int
    base_ms: int
    cap_ms: int
    max_retry_after_ms: int
    expire_after_ms: int
    max_uncertain_resends: int

    def compute_backoff_ms(self, failure_count: int, jitter: float) -> int:
        """Return the exponential backoff, at most `cap_ms`. `jitter`, from 0 to 1, scales it from 50% to 100%."""
        max_delay_ms = min(self.cap_ms, self.base_ms << min(failure_count - 1, 62))
        return math.ceil(max_delay_ms * (1 + jitter) / 2)

    def clamp_retry_after_ms(self, seconds: float | None) -> int | None:
        """Return `seconds` in milliseconds, up to `max_retry_after_ms`, or None unless it is positive and finite."""
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            return None
        return math.ceil(min(seconds * 1000, self.max_retry_after_ms))


class Promises(NamedTuple):
    """The capabilities of a channel's provider, which determine what follows an uncertain attempt."""

    deduplicates_for_ms: int = 0
    """The deduplication window: the provider ignores a repeated handoff key for this long."""
    expects_repeats: bool = False
    """Receivers must tolerate duplicates, so resends continue up to `max_attempts`. They are still flagged."""
    collapses: bool = False
    """A duplicate replaces the earlier copy on the device, which may still alert twice."""
    looks_up: bool = False
    """The provider supports lookups of whether it has a message."""
    confirms: bool = False
    """The provider sends delivery receipts."""
    settles_in_ms: int = 0
    """The delay before a lookup or resend, which lets the provider index the message or send a receipt."""
