"""Measures how long due deliveries have waited, without scanning the whole schedule."""

from collections import defaultdict
from functools import cache
from itertools import batched

from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.domain.flow_control import get_breaker_stream_id, get_next_probe_time
from sendbook.ledger.store.backends.base import BulkColumns
from sendbook.ledger.store.schedule import QueuePartition, get_partition_bounds
from sendbook.ledger.store.store import Store

_MAX_PARTITIONS_PER_CHANNEL = 5000
_SAMPLE_SIZE = 500
_BREAKERS_PER_QUERY = 100
_PARTITION_KEYS = BulkColumns("partition_key text")
_SELECT_DUE_ROWS = """SELECT partition_key, due_at,
    (SELECT recorded_at_ms FROM sendbook_log WHERE position = s.first_position)
    FROM {} s WHERE is_group_head AND owner IS NULL AND NOT parked AND due_at <= $1"""
_OLDEST_IN_EACH_PARTITION = """(SELECT * FROM sendbook_schedule WHERE first_position IN (SELECT
    (SELECT first_position FROM sendbook_schedule WHERE ready AND is_group_head
    AND partition_key = input_rows.partition_key ORDER BY due_at, first_position LIMIT 1) FROM input_rows))"""
_SELECT_DUE_PARKED_PARTITIONS = f"""SELECT partition_key FROM sendbook_parked_partitions p WHERE wake_at <= $1
    AND (SELECT 1 FROM sendbook_schedule s WHERE parked AND s.partition_key = p.partition_key
    ORDER BY started, due_at, first_position LIMIT 1) IS NOT NULL LIMIT {_MAX_PARTITIONS_PER_CHANNEL}"""


def compute_queue_lag(store: Store, now_ms: int, tenant: str | None = None) -> dict[str, int]:
    """Return, for each channel with due deliveries, the milliseconds that the oldest has waited.

    A wait that a destination's breaker or the pace of a bulk retry imposes is not lag of the channel.
    """
    get_permit_time = cache(store.rate_limiter.get_next_paced_permit_time)
    lags_by_channel: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for key, due_at, recorded_at_ms in _select_oldest_due_rows(store, now_ms, tenant):
        if _matches_tenant(key, tenant):
            partition = QueuePartition.parse_key(key)
            permit_at_ms = min(now_ms, get_permit_time(partition.pace)) if partition.pace else 0
            # The time between a past `send_at` and the recording is not queue lag.
            lag_ms = now_ms - max(due_at, recorded_at_ms, permit_at_ms)
            lags_by_channel[partition.channel].append((max(0, lag_ms), partition.destination))
    parked_keys = (key for (key,) in store.database.fetch_rows(_SELECT_DUE_PARKED_PARTITIONS, now_ms))
    parked_lags = {QueuePartition.parse_key(key).channel: 0 for key in parked_keys if _matches_tenant(key, tenant)}
    return parked_lags | {name: _find_max_unheld_lag(store, name, lags) for name, lags in lags_by_channel.items()}


def _select_oldest_due_rows(store: Store, now_ms: int, tenant: str | None) -> list[tuple[str, int, int]]:
    """Return the partition key, due time and time of recording of the rows that may have waited longest."""
    database, schedule = store.database, store.schedule
    ranges = [(*get_partition_bounds(name), _MAX_PARTITIONS_PER_CHANNEL) for name in schedule.list_ready_channels()]
    keys = [(key,) for key in schedule.list_ready_partitions(ranges) if _matches_tenant(key, tenant)]
    rows = database.fetch_bulk(_PARTITION_KEYS, keys, _SELECT_DUE_ROWS.format(_OLDEST_IN_EACH_PARTITION), now_ms)
    # The first sample covers partitions beyond the limit. The second covers due retries that are not promoted yet.
    for order in ("first_position", "wake_at"):
        sample = f"(SELECT * FROM sendbook_schedule ORDER BY {order} LIMIT {_SAMPLE_SIZE})"
        rows += database.fetch_rows(_SELECT_DUE_ROWS.format(sample), now_ms)
    return rows


def _find_max_unheld_lag(store: Store, channel: str, lags: list[tuple[int, str]]) -> int:
    """Return the longest of the (lag, destination) pairs whose destination has no open breaker, or 0."""
    for page in batched(sorted(set(lags), reverse=True), _BREAKERS_PER_QUERY, strict=False):
        stream_ids = {name: get_breaker_stream_id(store.id_factory, channel, name) for _, name in page if name}
        breakers = store.repository.get_many(LastEventAggregate, stream_ids.values())
        for lag_ms, destination in page:
            if not destination or get_next_probe_time(breakers[stream_ids[destination]]) is None:
                return lag_ms
    return 0


def _matches_tenant(partition_key: str, tenant: str | None) -> bool:
    return tenant is None or QueuePartition.parse_key(partition_key).tenant == tenant
