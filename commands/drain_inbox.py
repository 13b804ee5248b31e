"""Moves notifications from the inbox (the transactional outbox) to the log. A rejected row stays, with its reason."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from pydantic import ConfigDict, TypeAdapter
from pydantic_core import from_json, to_json

from sendbook.commands.channel_policy import ChannelPolicies, UnknownChannel
from sendbook.commands.send import Intent, Routing, prepare_intent, record_intents, route_notification
from sendbook.commands.send_many import pop_batch
from sendbook.commands.unit_of_work import PendingCommit, UnitOfWork
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.attachment import decode_json_attachments
from sendbook.ledger.domain.errors import Conflict, InvalidInput
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.retry import RetryProfile
from sendbook.ledger.store.inbox import InboxRow
from sendbook.ledger.store.moved_flag import LedgerMoved
from sendbook.ledger.store.store import Store

# The fields of `Routing` as a plain tuple, because pydantic would also accept a JSON object for a NamedTuple.
# A row that format 1 wrote has no medium.
_ROUTING_ADAPTER = TypeAdapter(
    list[
        tuple[str, str | None, str | None, RetryProfile, Medium | None]
        | tuple[str, str | None, str | None, RetryProfile]
    ],
    config=ConfigDict(defer_build=True),
)


class RejectedInboxRow(NamedTuple):
    """An inbox row that could not be recorded. `notification` is its original text."""

    id: int
    notification: str
    reason: str


def to_inbox_values(intent: Intent) -> tuple[str, str]:
    """Return the columns `notification` and `routing`. A row with routing can be moved without channel settings."""
    return intent.notification.model_dump_json(exclude_defaults=True), to_json(intent.routing).decode()


def drain_inbox(
    store: Store,
    policies: ChannelPolicies,
    served_elsewhere: Collection[str] | None,
    recorded_positions: set[int] | None = None,
) -> int:
    """Return the number of rows that were moved or rejected.

    A row for an unknown channel stays pending if the channel is in `served_elsewhere`, or if that is None (unknown).
    The positions of the events that this call appends are added to `recorded_positions`.
    """
    handled_count = 0
    for rows in store.inbox.iter_pages():
        intents, rejection_reasons = [], {}
        for row in rows:
            try:
                intent = _parse_row(store, policies, row)
                intent.restored_since_ms = row.restored_since_ms
                intents.append((row.id, intent))
            except UnknownChannel as error:
                if served_elsewhere is not None and error.channel not in served_elsewhere:
                    rejection_reasons[row.id] = str(error)
            except InvalidInput as error:
                rejection_reasons[row.id] = str(error)
        page_count, remaining_intents = len(intents) + len(rejection_reasons), iter(intents)
        try:
            while batch := pop_batch(remaining_intents):
                pending_commit = PendingCommit(store, partial(_move_rows, batch))
                rejection_reasons |= pending_commit.commit()
                unit_of_work = pending_commit.unit_of_work
                if recorded_positions is not None and (result := unit_of_work.write_set.result):
                    recorded_positions.update(result.resolve_position(e.position) for e in unit_of_work.pending_events)
        except LedgerMoved:
            break  # The rows stay pending, and queries on the moved ledger still work.
        store.inbox.reject_rows(rejection_reasons)
        handled_count += page_count
    return handled_count


def _parse_row(store: Store, policies: ChannelPolicies, row: InboxRow) -> Intent:
    try:
        fields = from_json(row.notification, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidInput(f"not valid JSON: {error}.") from None
    notification = Notification.parse(decode_json_attachments(fields))
    if row.routing is None:
        return prepare_intent(notification, route_notification(notification, policies), store.id_factory)
    try:
        routing = [Routing(*fields) for fields in _ROUTING_ADAPTER.validate_json(row.routing)]
    except ValueError:
        routing = []
    targets = notification.targets or (notification,)
    if [entry.channel for entry in routing] != [target.channel for target in targets]:
        raise InvalidInput("routing: does not match the notification's targets. Leave that column NULL.")
    return prepare_intent(notification, routing, store.id_factory)


def _move_rows(intents: dict[int, Intent], unit_of_work: UnitOfWork) -> dict[int, str]:
    """Record `intents` and delete their rows atomically. Return the error text by ID of each row that conflicts."""
    if unit_of_work.is_conflict_retry:
        intents = {id: intents[id] for id in unit_of_work.store.inbox.filter_pending(intents)}
    results = dict(zip(intents, record_intents(unit_of_work, list(intents.values())), strict=True))
    unit_of_work.write_set.inbox_deletes += [id for id, result in results.items() if not isinstance(result, Conflict)]
    return {id: str(result) for id, result in results.items() if isinstance(result, Conflict)}
