"""Finds the deliveries, inbox rows and unmatched receipts of a data subject, for an erasure or an export."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import Any, NamedTuple

from pydantic_core import from_json

from sendbook.ledger.domain.content import SALT_BYTES, PersonalData, unpack_personal_data
from sendbook.ledger.domain.data_subject import DataSubject
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.store.backends.base import POSITIONS
from sendbook.ledger.store.inbox import InboxRow
from sendbook.ledger.store.snapshot import iter_content_pages
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.search import SearchQuery, iter_matching_positions
from sendbook.projections.queries.search_plan import PAGE_SIZE
from sendbook.projections.queries.unmatched_receipts import UnmatchedReceipt, iter_unmatched_receipts

# One of these that equals an address counts as a mention, even if the address is too short to search for in text.
_IDENTIFIER_FIELDS = ("key", "ref", "ordering_key")


class InboxMatch(NamedTuple):
    """An inbox row with its targets partitioned by subject. `fields` is empty if the row is not a JSON object."""

    row: InboxRow
    fields: dict[str, Any]
    subject_targets: list[dict[str, Any]]
    other_targets: list[dict[str, Any]]


def iter_addressed_deliveries(store: Store, subject: DataSubject) -> Iterator[Delivery]:
    """Return the deliveries that have or had an address of `subject`, oldest first. Requires up-to-date views."""
    query = SearchQuery(tenant=subject.tenant).with_addresses(subject.addresses)
    return _load_deliveries(store, iter_matching_positions(store, query))


def iter_mentioning_deliveries(store: Store, subject: DataSubject, after: int, until: int) -> Iterator[Delivery]:
    """Return the deliveries to any recipient whose content may mention `subject`, by a scan of a range of positions."""
    position_pages = (
        [
            row.position
            for row in rows
            if _is_mentioned_in_blob(subject, row.personal_data) or subject.is_mentioned_in(decode_blob(row.message))
        ]
        for rows in iter_content_pages(store.database, after, until)
    )
    return _iter_deliveries_with_events(store, subject, position_pages)


def iter_referencing_deliveries(store: Store, subject: DataSubject) -> Iterator[Delivery]:
    """Return the unerased deliveries whose whole key or ref is an address of `subject`. Requires up-to-date views."""
    query = SearchQuery(tenant=subject.tenant)
    first_positions = {
        first_position
        for field in ("key", "ref")
        for spelling in subject.spellings
        for first_position in iter_matching_positions(store, query.model_copy(update={field: spelling}))
    }
    # A key with no tenant determines the delivery's ID, which an erasure does not change.
    return (delivery for delivery in _load_deliveries(store, iter(sorted(first_positions))) if not delivery.erased)


def _is_mentioned_in_blob(subject: DataSubject, salted_blob: bytes | None) -> bool:
    if salted_blob is None or not subject.may_occur_in(decode_blob(salted_blob)):
        return False
    return is_mentioned_in_personal_data(subject, [unpack_personal_data(salted_blob)])


def _load_deliveries(store: Store, first_positions: Iterator[int]) -> Iterator[Delivery]:
    for page in batched(first_positions, PAGE_SIZE, strict=False):
        yield from store.repository.get_deliveries_at(page).values()


def _iter_deliveries_with_events(
    store: Store, subject: DataSubject, position_pages: Iterable[list[int]]
) -> Iterator[Delivery]:
    """Yield each delivery of the subject's tenant that has an event at one of the positions, without duplicates."""
    sql = "SELECT first_position FROM sendbook_log WHERE position IN (SELECT position FROM input_rows)"
    seen_positions: set[int] = set()
    for positions in filter(None, position_pages):
        rows = store.database.fetch_bulk(POSITIONS, [(position,) for position in positions], sql)
        first_positions = {first_position for (first_position,) in rows}
        deliveries = _load_deliveries(store, iter(sorted(first_positions - seen_positions)))
        yield from (delivery for delivery in deliveries if subject.includes_tenant(delivery.intent.tenant))
        seen_positions |= first_positions


def decode_blob(salted_blob: bytes | None) -> str:
    """Return the text after the salt, or "" for None."""
    return (salted_blob or b"")[SALT_BYTES:].decode()


def load_all_personal_data(store: Store, deliveries: Iterable[Delivery]) -> dict[int, list[PersonalData]]:
    """Return the personal data of every event that has not been erased, by the first position of its delivery."""
    log_rows = store.recorder.select_streams_at(delivery.first_position for delivery in deliveries)
    first_position_by_position = {row.position: row.first_position for row in log_rows}
    records_by_delivery = defaultdict(list)
    for position, personal_data in store.content.load_personal_data_at(first_position_by_position).items():
        records_by_delivery[first_position_by_position[position]].append(personal_data)
    return records_by_delivery


def is_mentioned_in_personal_data(subject: DataSubject, records: Iterable[PersonalData]) -> bool:
    records = list(records)
    text = "\n".join(str(value) for record in records for value in record.values())
    other_addresses = [record["to"] for record in records if "to" in record and not subject.has_address(record["to"])]
    return subject.is_mentioned_in(text, other_addresses) or any(_has_identifier(subject, record) for record in records)


def _has_identifier(subject: DataSubject, fields: Mapping[str, object]) -> bool:
    return any(subject.has_address(fields.get(name)) for name in _IDENTIFIER_FIELDS)


def iter_subject_receipts(store: Store, subject: DataSubject) -> Iterator[UnmatchedReceipt]:
    """Scan all unmatched receipts, because an unreadable one has the address only in its `detail`.

    A receipt's `id` can be an idempotency key that contains the address.
    """
    for receipt in iter_unmatched_receipts(store):
        text = f"{receipt.id or ''}\n{receipt.detail or ''}"
        has_address = subject.has_address(receipt.to) or subject.has_address(receipt.id)
        if subject.includes_tenant(receipt.tenant) and (
            has_address or subject.is_mentioned_in(text, filter(None, [receipt.to]))
        ):
            yield receipt


def iter_subject_inbox_rows(store: Store, subject: DataSubject) -> Iterator[InboxMatch]:
    """Yield the inbox rows that are addressed to `subject`, and the rejected rows that mention it."""
    for is_rejected in (False, True):
        for rows in store.inbox.iter_pages(rejected=is_rejected):
            for row in rows:
                match = _parse_inbox_row(row, subject)
                is_mentioned = is_rejected and _is_mentioned_in_inbox_row(subject, match)
                if subject.includes_tenant(match.fields.get("tenant")) and (match.subject_targets or is_mentioned):
                    yield match


def iter_mentioning_inbox_rows(store: Store, subject: DataSubject) -> Iterator[InboxRow]:
    """Yield the pending inbox rows that mention `subject`, and are addressed only to others."""
    for rows in store.inbox.iter_pages(rejected=False):
        for row in rows:
            match = _parse_inbox_row(row, subject)
            is_to_others = subject.includes_tenant(match.fields.get("tenant")) and not match.subject_targets
            if is_to_others and _is_mentioned_in_inbox_row(subject, match):
                yield row


def _is_mentioned_in_inbox_row(subject: DataSubject, match: InboxMatch) -> bool:
    other_addresses = [target["to"] for target in match.other_targets if isinstance(target.get("to"), str)]
    # `routing` has the normalized addresses, which may differ from those that the caller wrote.
    text = f"{match.row.notification} {match.row.routing!r}"
    return subject.is_mentioned_in(text, other_addresses) or _has_identifier(subject, match.fields)


def _parse_inbox_row(row: InboxRow, subject: DataSubject) -> InboxMatch:
    """Accept any content, because applications insert inbox rows with their own SQL."""
    try:
        notification = from_json(row.notification)
    except ValueError:
        notification = None
    fields = notification if isinstance(notification, dict) else {}
    raw_targets = fields["targets"] if isinstance(fields.get("targets"), list) else []
    targets = [target for target in raw_targets if isinstance(target, dict)]
    if "to" in fields:
        targets.append({"channel": fields.get("channel"), "to": fields["to"]})
    subject_targets = [target for target in targets if subject.has_address(target.get("to"))]
    return InboxMatch(row, fields, subject_targets, [target for target in targets if target not in subject_targets])
