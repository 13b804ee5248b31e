"""The overview page: alerts, holds, and each channel's throughput, outcomes and queue lag."""

from typing import NamedTuple

from starlette.responses import Response

from sendbook.client import list_served_channels
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.projections.queries.stats import ChannelStats, Stats
from sendbook.web.console.charts import PLOT_BOTTOM_PX, PLOT_TOP_PX, Chart, Series, build_chart, round_up_duration
from sendbook.web.console.context import AuthenticatedContext
from sendbook.web.console.formatting import format_duration_label


class TimeWindow(NamedTuple):
    label: str
    step: str
    """The duration of one bar."""


WINDOWS = frozendict(
    {
        "1h": TimeWindow("1 hour", "2m"),
        "6h": TimeWindow("6 hours", "10m"),
        "24h": TimeWindow("24 hours", "1h"),
        "7d": TimeWindow("7 days", "6h"),
    }
)
MAX_CHARTED_CHANNELS = 8


def render_overview(context: AuthenticatedContext) -> Response:
    window = context.params.get("window", "6h")
    if window not in WINDOWS:
        raise InvalidInput(f"window: must be one of {', '.join(WINDOWS)}.")

    def get_stats(channel: str | None) -> Stats:
        return context.ledger.stats(window=window, step=WINDOWS[window].step, channel=channel, tenant=context.tenant)

    stats = get_stats(context.params.get("channel"))
    busiest_channels = sorted(stats.channels, key=lambda name: -stats.channels[name].recorded)[:MAX_CHARTED_CHANNELS]
    return context.render_template(
        "overview.html",
        window=window,
        windows=WINDOWS,
        stats=stats,
        waiting_count=count_waiting_deliveries(stats.total),
        charts_by_channel={name: _build_charts(get_stats(name)) for name in sorted(busiest_channels)},
        plot_top=PLOT_TOP_PX,
        plot_bottom=PLOT_BOTTOM_PX,
        alerts=[] if context.tenant else context.ledger.alerts(),
        holds=context.list_holds(),
        has_workers=not context.tenant and bool(list_served_channels(context.ledger)),
    )


def count_waiting_deliveries(stats: ChannelStats) -> int:
    return sum(stats.statuses[status] for status in ("queued", "delayed", "uncertain"))


def _build_charts(stats: Stats) -> list[Chart]:
    """Return the throughput, outcome and queue lag charts."""
    total, points = stats.total, stats.series
    start_times = [point.at for point in points]

    step_label = format_duration_label(stats.step_seconds * 1000)
    attempt_series = [Series(f"Attempts in each {step_label}", "info", [point.attempts for point in points])]
    throughput_summary = f"{total.attempts:,} attempts for {total.recorded:,} recorded"

    outcome_series = [
        Series("Accepted", "success", [point.sent for point in points]),
        Series("To be retried", "warning", [point.retries for point in points]),
        Series("Failed or expired", "error", [point.failed + point.expired for point in points]),
    ]
    outcome_summary = ", ".join(f"{sum(series.values):,} {series.name.lower()}" for series in outcome_series)

    lags_ms = [point.longest_wait_ms or 0 for point in points]
    # A held delivery has started no attempt, so only the current queue lag reflects its wait.
    lags_ms[-1] = max(lags_ms[-1], total.queue_lag_ms)
    lag_series = [Series("Longest wait past the due time", "neutral", lags_ms)]
    lag_summary = f"Longest wait past the due time: {format_duration_label(max(lags_ms))}"

    return [
        build_chart("Throughput", throughput_summary, start_times, attempt_series),
        build_chart("Outcomes", outcome_summary, start_times, outcome_series),
        build_chart("Queue lag", lag_summary, start_times, lag_series, round_up_duration, format_duration_label),
    ]
