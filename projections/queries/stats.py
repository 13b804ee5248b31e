"""Computes the statistics of a period: in total, by channel, and as a time series."""

from collections import Counter
from datetime import datetime, timedelta
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.domain.notification import InputModel, Label
from sendbook.ledger.domain.times import Duration, Instant, to_datetime, to_ms
from sendbook.ledger.store.queue_lag import compute_queue_lag
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.counters import Measures, Period, count_by_channel, count_by_step
from sendbook.projections.queries.status_counts import count_statuses
from sendbook.projections.views.stats_accumulator import MINUTE_MS

_MINUTES_PER_DAY = 1440
_DEFAULT_STEPS_MINUTES = (1, 5, 15, 60, 180, 360, _MINUTES_PER_DAY)
_TARGET_POINTS = 120
_MAX_POINTS = 2000
_StepDuration = Annotated[Duration, Field(ge=timedelta(minutes=1))]


class StatsQuery(InputModel):
    window: Duration | None = None
    since: Instant | None = None
    until: Instant | None = None
    step: _StepDuration | None = None
    channel: Label | None = None
    tenant: Label | None = None

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        if self.since and self.window is not None:
            raise ValueError("give a window or since, not both")
        return self

    def get_period(self, now_ms: int) -> Period:
        """Return the requested period, extended to whole minutes. The default is the last day."""
        until_ms = to_ms(self.until) if self.until else now_ms + 1
        window_ms = _MINUTES_PER_DAY * MINUTE_MS if self.window is None else to_ms(self.window)
        since_ms = to_ms(self.since) if self.since else max(0, until_ms - window_ms)
        if since_ms >= until_ms:
            raise InvalidInput("the period is empty: since must be earlier than until, which defaults to now.")
        return Period(since_ms // MINUTE_MS, -(-until_ms // MINUTE_MS))


class Activity(BaseModel, frozen=True, defer_build=True):
    """`sent` is what the provider accepted, `retries` those scheduled, and `failed` the dead letters and bounces.

    A late receipt replaces the result that it disproves. A manual retry adds a result.
    """

    recorded: int
    attempts: int
    sent: int
    delivered: int
    retries: int
    uncertain: int
    failed: int
    expired: int
    longest_wait_ms: int | None


class Point(Activity, frozen=True):
    at: datetime


class ChannelStats(Activity, frozen=True):
    """A rate or a time is None when there was nothing to measure. `queue_lag_ms` and `statuses` are as of now.

    `failures_by_party` counts the unsuccessful `outcomes` by the party at fault, or as "unknown".
    """

    bounced: int
    duplicates: int
    conflicts: int
    risky_resends: int
    first_attempt_success: float | None
    retry_recovery: float | None
    outcomes: dict[str, int]
    failures_by_party: dict[str, int]
    terminal: dict[str, int]
    mean_wait_ms: int | None
    latency_p50_ms: int | None
    latency_p95_ms: int | None
    latency_p99_ms: int | None
    queue_lag_ms: int
    statuses: dict[str, int]


class Stats(BaseModel, frozen=True, defer_build=True):
    since: datetime
    until: datetime
    total: ChannelStats
    channels: dict[str, ChannelStats]
    step_seconds: int
    series: list[Point]


def compute_stats(store: Store, query: StatsQuery) -> Stats:
    now_ms = store.database.get_time_ms()
    period = query.get_period(now_ms)
    step_minutes = _choose_step_minutes(period, query.step)
    measures_by_channel = count_by_channel(store, period, query.channel, query.tenant)
    lags_ms = compute_queue_lag(store, now_ms, query.tenant)
    status_totals = count_statuses(store, now_ms, query.channel, query.tenant)
    channels = {
        name: _build_channel_stats(measures_by_channel[name], status_totals.get(name, Counter()), lags_ms.get(name, 0))
        for name in sorted({*measures_by_channel, *status_totals})
    }
    total_measures = Measures()
    for measures in measures_by_channel.values():
        for name, count in measures.counts.items():
            total_measures.add_measure(name, count, measures.total_ms[name])
    max_lag_ms = max((lags_ms.get(channel, 0) for channel in channels), default=0)
    measures_by_step = count_by_step(store, period, step_minutes, query.channel, query.tenant)
    return Stats(
        since=to_datetime(period.start * MINUTE_MS),
        until=to_datetime(period.end * MINUTE_MS),
        total=_build_channel_stats(total_measures, sum(status_totals.values(), Counter()), max_lag_ms),
        channels=channels,
        step_seconds=step_minutes * 60,
        series=[
            Point(at=to_datetime(minute * MINUTE_MS), **_build_activity_fields(measures_by_step[minute]))
            for minute in range(period.start // step_minutes * step_minutes, period.end, step_minutes)
        ],
    )


def _choose_step_minutes(period: Period, requested_step: timedelta | None) -> int:
    period_minutes = period.end - period.start
    if requested_step is None:
        min_step = -(-(period_minutes - 1) // _TARGET_POINTS)
        whole_days_step = -(-min_step // _MINUTES_PER_DAY) * _MINUTES_PER_DAY
        return next((step for step in _DEFAULT_STEPS_MINUTES if step >= min_step), whole_days_step)
    step_minutes = to_ms(requested_step) // MINUTE_MS
    if period_minutes > step_minutes * _MAX_POINTS:
        raise InvalidInput(
            f"step: {step_minutes}m gives more than the limit of {_MAX_POINTS} points. Use a longer step."
        )
    return step_minutes


def _build_activity_fields(measures: Measures) -> dict[str, Any]:
    counts = measures.counts
    return {
        **{name: counts[name] for name in ("recorded", "attempts", "sent", "retries")},
        "delivered": measures.filter_by_prefix("latency:").total(),
        "uncertain": measures.outcomes["uncertain"],
        "failed": sum(measures.filter_by_prefix(prefix).total() for prefix in ("ended:failed:", "ended:bounced:")),
        "expired": measures.filter_by_prefix("ended:expired").total(),
        "longest_wait_ms": counts["longest_wait_ms"] if counts["attempts"] else None,
    }


def _build_channel_stats(measures: Measures, status_counts: Counter[Status], lag_ms: int) -> ChannelStats:
    counts, first_outcomes = measures.counts, measures.first_attempt_outcomes
    first_successes = first_outcomes["accepted"] + first_outcomes["duplicate"]
    return ChannelStats(
        **_build_activity_fields(measures),
        bounced=measures.filter_by_prefix("ended:bounced:").total(),
        duplicates=counts["duplicates"],
        conflicts=counts["conflicts"],
        risky_resends=counts["risky_resends"],
        first_attempt_success=_compute_ratio(first_successes, first_outcomes.total()),
        retry_recovery=_compute_ratio(counts["recovered"], counts["recovered"] + counts["unrecovered"]),
        outcomes=measures.outcomes,
        failures_by_party=measures.filter_by_prefix("party:"),
        terminal=measures.filter_by_prefix("ended:"),
        mean_wait_ms=counts["waited_ms"] // counts["attempts"] if counts["attempts"] else None,
        latency_p50_ms=_estimate_latency_ms(measures, 0.5),
        latency_p95_ms=_estimate_latency_ms(measures, 0.95),
        latency_p99_ms=_estimate_latency_ms(measures, 0.99),
        queue_lag_ms=lag_ms,
        statuses={status.value: status_counts[status] for status in Status},
    )


def _compute_ratio(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None


def _estimate_latency_ms(measures: Measures, quantile: float) -> int | None:
    """Return the mean of the histogram bin that contains `quantile`, or None if the histogram is empty."""
    histogram = measures.filter_by_prefix("latency:")
    rank = quantile * histogram.total()
    for bin_name, count in histogram.items():
        rank -= count
        if rank <= 0:
            return measures.total_ms[f"latency:{bin_name}"] // count
    return None
