"""Counts deliveries by the status that `status` and `list` show, where a queued delivery under a hold is delayed.

This is the rule of `wait_reasons` for sets of deliveries. It scans the queued deliveries that have an ordering key.
While a destination's breaker is open, it also scans the recent deliveries to such destinations, if those are fewer than
the queued ones, and otherwise the queued ones.
"""

from collections import Counter

from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.counters import get_status_totals
from sendbook.projections.queries.holds import count_destination_breakers, select_channel_hold_rows
from sendbook.projections.views.deliveries import INDEX_ORDER_EXPRESSION, QUEUED_IN_ORDER

# $1 is the channel and $2 the tenant. The channel's own hold covers what is due by $3, and $4 is the current time.
# coalesce() hides a column from the planner, which then uses the index of the other condition.
_IS_SELECTED = "coalesce(d.channel, '') = $1 AND ($2 = '' OR coalesce(d.tenant, '') = $2)"
_COUNT_DUE_AFTER = f"""SELECT count(*) FROM sendbook_due_times t CROSS JOIN sendbook_deliveries d
    WHERE t.due_at > $3 AND d.first_position = t.first_position
    AND coalesce(d.status, '') IN ('queued', '{QUEUED_IN_ORDER}') AND {_IS_SELECTED}"""
_DUE_AT = "coalesce((SELECT due_at FROM sendbook_due_times t WHERE t.first_position = d.first_position), 0)"
_HELD_UNTIL = "CASE WHEN h.probe_at > $4 THEN h.probe_at ELSE $4 END"
_DESTINATION_HELD_UNTIL = f"""(SELECT {_HELD_UNTIL} FROM sendbook_destinations r CROSS JOIN sendbook_holds h
    WHERE r.first_position = d.first_position AND r.destination > '' AND h.destination = r.destination
    AND h.channel = $1)"""
_IS_DUE_UNTIL = f"{_DUE_AT} BETWEEN CAST($3 AS bigint) + 1 AND"
_IS_GROUP_HEAD = "(SELECT is_group_head FROM sendbook_schedule s WHERE s.first_position = d.first_position)"
_COUNT_HELD_IN_ORDER = f"""SELECT count(*) FROM sendbook_deliveries d
    WHERE d.status = '{QUEUED_IN_ORDER}' AND {_IS_SELECTED} AND {_DUE_AT} > $3
    AND (NOT {_IS_GROUP_HEAD} OR {_DUE_AT} <= {_DESTINATION_HELD_UNTIL})"""
_COUNT_HELD_BY_QUEUED_SCAN = f"""SELECT count(*) FROM sendbook_deliveries d
    WHERE d.status = 'queued' AND {_IS_SELECTED} AND {_IS_DUE_UNTIL} {_DESTINATION_HELD_UNTIL}"""
_OLDEST_QUEUED = f"""(SELECT {INDEX_ORDER_EXPRESSION} FROM sendbook_deliveries WHERE status = 'queued'
    ORDER BY {INDEX_ORDER_EXPRESSION} LIMIT 1)"""
_RECENT_DELIVERIES = f"""sendbook_destinations r
    WHERE r.destination = h.destination AND r.{INDEX_ORDER_EXPRESSION} >= {_OLDEST_QUEUED}"""
_IS_DESTINATION_HOLD = "h.destination > '' AND h.channel = $1"
_COUNT_RECENT_DELIVERIES = f"""SELECT count(*) FROM (
    SELECT 1 FROM sendbook_holds h CROSS JOIN {_RECENT_DELIVERIES} AND {_IS_DESTINATION_HOLD} LIMIT $2) AS sample"""
_COUNT_HELD_BY_DESTINATION_SCAN = f"""SELECT coalesce(sum((SELECT count(*) FROM {_RECENT_DELIVERIES}
        AND (SELECT d.status = 'queued' AND {_IS_SELECTED} AND {_IS_DUE_UNTIL} {_HELD_UNTIL}
        FROM sendbook_deliveries d WHERE d.first_position = r.{INDEX_ORDER_EXPRESSION}))), 0)
    FROM sendbook_holds h WHERE {_IS_DESTINATION_HOLD}"""


def count_statuses(store: Store, now_ms: int, channel: str | None, tenant: str | None) -> dict[str, Counter[Status]]:
    """Return the number of deliveries in each status by channel, for `channel` and `tenant` unless they are None."""
    totals = {name: counts for name, counts in get_status_totals(store, tenant).items() if channel in (None, name)}
    queued_channels = [name for name, counts in totals.items() if counts[Status.QUEUED]]
    if not queued_channels:
        return totals
    holds, breaker_counts = select_channel_hold_rows(store), count_destination_breakers(store)
    stopped_channels = {hold.channel for hold in holds if hold.kind != "breaker"}
    # A channel's breaker or rate limit holds the deliveries that are due by this time.
    held_until_ms = dict.fromkeys(store.rate_limiter.get_limited_channels(now_ms), now_ms)
    held_until_ms |= {hold.channel: max(now_ms, hold.probe_at_ms) for hold in holds if hold.probe_at_ms is not None}
    for name in queued_channels:
        counts = totals[name]
        held_count = queued_count = counts[Status.QUEUED]
        if not stopped_channels & {name, ALL_CHANNELS}:
            params = (name, tenant or "", held_until_ms.get(name, -1))
            held_count = held_count - _fetch_count(store, _COUNT_DUE_AFTER, *params) if name in held_until_ms else 0
            held_count += _fetch_count(store, _COUNT_HELD_IN_ORDER, *params, now_ms)
            if name in breaker_counts:
                are_few = _fetch_count(store, _COUNT_RECENT_DELIVERIES, name, queued_count) < queued_count
                sql = _COUNT_HELD_BY_DESTINATION_SCAN if are_few else _COUNT_HELD_BY_QUEUED_SCAN
                held_count += _fetch_count(store, sql, *params, now_ms)
            # The views may advance between these queries.
            held_count = max(0, min(held_count, queued_count))
        counts.update({Status.QUEUED: -held_count, Status.DELAYED: held_count})
    return totals


def _fetch_count(store: Store, sql: str, *params: object) -> int:
    return int(store.database.fetch_rows(sql, *params)[0][0])
