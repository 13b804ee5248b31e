"""Derives the schedule changes of an append from the deliveries that it changes."""

from collections.abc import Collection, Mapping
from typing import cast

from sendbook.ledger.domain.content import PersonalData
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.store.ordering import GroupMembership, compute_memberships
from sendbook.ledger.store.schedule import build_schedule_row
from sendbook.ledger.store.store import Store
from sendbook.ledger.store.write_set import WriteSet


def add_schedule_changes(
    store: Store,
    was_scheduled: Mapping[Delivery, bool],
    new_personal_data: Mapping[bytes, PersonalData],
    now_ms: int,
    write_set: WriteSet,
) -> None:
    """Add to `write_set` the insert, update or delete that each delivery in `was_scheduled` needs."""
    new_group_members, existing_group_members = [], []
    for delivery, had_row in was_scheduled.items():
        if delivery.in_flight:
            continue  # Its row holds its lease.
        if had_row:
            if delivery.intent.ordered:
                existing_group_members.append(delivery.first_position)
            if delivery.is_scheduled:
                write_set.schedule_updates.append(build_schedule_row(delivery, now_ms))
            else:
                write_set.schedule_deletes.append(delivery.first_position)
        elif delivery.is_scheduled:
            if delivery.intent.ordered:
                new_group_members.append(delivery)
            else:
                write_set.schedule_inserts.append(build_schedule_row(delivery, now_ms))
    if existing_group_members:
        write_set.changed_groups |= store.schedule.get_ordering_groups(existing_group_members)
    if new_group_members:
        memberships = load_ordering_groups(store, new_group_members, new_personal_data)
        for delivery in new_group_members:
            membership = memberships[delivery.id]
            row = build_schedule_row(delivery, now_ms, *membership)
            if delivery.first_position < 0 and row.due_at == now_ms:
                # Unlike the clock, the recording time never steps back, so it keeps the order of recording.
                row = row._replace(due_at=cast(int, None))
            write_set.schedule_inserts.append(row)
            write_set.changed_groups.add(membership.group)


def load_ordering_groups(
    store: Store, deliveries: Collection[Delivery], new_personal_data: Mapping[bytes, PersonalData] = frozendict()
) -> dict[bytes, GroupMembership]:
    """Return the group of each ordered delivery by its ID. One whose content is missing is omitted."""
    stored = store.content.load_personal_data([d for d in deliveries if d.id not in new_personal_data])
    return compute_memberships(store.id_factory, deliveries, {**stored, **new_personal_data})
