"""The time budget of a step in a fallback chain. Times are milliseconds since the Unix epoch."""

from collections.abc import Iterable

# Events omit a default deadline, so replay depends on this value and on `compute_default_deadline`.
MAX_DEFAULT_BUDGET_MS = 3_600_000


def compute_default_deadline(start_at: int, expires_at: int, step_count: int) -> int:
    """Return the deadline of the first of `step_count` steps that share the time until `expires_at`."""
    if step_count == 1:
        return expires_at
    return start_at + min(MAX_DEFAULT_BUDGET_MS, max(0, expires_at - start_at) // step_count)


def compute_step_deadline(start_at: int, next_expires_at: int, step_count: int, timeout_ms: int | None) -> int:
    """Return the deadline of a step that unused steps follow. `step_count` includes it and those."""
    return start_at + timeout_ms if timeout_ms else compute_default_deadline(start_at, next_expires_at, step_count)


def omit_default_deadline(deadline: int, start_at: int, expires_at: int, step_count: int) -> int | None:
    """Return `deadline` as an event stores it: None if it is the default for a step with this `expires_at`."""
    return None if deadline == compute_default_deadline(start_at, expires_at, step_count) else deadline


def compute_chain_expiries(start_at: int, steps: Iterable[tuple[int, int | None]]) -> list[int]:
    """Return the default expiry of each step, given as its channel's `expire_after_ms` and its `timeout_ms`.

    No step expires before an earlier one, and an explicit timeout takes no time from the later steps.
    """
    expiries: list[int] = []
    for expire_after_ms, timeout_ms in steps:
        expiries.append(max([start_at + expire_after_ms, *expiries[-1:]]))
        start_at += min(timeout_ms or 0, expire_after_ms)
    return expiries
