"""Exports all that the ledger stores about one data subject, for an access request."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel

from sendbook.ledger.domain.data_subject import DataSubject
from sendbook.ledger.domain.notification import Attachment
from sendbook.ledger.store.store import Store
from sendbook.projections.queries import subject_search
from sendbook.projections.queries.history import HistoryLine, build_history
from sendbook.projections.queries.status import DeliveryStatus, build_statuses
from sendbook.projections.queries.suppressions import Suppression, find_suppressions
from sendbook.projections.queries.unmatched_receipts import UnmatchedReceipt


class MessageContent(BaseModel, defer_build=True, from_attributes=True):
    subject: str | None
    body: str | None
    html: str | None
    data: Any
    attachments: tuple[Attachment, ...]


class PersonRecord(BaseModel, defer_build=True):
    """A delivery has `delivery`, `history` and `message`. Each other type has one field, and the rest are None."""

    type: Literal["delivery", "suppression", "unmatched-receipt", "inbox-row"]
    delivery: DeliveryStatus | None = None
    history: list[HistoryLine] | None = None
    message: MessageContent | None = None
    suppression: Suppression | None = None
    receipt: UnmatchedReceipt | None = None
    notification: dict[str, Any] | None = None


def iter_subject_records(store: Store, subject: DataSubject) -> Iterator[PersonRecord]:
    """Yield the records of `subject`, without the other targets of a notification. Requires up-to-date views."""
    for match in subject_search.iter_subject_inbox_rows(store, subject):
        if match.subject_targets:
            fields = {name: value for name, value in match.fields.items() if name not in ("channel", "to")}
            yield PersonRecord(type="inbox-row", notification=fields | {"targets": match.subject_targets})
    for delivery in subject_search.iter_addressed_deliveries(store, subject):
        now_ms = store.database.get_time_ms()
        [status] = build_statuses(store, [delivery], now_ms)
        records = subject_search.load_all_personal_data(store, [delivery])[delivery.first_position]
        addresses = [record["to"] for record in records if "to" in record]
        # A retry may have corrected the address from, or to, that of another person.
        history = build_history(store, [delivery], now_ms, masked=not all(map(subject.has_address, addresses)))
        if not subject.has_address(status.to):
            status = status.model_copy(update={"to": next(filter(subject.has_address, addresses), None)})
        if message := store.content.load_message(delivery):
            content = MessageContent.model_validate(message)
            yield PersonRecord(type="delivery", delivery=status, history=history, message=content)
    for suppression in reversed(find_suppressions(store, subject.addresses)):
        if subject.includes_tenant(suppression.tenant):
            yield PersonRecord(type="suppression", suppression=suppression)
    for receipt in subject_search.iter_subject_receipts(store, subject):
        yield PersonRecord(type="unmatched-receipt", receipt=receipt)
