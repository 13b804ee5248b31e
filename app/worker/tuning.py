"""The worker's timings and thresholds."""

from dataclasses import dataclass

from sendbook.projections.engine.runner import EVENT_BATCH_SIZE


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerTuning:
    """Internal: these are not settings, and only tests use other values."""

    # Group commit of results
    min_commit_delay_seconds: float = 0.002
    """How long a result waits for others to share its commit, if its slot is idle."""
    max_commit_delay_seconds: float = 0.02
    """The same delay if prefetched claims keep the slots busy."""

    # Polling for work
    poll_interval_seconds: float = 0.02
    """The longest idle wait if the worker does not listen for database notifications."""
    listening_poll_interval_seconds: float = 0.25
    """The longest idle wait if it does. Polling covers lost notifications."""
    min_poll_interval_seconds: float = 0.002
    """The shortest wait for a schedule row or a rate limit."""

    # Backoff while the store is unavailable, which doubles after each failure
    min_backoff_seconds: float = 0.05
    max_backoff_seconds: float = 2.0

    # Prefetch
    prefetch_window_seconds: float = 0.05
    """Claims are prefetched for the slots that are expected to become free within this time."""
    max_prefetch_wait_seconds: float = 0.1
    """A prefetched claim that has had no slot for this long is released."""
    max_prefetch_latency_seconds: float = 1.0
    """A send that takes this long disables its channel's prefetch for the next dispatch cycle."""

    # Blocking dispatch, on an in-process database
    min_blocking_result_count: int = 50
    """A dispatch cycle with this many results blocks the event loop."""
    max_loop_block_seconds: float = 0.1
    """How long one such cycle may block it."""
    min_cached_event_count: int = EVENT_BATCH_SIZE * 3 // 4
    """The cached appends are applied to the views before such a cycle if they hold this many events."""

    # Timeouts and stopping
    watchdog_interval_seconds: float = 0.05
    """The interval between checks for slow and timed-out sends, and for requests to stop or abort."""
    signal_debounce_seconds: float = 0.5
    """Signals within this time count as one: `timeout`, and launchers that forward Ctrl-C, send a request twice."""
    max_foreign_lease_ms: int = 3_600_000
    """A drain waits for other owners' leases that expire within this time, or within its own lease if longer."""

    # Heartbeat
    max_heartbeat_interval_seconds: float = 5.0
    """The interval is a quarter of the lease, up to this limit."""
    heartbeat_grace_ms: int = 2000
    """A worker counts as live for four intervals plus this time after its last heartbeat."""

    # Maintenance tasks
    inbox_interval_seconds: float = 0.1
    views_interval_seconds: float = 0.5
    """Applies to the built-in views and to each custom projection."""
    availability_interval_seconds: float = 5.0
    alerts_interval_seconds: float = 10.0
    idle_breakers_interval_seconds: float = 60.0
    min_retention_interval_seconds: float = 1.0
    max_retention_interval_seconds: float = 60.0
    """The interval is a tenth of the retention period, within these limits."""
    min_backlog_run_seconds: float = 0.02
    """A task that did work for longer than this is assumed to have a backlog, and runs again without a delay."""
    min_task_retry_delay_seconds: float = 2.0
    """The delay after a task has failed, unless its interval is longer."""
