"""Rebuilds the schedule from the log. Workers may be running, and keep their leases."""

from functools import partial
from itertools import chain

from sendbook.commands.schedule_changes import load_ordering_groups
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS, UnitOfWork, run_command
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.store.rows import ScheduleRow
from sendbook.ledger.store.schedule import UNKNOWN_OWNER, build_schedule_row
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.lookup import iter_open_position_pages


def restore_schedule(store: Store, lease_ms: int) -> int:
    """Return the number of rows that were missing or incorrect. The deliveries view must be up to date."""
    # The view lists the deliveries that need a row, and the schedule may have rows for others.
    pages = chain(store.schedule.iter_position_pages(MAX_BATCH_ITEMS), iter_open_position_pages(store, MAX_BATCH_ITEMS))
    return sum(run_command(store, partial(_restore_rows, first_positions, lease_ms)) for first_positions in pages)


def find_incorrect_rows(
    store: Store, first_positions: list[int], deliveries: list[Delivery], now_ms: int
) -> dict[int, ScheduleRow | None]:
    """Return the expected row wherever the stored one differs. None means that there should be no row."""
    stored_rows = store.schedule.get_rows(first_positions)
    stranded_positions = store.schedule.parking.find_stranded_rows(stored_rows)
    scheduled = [delivery for delivery in deliveries if delivery.is_scheduled]
    memberships = load_ordering_groups(store, [delivery for delivery in scheduled if delivery.intent.ordered])
    expected_rows: dict[int, ScheduleRow | None] = dict.fromkeys(stored_rows)
    for delivery in scheduled:
        expected = build_schedule_row(delivery, now_ms, *memberships.get(delivery.id, (None, None)))
        stored = stored_rows.get(delivery.first_position)
        if (
            stored
            and stored.first_position not in stranded_positions
            and _is_equivalent(stored, expected, delivery, now_ms)
        ):
            del expected_rows[delivery.first_position]
        else:
            expected_rows[delivery.first_position] = expected
    return expected_rows


def _is_equivalent(stored: ScheduleRow, expected: ScheduleRow, delivery: Delivery, now_ms: int) -> bool:
    if delivery.in_flight:
        return stored.owner is not None
    return (
        (stored.due_at == expected.due_at or max(stored.due_at, expected.due_at) <= now_ms)
        and (stored.partition_key, stored.expires_at) == (expected.partition_key, expected.expires_at)
        and (stored.ordering_group, stored.sequence) == (expected.ordering_group, expected.sequence)
    )


def _restore_rows(first_positions: list[int], lease_ms: int, unit_of_work: UnitOfWork) -> int:
    store, write_set, now_ms = unit_of_work.store, unit_of_work.write_set, unit_of_work.now_ms
    deliveries = unit_of_work.load_deliveries_at(first_positions)
    in_flight_positions = {delivery.first_position for delivery in deliveries if delivery.in_flight}
    expected_rows = find_incorrect_rows(store, first_positions, deliveries, now_ms)
    write_set.schedule_deletes += expected_rows
    write_set.changed_groups |= store.schedule.get_ordering_groups(expected_rows)
    for row in filter(None, expected_rows.values()):
        if row.first_position in in_flight_positions:
            # Its worker may be alive, and then takes the lease at its next renewal.
            row = row._replace(ready=False, wake_at=now_ms + lease_ms, owner=UNKNOWN_OWNER)
        write_set.schedule_inserts.append(row)
        if row.ordering_group:
            write_set.changed_groups.add(row.ordering_group)
            if row.started:
                write_set.group_head_resets.append(row.ordering_group)
    return len(expected_rows)
