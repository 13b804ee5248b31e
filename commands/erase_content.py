"""Removes the content of deliveries, unmatched receipts and suppressions, in the commit that records its erasure."""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby

from sendbook.commands.schedule_changes import load_ordering_groups
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS, UnitOfWork
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.identity import get_notification_id
from sendbook.ledger.domain.recipient import Recipient

# All the deliveries of one notification, in target order. They share one message, which is stored with the first.
type SiblingDeliveries = list[Delivery]


def iter_delivery_batches(deliveries: Iterable[Delivery]) -> Iterator[list[Delivery]]:
    """Split `deliveries` into batches. The size limit counts all siblings, since a command loads them too."""
    batch: list[Delivery] = []
    sibling_count = 0
    for _, siblings in groupby(deliveries, lambda delivery: get_notification_id(delivery.id)):
        batch += siblings
        sibling_count += batch[-1].intent.targets
        if sibling_count >= MAX_BATCH_ITEMS:
            yield batch
            batch, sibling_count = [], 0
    if batch:
        yield batch


def load_sibling_deliveries(unit_of_work: UnitOfWork, deliveries: Iterable[Delivery]) -> list[SiblingDeliveries]:
    """Return one group of siblings for each notification that occurs in `deliveries`."""
    by_notification_id = {get_notification_id(delivery.id): delivery for delivery in deliveries}
    id_groups = [delivery.sibling_ids for delivery in by_notification_id.values()]
    by_id = unit_of_work.load_aggregates(Delivery, [*sibling_ids for sibling_ids in id_groups])
    return [[by_id[id] for id in sibling_ids] for sibling_ids in id_groups]


def erase_deliveries(
    unit_of_work: UnitOfWork,
    sibling_groups: list[SiblingDeliveries],
    deliveries: Collection[Delivery],
    event: ev.ContentErased,
) -> None:
    """Erase `deliveries`, which must be closed. A shared message is removed when the last sibling is erased."""
    store = unit_of_work.store
    ordered_in_flight = [delivery for delivery in deliveries if delivery.in_flight and delivery.intent.ordered]
    groups = load_ordering_groups(store, ordered_in_flight)
    rows = store.recorder.select_streams_at(delivery.first_position for delivery in deliveries)
    data_by_position = store.content.load_personal_data_at(row.position for row in rows)
    for delivery in deliveries:
        update: dict[str, bytes] = {}
        if membership := groups.get(delivery.id):
            update["ordering_group"] = membership.group
        # Only the first target has the fingerprint.
        if fingerprint := data_by_position.get(delivery.first_position, {}).get("fingerprint"):
            update["fingerprint"] = store.id_factory.compute_fingerprint_digest(fingerprint)
        unit_of_work.append_event(delivery, event.model_copy(update=update) if update else event)
    positions = set(data_by_position)
    newly_erased = set(deliveries)
    keeps_message = {}
    for siblings in sibling_groups:
        message_position = siblings[0].first_position
        keeps_message[message_position] = any(not delivery.erased for delivery in siblings)
        # An earlier erasure of the first sibling may have left a row that holds only the message.
        if siblings[0].erased and not newly_erased.isdisjoint(siblings):
            positions.add(message_position)
    for position in sorted(positions):
        unit_of_work.write_set.content_erasures[position] = keeps_message.get(position, False)


def erase_receipts(unit_of_work: UnitOfWork, stream_ids: Collection[bytes], event: ev.ContentErased) -> int:
    """Erase the receipts that are still unmatched, and return their count. Matching moves content to the delivery."""
    streams = unit_of_work.load_aggregates(LastEventAggregate, stream_ids).values()
    unmatched_streams = [stream for stream in streams if isinstance(stream.event, ev.ReceiptUnmatched)]
    for stream in unmatched_streams:
        unit_of_work.write_set.content_erasures[stream.position] = False
        unit_of_work.append_event(stream, event)
    return len(unmatched_streams)


def erase_addresses(
    unit_of_work: UnitOfWork, addresses: Iterable[str], event: ev.ContentErased, *, even_if_unknown: bool
) -> Collection[Recipient]:
    """Erase the content of the suppressions of `addresses`, which stay in force. Return the recipients.

    Tenants share a recipient's stream, so `event.tenant` may restrict the erasure to one. `even_if_unknown` appends
    `event` even if the recipient has no content, so that later receipts are stored without the address.
    """
    store = unit_of_work.store
    recipient_ids = [store.id_factory.compute_recipient_id(to) for to in addresses]
    recipients = unit_of_work.load_aggregates(Recipient, recipient_ids).values()
    for recipient in recipients:
        tenant_by_position = {
            row.position: dict(store.mapper.to_domain_event(row).event).get("tenant")
            for row in store.recorder.select_streams([recipient.id])
        }
        blobs = store.content.select_personal_data_blobs(
            position for position, tenant in tenant_by_position.items() if event.tenant in (None, tenant)
        )
        if blobs or (even_if_unknown and event.tenant not in recipient.erased_tenants):
            unit_of_work.append_event(recipient, event)
            unit_of_work.write_set.content_erasures |= dict.fromkeys(blobs, False)
    return recipients
