"""Chooses the delivery that probes an open circuit breaker."""

from collections import defaultdict
from collections.abc import Mapping

from sendbook.ledger.domain.addresses import normalize_address
from sendbook.ledger.store.schedule import ProbeRow, QueuePartition, Schedule
from sendbook.ledger.store.store import Store

_MAX_TRACKED_BREAKERS = 10_000
_SAMPLE_SIZE = 1000

_parse_key = QueuePartition.parse_key


class ProbeSelector:
    """Prefers a delivery that has not failed yet, since a failed one may fail for a reason of its own.

    Then comes the highest priority. Tenants take turns, because the failures may all be one tenant's.
    """

    def __init__(self) -> None:
        self._probed_tenants: dict[tuple[str, str], set[str]] = {}

    def select_rows(self, schedule: Schedule, keys_by_breaker: Mapping[tuple[str, str], list[str]]) -> list[ProbeRow]:
        """Return one ready row for each (channel, destination), from the partitions at its keys."""
        all_keys = [*keys for keys in keys_by_breaker.values()]
        rows_by_key = {row.partition_key: row for row in schedule.find_probe_rows(all_keys)}
        return [
            self._select_row(breaker, rows)
            for breaker, keys in keys_by_breaker.items()
            if (rows := [rows_by_key[key] for key in keys if key in rows_by_key])
        ]

    def _select_row(self, breaker: tuple[str, str], rows: list[ProbeRow]) -> ProbeRow:
        rows = [row for row in rows if not row.started] or rows
        probed_tenants = self._probed_tenants.pop(breaker, set())
        other_rows = [row for row in rows if _parse_key(row.partition_key).tenant not in probed_tenants]
        row = min(other_rows or rows, key=lambda row: (_parse_key(row.partition_key).rank, row.first_position))
        tenant = _parse_key(row.partition_key).tenant
        if len(self._probed_tenants) >= _MAX_TRACKED_BREAKERS:
            self._probed_tenants.clear()
        self._probed_tenants[breaker] = probed_tenants | {tenant} if other_rows else {tenant}
        return row


def select_other_recipient(store: Store, row: ProbeRow, partition_keys: list[str], probe_count: int) -> ProbeRow:
    """Return `row` or, on every second probe, another recipient's row if the recipient of `row` has a backlog.

    Otherwise one failing recipient could take every probe of a channel that has recovered.
    """
    if probe_count % 2 == 0:
        return row
    rows = store.schedule.sample_probe_rows(row.partition_key, _SAMPLE_SIZE)
    rows += store.schedule.find_probe_rows(key for key in partition_keys if key != row.partition_key)
    rows = list(dict.fromkeys([row, *sorted(rows, key=lambda row: (row.started, _parse_key(row.partition_key).rank))]))
    personal_data = store.content.load_personal_data_at(row.first_position for row in rows)
    rows_by_recipient = defaultdict(list)
    for sampled_row in rows:
        to = personal_data.get(sampled_row.first_position, {}).get("to", "")
        rows_by_recipient[normalize_address(to)].append(sampled_row)
    backlog, *other_backlogs = rows_by_recipient.values()
    if len(backlog) == 1 or not other_backlogs:
        return row
    return other_backlogs[probe_count // 2 % len(other_backlogs)][0]
