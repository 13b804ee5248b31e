"""Computes the geometry of stacked bar charts.

Horizontal coordinates are percentages, so a chart fits any screen without scaling its text. Vertical ones are pixels.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import count
from typing import NamedTuple

from sendbook.web.console.status_explanations import Severity

PLOT_TOP_PX = 18
PLOT_BOTTOM_PX = 88
# Keeps one failure among thousands of deliveries visible.
_MIN_SEGMENT_HEIGHT_PX = 1.0
_BAR_GAP_FRACTION = 0.22
_DAY_MS = 86_400_000
_AXIS_MINUTES = (1, 2, 5, 10, 15, 20, 30, 60, 120, 360, 720, 1440)
_AXIS_DURATIONS_MS = (10, 100, 1000, 5000, 10_000, 30_000, *(60_000 * minutes for minutes in _AXIS_MINUTES))


class Series(NamedTuple):
    name: str
    severity: Severity
    values: Sequence[int]


class BarSegment(NamedTuple):
    severity: Severity
    y: float
    height: float


class Bar(NamedTuple):
    start_time: datetime
    x: float
    width: float
    segments: list[BarSegment]
    value_labels: list[str]


class Chart(NamedTuple):
    title: str
    summary: str
    axis_max_label: str
    series: Sequence[Series]
    bars: list[Bar]


def round_up_count(value: int) -> int:
    """Return the first of 1, 2, 3, 4, 6, 8, 10, 20 and so on that is at least `value`."""
    candidates: Iterator[int] = (digit * 10**power for power in count() for digit in (1, 2, 3, 4, 6, 8))
    return next(candidate for candidate in candidates if candidate >= value)


def round_up_duration(duration_ms: int) -> int:
    """Return a round duration of at least `duration_ms`. Above one day, it is a round number of days."""
    whole_days_ms = _DAY_MS * round_up_count(-(-duration_ms // _DAY_MS))
    return next((candidate for candidate in _AXIS_DURATIONS_MS if candidate >= duration_ms), whole_days_ms)


def build_chart(
    title: str,
    summary: str,
    start_times: Sequence[datetime],
    series: Sequence[Series],
    round_up: Callable[[int], int] = round_up_count,
    format_value: Callable[[int], str] = "{:,}".format,
) -> Chart:
    """Return a chart with one bar for each of `start_times`. `round_up` selects the maximum of the y axis."""
    columns = list(zip(*(layer.values for layer in series), strict=True))
    axis_max = round_up(max(map(sum, columns)))
    column_width = 100 / len(start_times)
    bar_width = round((1 - _BAR_GAP_FRACTION) * column_width, 2)
    bars = []
    for index, (start_time, values) in enumerate(zip(start_times, columns, strict=True)):
        segments, y = [], float(PLOT_BOTTOM_PX)
        for layer, value in zip(series, values, strict=True):
            if value:
                height = max(_MIN_SEGMENT_HEIGHT_PX, value / axis_max * (PLOT_BOTTOM_PX - PLOT_TOP_PX))
                y -= height
                segments.append(BarSegment(layer.severity, round(y, 2), round(height, 2)))
        x = round((index + _BAR_GAP_FRACTION / 2) * column_width, 2)
        bars.append(Bar(start_time, x, bar_width, segments, [format_value(value) for value in values]))
    return Chart(title, summary, format_value(axis_max), series, bars)
