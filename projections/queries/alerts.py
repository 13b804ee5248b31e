"""Evaluates the alert conditions. An episode lasts from the event that raises an alert to the one that clears it.

The thresholds have hysteresis: keeping an episode open takes half as much as opening one. An episode is compared with
the baseline from before it began. A long outage therefore neither flaps nor becomes the baseline.

An alert concerns a channel, so each recipient or destination that fails counts only once toward it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cache, partial
from typing import Literal, NamedTuple

from pydantic import BaseModel

from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.domain.outcome import ACCEPTED_OUTCOMES, RETRYABLE_OUTCOMES, OutcomeKind
from sendbook.ledger.domain.times import format_duration, to_datetime
from sendbook.ledger.store.moved_flag import is_ledger_moved
from sendbook.ledger.store.queue_lag import compute_queue_lag
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.counters import Measures, Period, count_by_channel, get_status_totals
from sendbook.projections.queries.failure_spread import FailureSpread, sample_failure_spread
from sendbook.projections.queries.holds import count_expired, get_pause_times
from sendbook.projections.views.delivery_details import BOUNCED
from sendbook.projections.views.stats_accumulator import MINUTE_MS

AlertKind = Literal["outcome-shift", "retry-cohort", "ageing-queue", "expired-while-paused", "no-worker"]
_ALL_FAILURES = "unsuccessful"
_RETRIED_OUTCOMES = sorted(outcome.value for outcome in (*RETRYABLE_OUTCOMES, OutcomeKind.UNCERTAIN))
_BASELINE_MINUTES = 1440
_MIN_RATE_INCREASE = 0.2
_MIN_STANDARD_ERRORS = 4
_MIN_COHORT_FRACTION = 0.05


class Alert(BaseModel, frozen=True, defer_build=True):
    """`since` is when a worker recorded the start of the episode, and None until one has."""

    kind: AlertKind
    channel: str
    text: str
    since: datetime | None


class AlertThresholds(NamedTuple):
    window_ms: int
    min_attempts: int
    max_lag_ms: int


class Episode(NamedTuple):
    since_ms: int
    text: str


def get_open_episodes(store: Store) -> dict[tuple[str, str], Episode]:
    """Return the open episodes by alert kind and channel."""
    rows = store.database.fetch_rows("SELECT kind, channel, since, text FROM sendbook_alerts")
    return {(kind, channel): Episode(since_ms, text) for kind, channel, since_ms, text in rows}


def evaluate_alerts(store: Store, thresholds: AlertThresholds) -> list[Alert]:
    """Return the alerts whose conditions are true now, whether or not a worker has recorded them."""
    if is_ledger_moved(store.database):
        return []
    evaluator, episodes = _AlertEvaluator(store, thresholds), get_open_episodes(store)
    checks: dict[AlertKind, Callable[[str, Episode | None], str | None]] = {
        "outcome-shift": evaluator.check_outcome_shift,
        "retry-cohort": evaluator.check_retry_cohort,
        "ageing-queue": evaluator.check_queue_lag,
        "expired-while-paused": evaluator.check_expiry_under_pause,
        "no-worker": evaluator.check_workers,
    }
    alerts = []
    for channel in sorted(evaluator.status_totals):
        for kind, check in checks.items():
            episode = episodes.get((kind, channel))
            if text := check(channel, episode):
                since = to_datetime(episode.since_ms) if episode else None
                alerts.append(Alert(kind=kind, channel=channel, text=text, since=since))
    return alerts


def count_isolated_failures(store: Store, thresholds: AlertThresholds) -> dict[str, int]:
    """Return, by channel, the recent failures that alerts ignore because a recipient or destination counts once."""
    evaluator = _AlertEvaluator(store, thresholds)
    counts = {channel: evaluator.count_isolated_failures(channel) for channel in sorted(evaluator.status_totals)}
    return {channel: count for channel, count in counts.items() if count >= thresholds.min_attempts}


class _AlertEvaluator:
    """Each check takes a channel and its open episode, and returns the alert's text if the condition is true."""

    def __init__(self, store: Store, thresholds: AlertThresholds) -> None:
        self._now_ms = store.database.get_time_ms()
        self._thresholds = thresholds
        self.status_totals = get_status_totals(store)
        self._store = store
        self._pause_times_ms = get_pause_times(store)
        self._has_workers = bool(store.worker_registry.list_live_workers(self._now_ms))
        self._compute_queue_lags_ms = cache(partial(compute_queue_lag, store, self._now_ms))
        self._sample_spread = cache(partial(sample_failure_spread, store))
        self._count_by_channel = cache(partial(count_by_channel, store))

    def check_outcome_shift(self, channel: str, episode: Episode | None) -> str | None:
        min_attempts = self._thresholds.min_attempts
        total_count, failures = self._count_results(channel, self._get_period(None))
        if not episode and (total_count < min_attempts or not failures):
            return None
        discounted = self._discount_failures(channel, failures)
        # A bounce is not an attempt's result, so it is no part of `total_count`.
        result_count = total_count - sum(
            failures[name] - discounted[name] for name in failures.keys() - {BOUNCED, _ALL_FAILURES}
        )
        if episode and result_count < 1:
            # Without new results, the episode stays open for as long as deliveries wait for a retry.
            return episode.text if self._count_pending_retries(channel) else None
        if not episode and round(result_count) < min_attempts:
            return None
        baseline_end = self._get_period(episode).start
        baseline_period = Period(baseline_end - _BASELINE_MINUTES, baseline_end)
        baseline_count, baseline_failures = self._count_results(channel, baseline_period)
        for outcome in sorted(failures, key=lambda name: -discounted[name]):
            rate = min(1, discounted[outcome] / result_count)
            baseline_rate = min(1, baseline_failures[outcome] / baseline_count) if baseline_count >= min_attempts else 0
            noise = _MIN_STANDARD_ERRORS * math.sqrt(baseline_rate * (1 - baseline_rate) / result_count)
            if rate - baseline_rate >= (_MIN_RATE_INCREASE / 2 if episode else max(_MIN_RATE_INCREASE, noise)):
                window = format_duration(self._thresholds.window_ms)
                outcomes = failures.keys() - {_ALL_FAILURES} if outcome == _ALL_FAILURES else [outcome]
                return (
                    f"{channel}: {min(1, failures[outcome] / total_count):.0%} of {total_count} attempts in the last"
                    f" {window} were {outcome}, against {baseline_rate:.0%} before."
                    + _describe_parties(self._sample_spreads(channel, outcomes, None))
                )
        return None

    def check_retry_cohort(self, channel: str, episode: Episode | None) -> str | None:
        min_attempts = self._thresholds.min_attempts
        counts = self._count_by_channel(self._get_period(episode))[channel].counts
        growth = min(counts["retries"] - counts["left-cohort"], self._count_pending_retries(channel))
        min_growth = min_attempts / 2 if episode else max(min_attempts, _MIN_COHORT_FRACTION * counts["attempts"])
        if growth < min_growth:
            return None
        spreads = self._sample_spreads(channel, _RETRIED_OUTCOMES, episode)
        sample_size = sum(spread.delivery_count for spread in spreads)
        if growth * sum(spread.party_count for spread in spreads) < min_growth * sample_size:
            return None
        duration = format_duration(self._now_ms - self._get_window_start_ms(episode))
        parties = _describe_parties(spreads)
        return f"{channel}: {growth} more deliveries are waiting for a retry than {duration} ago.{parties}"

    def check_queue_lag(self, channel: str, episode: Episode | None) -> str | None:
        lag_ms = self._compute_queue_lags_ms().get(channel, 0)
        is_paused = self._get_pause_time_ms(channel) is not None
        if is_paused or lag_ms <= self._thresholds.max_lag_ms / (2 if episode else 1):
            return None
        return f"{channel}: the oldest delivery that is due has waited {format_duration(lag_ms)}."

    def check_expiry_under_pause(self, channel: str, episode: Episode | None) -> str | None:
        if (paused_at_ms := self._get_pause_time_ms(channel)) is None:
            return None
        count = count_expired(self._store, channel, paused_at_ms, self._now_ms)
        subject = "1 delivery has" if count == 1 else f"{count:,} deliveries have"
        return f"{channel}: {subject} expired while the channel is paused." if count else None

    def check_workers(self, channel: str, episode: Episode | None) -> str | None:
        if self._has_workers or channel not in self._compute_queue_lags_ms():
            return None
        return f"{channel}: deliveries are due, and no worker is running."

    def count_isolated_failures(self, channel: str) -> int:
        _, failures = self._count_results(channel, self._get_period(None))
        if failures[_ALL_FAILURES] < self._thresholds.min_attempts:
            return 0
        return round(failures[_ALL_FAILURES] - self._discount_failures(channel, failures)[_ALL_FAILURES])

    def _get_pause_time_ms(self, channel: str) -> int | None:
        names = self._pause_times_ms.keys() & {channel, ALL_CHANNELS}
        return min((self._pause_times_ms[name] for name in names), default=None)

    def _sample_spreads(self, channel: str, outcomes: Iterable[str], episode: Episode | None) -> list[FailureSpread]:
        return [self._sample_spread(channel, outcome, self._get_period(episode)) for outcome in outcomes]

    def _discount_failures(self, channel: str, failures: Counter[str]) -> dict[str, float]:
        """Return the `failures` of the latest window, with each recipient and destination counted once."""
        outcomes = [outcome for outcome in failures if outcome != _ALL_FAILURES]
        spreads = zip(outcomes, self._sample_spreads(channel, outcomes, None), strict=True)
        counts = {outcome: spread.discount_failures(failures[outcome]) for outcome, spread in spreads}
        return {**counts, _ALL_FAILURES: sum(counts.values())}

    def _get_window_start_ms(self, episode: Episode | None) -> int:
        """Return the start of the window that opened `episode`, or of the latest window if it is None."""
        return (episode.since_ms if episode else self._now_ms) - self._thresholds.window_ms

    def _get_period(self, episode: Episode | None) -> Period:
        return Period(self._get_window_start_ms(episode) // MINUTE_MS, self._now_ms // MINUTE_MS + 1)

    def _count_pending_retries(self, channel: str) -> int:
        totals = self.status_totals[channel]
        return totals[Status.DELAYED] + totals[Status.UNCERTAIN]

    def _count_results(self, channel: str, period: Period) -> tuple[int, Counter[str]]:
        """Return the number of attempt results, and the failures by outcome."""
        measures = self._count_by_channel(period)[channel]
        return measures.outcomes.total(), _count_failures(measures)


def _describe_parties(spreads: list[FailureSpread]) -> str:
    """Return a sentence that names the parties at fault, or "" unless most are recipients or destinations."""
    recipient_count = sum(spread.recipient_count for spread in spreads)
    destination_count = sum(spread.destination_count for spread in spreads)
    if recipient_count + destination_count <= sum(spread.independent_count for spread in spreads):
        return ""
    return f" The failures concern several {'recipients' if recipient_count > destination_count else 'destinations'}."


def _count_failures(measures: Measures) -> Counter[str]:
    """Return the positive count of each failure outcome, and last their sum, so that a single outcome wins a tie."""
    failures = Counter({name: count for name, count in measures.outcomes.items() if name not in ACCEPTED_OUTCOMES})
    failures[BOUNCED] = measures.filter_by_prefix("ended:bounced:").total()
    failures[_ALL_FAILURES] = failures.total()
    return +failures
