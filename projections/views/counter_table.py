"""A table of counters, with rollups for the whole ledger and for each hour."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import call
from typing import Any

from sendbook.ledger.store.backends.base import BulkColumns
from sendbook.projections.engine.view import TableDefinition, ViewTables

MINUTES_PER_HOUR = 60
# The only counter that is aggregated with max. All others are summed.
LONGEST_WAIT_COLUMN = "longest_wait_ms"


class CounterTable:
    """The primary key is the tenant, then `span` and `minute` if `is_time_series`, then `label_columns`.

    A time series row covers `span` minutes from `minute`. The rows with the tenant "" count the whole ledger, and only
    those also exist with a span of an hour.
    """

    def __init__(
        self, name: str, label_columns: Sequence[str], counter_columns: Sequence[str], *, is_time_series: bool
    ) -> None:
        time_ddl = ["span bigint", "minute bigint"] if is_time_series else []
        key_ddl = ["tenant text", *time_ddl, *(f"{column} text" for column in label_columns)]
        column_ddl = ", ".join([*key_ddl, *(f"{column} bigint" for column in counter_columns)])
        self._columns = BulkColumns(column_ddl)
        self._is_time_series = is_time_series
        self._aggregators = [max if column == LONGEST_WAIT_COLUMN else sum for column in counter_columns]
        column_names, key_names = ", ".join(self._columns.names), ", ".join(self._columns.names[: len(key_ddl)])
        self._upsert_sql = f"""INSERT INTO {{{name}}} AS t ({column_names}) SELECT * FROM input_rows WHERE true
            ON CONFLICT ({key_names}) DO UPDATE SET {", ".join(map(_build_assignment_sql, counter_columns))}"""
        self.name = name
        self.definition = TableDefinition(f"{column_ddl}, PRIMARY KEY ({key_names})")

    def add_deltas(self, tables: ViewTables, deltas: Mapping[Any, list[int]]) -> None:
        """Add `deltas` for their tenants and for the whole ledger. Each key is the primary key without `span`."""
        span = (1,) if self._is_time_series else ()
        rows, rollups = [], defaultdict(list)
        for key, values in deltas.items():
            tenant, rollup_key = key[0], span + key[1:]
            rollups[rollup_key].append(values)
            if tenant:
                rows.append((tenant, *rollup_key, *values))
        if self._is_time_series:
            for (_, minute, *labels), value_lists in list(rollups.items()):
                rollups[MINUTES_PER_HOUR, minute // MINUTES_PER_HOUR * MINUTES_PER_HOUR, *labels] += value_lists
        for rollup_key, value_lists in rollups.items():
            rows.append(("", *rollup_key, *map(call, self._aggregators, zip(*value_lists, strict=True), strict=True)))
        tables.execute_bulk(self._columns, sorted(rows), self._upsert_sql)


def build_aggregate_sql(column: str) -> str:
    """Return the expression that aggregates the counter `column` over several rows."""
    return f"CAST({'max' if column == LONGEST_WAIT_COLUMN else 'sum'}({column}) AS bigint)"


def _build_assignment_sql(column: str) -> str:
    old_value, new_value = f"t.{column}", f"excluded.{column}"
    if column == LONGEST_WAIT_COLUMN:
        return f"{column} = CASE WHEN {old_value} > {new_value} THEN {old_value} ELSE {new_value} END"
    return f"{column} = {old_value} + {new_value}"
