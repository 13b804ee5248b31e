"""Renders channel statistics, diagnostic findings and HTTP counters in the Prometheus text format."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, override

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sendbook.diagnostics import Diagnosis
from sendbook.projections.queries.stats import Stats

type LabelValues = tuple[str, ...]


class MetricDefinition(NamedTuple):
    name: str
    help_text: str
    labels: tuple[str, ...] = ("channel",)


# The metric for each numeric field of ChannelStats. A field that ends in _ms is exported in seconds.
SCALAR_METRICS = frozendict(
    recorded=MetricDefinition("recent_recorded", "Deliveries recorded in the window."),
    attempts=MetricDefinition("recent_attempts", "Attempts started in the window."),
    sent=MetricDefinition("recent_sent", "Deliveries that the provider accepted in the window."),
    delivered=MetricDefinition("recent_delivered", "Deliveries that a receipt confirmed in the window."),
    bounced=MetricDefinition("recent_bounced", "Bounces in the window."),
    retries=MetricDefinition("recent_retries", "Retries scheduled in the window."),
    uncertain=MetricDefinition("recent_uncertain", "Attempts with no clear answer in the window."),
    failed=MetricDefinition("recent_failed", "Dead letters and bounces in the window."),
    expired=MetricDefinition("recent_expired", "Deliveries that expired in the window."),
    duplicates=MetricDefinition("recent_duplicates", "Repeats that were ignored in the window."),
    conflicts=MetricDefinition("recent_conflicts", "Keys that were refused for other content in the window."),
    risky_resends=MetricDefinition("recent_risky_resends", "Resends that may have made a second copy in the window."),
    first_attempt_success=MetricDefinition(
        "recent_first_attempt_success_ratio", "The share of first attempts that were accepted."
    ),
    retry_recovery=MetricDefinition(
        "recent_retry_recovery_ratio", "The share of retried deliveries that were accepted in the end."
    ),
    mean_wait_ms=MetricDefinition("recent_mean_wait_seconds", "The mean time from being due to being attempted."),
    longest_wait_ms=MetricDefinition(
        "recent_longest_wait_seconds", "The longest time from being due to being attempted."
    ),
    latency_p50_ms=MetricDefinition(
        "recent_latency_p50_seconds", "The median time until a receipt confirmed delivery."
    ),
    latency_p95_ms=MetricDefinition("recent_latency_p95_seconds", "The 95th percentile of the time until delivery."),
    latency_p99_ms=MetricDefinition("recent_latency_p99_seconds", "The 99th percentile of the time until delivery."),
    queue_lag_ms=MetricDefinition("queue_lag_seconds", "How long the oldest due delivery has waited."),
)
# The metric for each field of ChannelStats that is a mapping of counts. The second label holds the mapping's key.
BREAKDOWN_METRICS = frozendict(
    outcomes=MetricDefinition("recent_outcomes", "Attempts in the window, by outcome.", ("channel", "outcome")),
    failures_by_party=MetricDefinition(
        "recent_failures", "Unsuccessful attempts in the window, by the party at fault.", ("channel", "party")
    ),
    terminal=MetricDefinition(
        "recent_endings", "Deliveries that ended without success in the window, by cause.", ("channel", "cause")
    ),
    statuses=MetricDefinition("deliveries", "Deliveries by their status now.", ("channel", "status")),
)


def collect_stats_metrics(stats: Stats) -> Iterator[Metric]:
    window_seconds = (stats.until - stats.since).total_seconds()
    yield _build_gauge("window_seconds", "The period that the recent metrics cover.", (), {(): window_seconds})
    for field, definition in SCALAR_METRICS.items():
        divisor = 1000 if field.endswith("_ms") else 1
        samples: dict[LabelValues, float] = {
            (channel,): value / divisor
            for channel, channel_stats in stats.channels.items()
            if (value := getattr(channel_stats, field)) is not None
        }
        yield _build_gauge(*definition, samples)
    for field, definition in BREAKDOWN_METRICS.items():
        samples = {
            (channel, label_value): count
            for channel, channel_stats in stats.channels.items()
            for label_value, count in getattr(channel_stats, field).items()
        }
        yield _build_gauge(*definition, samples)


def collect_diagnosis_metrics(diagnosis: Diagnosis) -> Iterator[Metric]:
    yield _build_gauge("workers", "Workers that are alive.", (), {(): diagnosis.workers})
    # The dict merges findings with equal labels. A duplicate series would make Prometheus drop samples.
    samples: dict[LabelValues, float] = {
        (finding.check, finding.severity, finding.subject or ""): 1 for finding in diagnosis.findings
    }
    yield _build_gauge("finding", "What the doctor finds, alerts included.", ("check", "severity", "subject"), samples)


def collect_http_metrics(response_counts: Mapping[tuple[str, int], int], active_request_count: int) -> Iterator[Metric]:
    family = CounterMetricFamily("sendbook_http_responses", "Responses of this server.", labels=("route", "status"))
    for (route, status), count in response_counts.items():
        family.add_metric((route, str(status)), count)
    yield family
    help_text = "Requests that this server is answering."
    yield _build_gauge("http_requests_in_progress", help_text, (), {(): active_request_count})


def render_metrics(families: Iterable[Metric]) -> bytes:
    return generate_latest(_StaticCollector(list(families)))


def _build_gauge(name: str, help_text: str, labels: tuple[str, ...], samples: Mapping[LabelValues, float]) -> Metric:
    family = GaugeMetricFamily(f"sendbook_{name}", help_text, labels=labels)
    for label_values, value in samples.items():
        family.add_metric(label_values, value)
    return family


@dataclass
class _StaticCollector(Collector):
    families: list[Metric]

    @override
    def collect(self) -> list[Metric]:
        return self.families
