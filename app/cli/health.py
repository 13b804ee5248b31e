"""The `stats` and `doctor` commands."""

from collections.abc import Mapping
from typing import Annotated

import typer

from sendbook.cli import context, output, parameters
from sendbook.cli.output import pluralize
from sendbook.cli.parameters import build_option
from sendbook.ledger.domain.times import format_duration
from sendbook.projections.queries.stats import ChannelStats

_Window = Annotated[str | None, build_option("How far back to look, as in 15m or 7d. By default 24h.", "SPAN")]


def print_stats(
    window: _Window = None,
    since: parameters.Since = None,
    until: parameters.Until = None,
    step: Annotated[str | None, build_option("The spacing of the series that --json includes.", "SPAN")] = None,
    channel: parameters.Channel = None,
    tenant: parameters.Tenant = None,
) -> None:
    """Show success, retries, failures, lag and latency for each channel."""
    with context.open_ledger() as ledger:
        stats = ledger.stats(window=window, since=since, until=until, step=step, channel=channel, tenant=tenant)
    output.print_result(stats, f"From {output.format_value(stats.since)} to {output.format_value(stats.until)}")
    if len(stats.channels) > 1:
        output.print_table([_build_channel_row(name, channel_stats) for name, channel_stats in stats.channels.items()])
        output.print_text("", "All channels")
    output.print_fields(_build_total_fields(stats.total))


def _build_channel_row(channel: str, stats: ChannelStats) -> output.TableRow:
    return {
        "Channel": channel,
        "Recorded": stats.recorded,
        "Sent": stats.sent,
        "First try": _format_percent(stats.first_attempt_success),
        "Recovery": _format_percent(stats.retry_recovery),
        "Failed": stats.failed,
        "Expired": stats.expired,
        "Uncertain": stats.uncertain,
        "Duplicates": stats.duplicates,
        "Lag": _format_optional_duration(stats.queue_lag_ms),
        "Latency p95": _format_optional_duration(stats.latency_p95_ms),
    }


def _build_total_fields(stats: ChannelStats) -> dict[str, object]:
    p50, p95 = map(_format_optional_duration, (stats.latency_p50_ms, stats.latency_p95_ms))
    mean_wait, max_wait = map(_format_optional_duration, (stats.mean_wait_ms, stats.longest_wait_ms))
    return {
        "Recorded": f"{stats.recorded:,}",
        "Attempts": _format_nonzero_counts(stats.outcomes) or f"{stats.attempts:,}",
        "Failures by party": _format_nonzero_counts(stats.failures_by_party),
        "Sent to the provider": f"{stats.sent:,}",
        "Confirmed delivered": f"{stats.delivered:,}",
        "First-attempt success": _format_percent(stats.first_attempt_success),
        "Retry recovery": _format_percent(stats.retry_recovery),
        "Ended otherwise": _format_nonzero_counts(stats.terminal),
        "Uncertain handoffs": f"{stats.uncertain:,}, and {pluralize(stats.risky_resends, 'flagged resend')}",
        "Repeated keys": f"{stats.duplicates:,} ignored as duplicates, {stats.conflicts:,} refused as conflicts",
        "Time in the queue": mean_wait and f"{mean_wait} on average, {max_wait} at most",
        "Delivery latency": p50 and f"p50 {p50}, p95 {p95}",
        "Queue lag now": _format_optional_duration(stats.queue_lag_ms),
        "Statuses now": _format_nonzero_counts(stats.statuses),
    }


def _format_percent(ratio: float | None) -> str | None:
    # A ratio below 1 must not round up to 100%, which would hide a few failures.
    return None if ratio is None else f"{ratio if ratio == 1 else min(ratio, 0.999):.1%}"


def _format_optional_duration(duration_ms: int | None) -> str | None:
    return None if duration_ms is None else format_duration(duration_ms)


def _format_nonzero_counts(counts: Mapping[str, int]) -> str | None:
    return output.format_counts((name, count) for name, count in counts.items() if count) or None


def run_diagnostics() -> None:
    """Check the alerts, views, workers, inbox and database. Exits with 1 if something needs attention."""
    # The channels and their secrets are needed only to send alerts.
    with context.open_ledger("settings") as ledger:
        has_alert_channel = ledger.config.alerts.channel is not None
    with context.open_ledger("channels" if has_alert_channel else "settings") as ledger:
        diagnosis = ledger.doctor()
    problem_count = sum(finding.severity == "problem" for finding in diagnosis.findings)
    output.print_result(
        diagnosis,
        *(f"{finding.severity.capitalize()}: {finding.text}" for finding in diagnosis.findings),
        f"{pluralize(problem_count, 'problem')}, {pluralize(diagnosis.workers, 'live worker')}.",
    )
    if not diagnosis.ok:
        raise typer.Exit(1)
