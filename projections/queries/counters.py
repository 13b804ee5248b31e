"""Aggregates the counters of StatsView. A long period is read from hourly rows, with minute rows at its two ends."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.store.store import Store
from sendbook.projections.views.counter_table import LONGEST_WAIT_COLUMN, MINUTES_PER_HOUR, build_aggregate_sql
from sendbook.projections.views.stats import STATUS_COLUMNS
from sendbook.projections.views.stats_accumulator import EVENT_COUNTER_COLUMNS, THROUGHPUT_COLUMNS

_FILTER_SQL = "tenant = $1 AND span = $2 AND minute >= $3 AND minute < $4 AND ($5 = '' OR channel = $5)"


class Period(NamedTuple):
    """A range of minutes since the Unix epoch. `end` is exclusive."""

    start: int
    end: int


class _Segment(NamedTuple):
    """A part of a period that is read from the rows of `span` minutes."""

    span: int
    start: int
    end: int


class Measures:
    """`counts` has the columns of `throughput_counters` and the measures of `event_counters`, by name."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.total_ms: Counter[str] = Counter()

    def add_measure(self, name: str, count: int, total_ms: int = 0) -> None:
        self.counts[name] = max(self.counts[name], count) if name == LONGEST_WAIT_COLUMN else self.counts[name] + count
        self.total_ms[name] += total_ms

    def filter_by_prefix(self, prefix: str) -> Counter[str]:
        """Return the positive counts whose names start with `prefix`, in name order and without the prefix."""
        return +Counter(
            {name.removeprefix(prefix): count for name, count in sorted(self.counts.items()) if name.startswith(prefix)}
        )

    @property
    def first_attempt_outcomes(self) -> Counter[str]:
        return Counter(accepted=self.counts["first_accepted"]) + self.filter_by_prefix("first:")

    @property
    def outcomes(self) -> Counter[str]:
        return self.first_attempt_outcomes + self.filter_by_prefix("later:")


def count_by_channel(
    store: Store, period: Period, channel: str | None = None, tenant: str | None = None
) -> dict[str, Measures]:
    """Return the measures of `period` by channel. A missing key gives empty measures."""
    return _aggregate_measures(store, "channel", _split_period(period, use_hourly_rows=not tenant), channel, tenant)


def count_by_step(
    store: Store, period: Period, step_minutes: int, channel: str | None, tenant: str | None
) -> dict[int, Measures]:
    """Return the measures of `period` by the first minute of each step. A missing key gives empty measures."""
    segments = _split_period(period, use_hourly_rows=not tenant and step_minutes % MINUTES_PER_HOUR == 0)
    return _aggregate_measures(store, f"minute / {step_minutes} * {step_minutes}", segments, channel, tenant)


def get_status_totals(store: Store, tenant: str | None = None) -> dict[str, Counter[Status]]:
    """Return the current number of deliveries in each status, by channel."""
    sql = f"SELECT channel, {', '.join(STATUS_COLUMNS)} FROM sendbook_totals WHERE tenant = $1"
    rows = store.database.fetch_rows(sql, tenant or "")
    return {channel: Counter(dict(zip(Status, counts, strict=True))) for channel, *counts in rows}


def list_tenants(store: Store) -> list[str]:
    """Return the tenants that have a delivery."""
    sql = "SELECT DISTINCT tenant FROM sendbook_totals WHERE tenant > '' ORDER BY tenant"
    return [tenant for (tenant,) in store.database.fetch_rows(sql)]


def _split_period(period: Period, *, use_hourly_rows: bool) -> list[_Segment]:
    hours_start = -(-period.start // MINUTES_PER_HOUR) * MINUTES_PER_HOUR
    hours_end = period.end // MINUTES_PER_HOUR * MINUTES_PER_HOUR
    if not use_hourly_rows or hours_start >= hours_end:
        return [_Segment(1, period.start, period.end)]
    return [
        _Segment(1, period.start, hours_start),
        _Segment(MINUTES_PER_HOUR, hours_start, hours_end),
        _Segment(1, hours_end, period.end),
    ]


def _aggregate_measures(
    store: Store, group_by_sql: str, segments: list[_Segment], channel: str | None, tenant: str | None
) -> dict[Any, Measures]:
    throughput_sql = f"""SELECT {group_by_sql}, {", ".join(map(build_aggregate_sql, THROUGHPUT_COLUMNS))}
        FROM sendbook_throughput_counters WHERE {_FILTER_SQL} GROUP BY 1"""
    events_sql = f"""SELECT {group_by_sql}, measure, {", ".join(map(build_aggregate_sql, EVENT_COUNTER_COLUMNS))}
        FROM sendbook_event_counters WHERE {_FILTER_SQL} GROUP BY 1, 2"""
    measures_by_group: dict[Any, Measures] = defaultdict(Measures)
    for segment in segments:
        params = (tenant or "", segment.span, segment.start, segment.end, channel or "")
        for group, *counts in store.database.fetch_rows(throughput_sql, *params):
            for column, count in zip(THROUGHPUT_COLUMNS, counts, strict=True):
                measures_by_group[group].add_measure(column, count)
        for group, measure, count, total_ms in store.database.fetch_rows(events_sql, *params):
            measures_by_group[group].add_measure(measure, count, total_ms)
    return measures_by_group
