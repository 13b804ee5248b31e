"""The counters behind `stats`: activity by tenant, minute and channel, and the number of deliveries in each status.

Each counter that every successful delivery increments is a column of `throughput_counters`, so the common case writes
one row. Every other measure is a row of `event_counters`.
"""

from typing import override

from sendbook.ledger.domain.lifecycle import Status
from sendbook.projections.engine.event_batch import EventBatch
from sendbook.projections.engine.view import View, ViewTables
from sendbook.projections.views.counter_table import CounterTable
from sendbook.projections.views.stats_accumulator import EVENT_COUNTER_COLUMNS, THROUGHPUT_COLUMNS, StatsAccumulator

STATUS_COLUMNS = tuple(status.name.lower() for status in Status)
_THROUGHPUT_COUNTERS = CounterTable("throughput_counters", ["channel"], THROUGHPUT_COLUMNS, is_time_series=True)
_EVENT_COUNTERS = CounterTable("event_counters", ["channel", "measure"], EVENT_COUNTER_COLUMNS, is_time_series=True)
_STATUS_TOTALS = CounterTable("totals", ["channel"], STATUS_COLUMNS, is_time_series=False)


class StatsView(View):
    name = "figures"
    version = 2
    tables = frozendict(
        {table.name: table.definition for table in (_THROUGHPUT_COUNTERS, _EVENT_COUNTERS, _STATUS_TOTALS)}
    )

    @override
    def apply_batch(self, batch: EventBatch, tables: ViewTables) -> None:
        accumulator = StatsAccumulator(batch)
        _THROUGHPUT_COUNTERS.add_deltas(tables, accumulator.throughput_counters)
        _EVENT_COUNTERS.add_deltas(tables, accumulator.event_counters)
        _STATUS_TOTALS.add_deltas(tables, accumulator.status_totals)
