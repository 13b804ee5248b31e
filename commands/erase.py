"""Erases a data subject. Each step is idempotent and commits separately, so a rerun completes an interrupted one."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import batched
from operator import attrgetter

from pydantic import BaseModel
from pydantic_core import to_json

from sendbook.commands.address_history import has_corrected_address
from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.erase_content import (
    SiblingDeliveries,
    erase_addresses,
    erase_deliveries,
    erase_receipts,
    iter_delivery_batches,
    load_sibling_deliveries,
)
from sendbook.commands.preview_position import PreviewBound
from sendbook.commands.receipts import match_pending_receipts
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS, UnitOfWork, run_command
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.content import PersonalData
from sendbook.ledger.domain.data_subject import DataSubject
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.lifecycle import CLOSED
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.store.moved_flag import require_unmoved_ledger
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries import subject_search

SCRUB_TIMEOUT_SECONDS = 5.0


class Erasure(BaseModel, defer_build=True):
    """What an erasure did, or with `preview` would do. It contains no address. The ledger does not store `reason`.

    `deliveries` counts all that were erased. Of those, `cancelled` were still open, `may_still_arrive` had been handed
    off, and `to_others` had another address. `still_named_in` lists the deliveries to others that mention the person
    and were kept, and `inbox_rows_kept` counts such rows. If `mentions_searched` is False, other notifications were
    searched only for a whole key or ref that equals an address, so `still_named_in` may be incomplete.

    `position` is the log position that a preview covers, and `recorded_after_preview` counts the deliveries and
    receipts that were kept because they are newer. `files_scrubbed` is False if a reader kept SQLite from clearing its
    write-ahead log, and None on PostgreSQL.
    """

    at: datetime
    actor: str
    reason: str | None
    tenant: str | None
    preview: bool
    deliveries: int = 0
    cancelled: int = 0
    may_still_arrive: int = 0
    to_others: int = 0
    shared_messages_kept: int = 0
    still_named_in: list[str] = []
    mentions_searched: bool = False
    inbox_rows: int = 0
    inbox_rows_kept: int = 0
    unmatched_receipts: int = 0
    suppressions_kept: int = 0
    files_scrubbed: bool | None = None
    position: int = 0
    recorded_after_preview: int = 0


@dataclass
class SubjectEraser:
    """One erasure. `include_mentions` extends it to all deliveries to others that mention `subject`."""

    store: Store
    view_runner: ViewRunner
    subject: DataSubject
    audit_info: AuditInfo
    include_mentions: bool
    preview: bool
    bound: PreviewBound
    _counts: Counter[str] = field(default_factory=Counter)
    # The IDs of deliveries. A preview erases nothing, so its later steps find the selected ones again.
    _selected_ids: set[bytes] = field(default_factory=set)
    _mentioning_ids: set[bytes] = field(default_factory=set)
    _newer_ids: set[bytes] = field(default_factory=set)

    def erase_subject(self) -> Erasure:
        store, subject = self.store, self.subject
        require_unmoved_ledger(store.database)
        position = min(self.bound.position, store.recorder.get_head_position())
        self._erase_inbox_rows()
        # Before the deliveries, so that a concurrent receipt is stored without the address.
        self._run_step(self._erase_recipients)
        self.view_runner.advance_to_head()
        while not self.preview and match_pending_receipts(store):
            self.view_runner.advance_to_head()
        addressed = subject_search.iter_addressed_deliveries(store, subject)
        self._erase_in_batches(self._skip_newer(addressed, attrgetter("address_position")), are_addressed=True)
        self._process_mentions()
        self._erase_unmatched_receipts()
        self._counts["recorded_after_preview"] += len(self._newer_ids - self._selected_ids)
        # Repeated, since the result of a concurrent attempt may have suppressed the address.
        self._counts["suppressions_kept"] = self._run_step(self._erase_recipients)
        self.view_runner.advance_to_head()
        return Erasure(
            at=to_datetime(store.database.get_time_ms()),
            actor=self.audit_info.actor,
            reason=self.audit_info.reason,
            tenant=subject.tenant,
            preview=self.preview,
            position=position,
            still_named_in=sorted(id.hex() for id in self._mentioning_ids - self._selected_ids - self._newer_ids),
            mentions_searched=self.include_mentions,
            files_scrubbed=self._scrub_files(),
            **self._counts,
        )

    @property
    def _erasure_event(self) -> ev.ContentErased:
        return ev.ContentErased(actor=self.audit_info.actor)

    @property
    def _tenant_erasure_event(self) -> ev.ContentErased:
        return ev.ContentErased(actor=self.audit_info.actor, tenant=self.subject.tenant)

    def _run_step[T](self, decide: Callable[[UnitOfWork], T]) -> T:
        """Return the result of `decide`, and commit it unless this is a preview."""
        return decide(UnitOfWork(self.store)) if self.preview else run_command(self.store, decide)

    def _erase_inbox_rows(self) -> None:
        """Delete the subject's rows. Reinsert a pending row that has other targets, under a new ID."""
        for row, fields, _, other_targets in subject_search.iter_subject_inbox_rows(self.store, self.subject):
            self._counts["inbox_rows"] += 1
            if self.preview:
                continue
            is_shared = other_targets and row.rejection_reason is None and "to" not in fields
            replacement = to_json(fields | {"targets": other_targets}).decode() if is_shared else None
            self.store.inbox.delete_row(row.id, replacement)
        for row in subject_search.iter_mentioning_inbox_rows(self.store, self.subject):
            self._counts["inbox_rows" if self.include_mentions else "inbox_rows_kept"] += 1
            if self.include_mentions and not self.preview:
                self.store.inbox.delete_row(row.id, None)

    def _skip_newer(
        self, deliveries: Iterable[Delivery], get_position: Callable[[Delivery], int]
    ) -> Iterator[Delivery]:
        """Yield the `deliveries` that the preview counted, and remember the others for the report."""
        for delivery in deliveries:
            if self.bound.contains_position(get_position(delivery)):
                yield delivery
            else:
                self._newer_ids.add(delivery.id)

    def _process_mentions(self) -> None:
        """Erase the deliveries to others that mention the subject, or only report them: they are others' messages."""
        store, subject, bound = self.store, self.subject, self.bound
        if not self.include_mentions:
            self._mentioning_ids.update(d.id for d in subject_search.iter_referencing_deliveries(store, subject))
            return
        previewed = subject_search.iter_mentioning_deliveries(store, subject, 0, bound.position)
        self._erase_in_batches(previewed, are_addressed=False)
        for delivery in subject_search.iter_mentioning_deliveries(store, subject, bound.position, MAX_POSITION):
            if delivery.first_position in bound.drained:
                self._erase_in_batches([delivery], are_addressed=False)
            else:
                self._newer_ids.add(delivery.id)

    def _erase_recipients(self, unit_of_work: UnitOfWork) -> int:
        """Erase the content of the subject's suppressions. Return their count; they stay in force."""
        addresses = self.subject.addresses
        recipients = erase_addresses(unit_of_work, addresses, self._tenant_erasure_event, even_if_unknown=True)
        return sum(
            self.subject.includes_tenant(suppression.scope.tenant)
            for recipient in recipients
            for suppression in recipient.suppressions
        )

    def _erase_unmatched_receipts(self) -> None:
        all_positions = [receipt.position for receipt in subject_search.iter_subject_receipts(self.store, self.subject)]
        previewed_positions = list(filter(self.bound.contains_position, all_positions))
        self._counts["recorded_after_preview"] += len(all_positions) - len(previewed_positions)
        for positions in batched(previewed_positions, MAX_BATCH_ITEMS, strict=False):
            stream_ids = {row.stream_id for row in self.store.recorder.select_streams_at(positions)}
            decide = partial(erase_receipts, stream_ids=stream_ids, event=self._erasure_event)
            self._counts["unmatched_receipts"] += self._run_step(decide)

    def _erase_in_batches(self, deliveries: Iterable[Delivery], *, are_addressed: bool) -> None:
        """Erase `deliveries`, which are addressed to the subject if `are_addressed`, and otherwise mention it."""
        for batch in iter_delivery_batches(deliveries):
            addressed_ids = {delivery.id for delivery in batch} if are_addressed else set()
            counts, selected, retained = self._run_step(partial(self._erase_batch, batch, addressed_ids))
            self._counts += counts
            self._selected_ids.update(delivery.id for delivery in selected)
            self._mentioning_ids.update(delivery.id for delivery in retained)

    def _erase_batch(
        self, batch: list[Delivery], addressed_ids: set[bytes], unit_of_work: UnitOfWork
    ) -> tuple[Counter[str], list[Delivery], list[Delivery]]:
        """Return the counts for the `Erasure`, the erased deliveries, and the retained mentioning ones."""
        sibling_groups = load_sibling_deliveries(unit_of_work, batch)
        redirected_ids = self._find_redirected(unit_of_work.load_aggregates(Delivery, addressed_ids).values())
        own_ids = addressed_ids - redirected_ids
        selected, retained, counts = [], [], Counter[str]()
        for siblings in sibling_groups:
            selected_siblings, retained_siblings = self._select_siblings(siblings, own_ids, redirected_ids)
            selected += selected_siblings
            retained += retained_siblings
            unerased_count = len(self._list_unerased(siblings))
            counts["shared_messages_kept"] += 0 < len(selected_siblings) < unerased_count
        for delivery in selected:
            may_arrive = delivery.may_have_arrived and delivery.is_scheduled
            is_to_other = delivery.id not in own_ids
            counts.update(deliveries=1, to_others=int(is_to_other), may_still_arrive=int(may_arrive))
            if delivery.phase is not CLOSED:
                counts["cancelled"] += 1
                event = ev.Cancelled(actor=self.audit_info.actor, cause="erased", may_still_arrive=may_arrive)
                unit_of_work.append_event(delivery, event)
        self._erase_former_addresses(unit_of_work, [delivery for delivery in selected if delivery.id in addressed_ids])
        erase_deliveries(unit_of_work, sibling_groups, selected, self._erasure_event)
        return counts, selected, retained

    def _list_unerased(self, deliveries: Iterable[Delivery]) -> list[Delivery]:
        return [delivery for delivery in deliveries if not delivery.erased and delivery.id not in self._selected_ids]

    def _find_redirected(self, deliveries: Iterable[Delivery]) -> set[bytes]:
        """Return the IDs of the `deliveries` that a retry has corrected to an address that is not the subject's."""
        corrected = list(filter(has_corrected_address, deliveries))
        data_by_id = self.store.content.load_personal_data(corrected)
        return {id for id, data in data_by_id.items() if not self.subject.has_address(data.get("to"))}

    def _filter_closed(self, deliveries: Iterable[Delivery]) -> set[Delivery]:
        """Return the `deliveries` that are closed, and were so in the preview."""
        closed = {delivery for delivery in deliveries if delivery.phase is CLOSED}
        previewed = self.store.repository.get_deliveries((delivery.id for delivery in closed), self.bound.position)
        return {delivery for delivery in closed if delivery.id in previewed and previewed[delivery.id].phase is CLOSED}

    def _erase_former_addresses(self, unit_of_work: UnitOfWork, deliveries: list[Delivery]) -> None:
        """Erase every address of a corrected delivery. A mistyped one has usually bounced, and is in a suppression."""
        corrected = list(filter(has_corrected_address, deliveries))
        addresses = sorted(set(_list_addresses(subject_search.load_all_personal_data(self.store, corrected).values())))
        erase_addresses(unit_of_work, addresses, self._tenant_erasure_event, even_if_unknown=False)

    def _select_siblings(
        self, siblings: SiblingDeliveries, own_ids: set[bytes], redirected_ids: set[bytes]
    ) -> tuple[list[Delivery], list[Delivery]]:
        """Return the siblings to erase, and those that mention the subject but are still open for someone else."""
        unerased = self._list_unerased(siblings)
        to_others = [delivery for delivery in unerased if delivery.id not in own_ids]
        mentioning = set(self._filter_mentioning(to_others, message_position=siblings[0].first_position))
        mentioning.update(delivery for delivery in to_others if delivery.id in redirected_ids)
        selected = {delivery for delivery in unerased if delivery.id in own_ids}
        if mentioning:
            selected |= mentioning if self.include_mentions else self._filter_closed(mentioning)
        # Unused fallback targets exist only to replace the selected ones, and would retain the message needlessly.
        if selected and all(delivery.can_open for delivery in unerased if delivery not in selected):
            return unerased, []
        return [delivery for delivery in unerased if delivery in selected], list(mentioning - selected)

    def _filter_mentioning(self, deliveries: list[Delivery], message_position: int) -> list[Delivery]:
        """Return the `deliveries` whose shared message, key, reference or provider message mentions the subject."""
        if not deliveries:
            return []
        subject = self.subject
        data_by_position = subject_search.load_all_personal_data(self.store, deliveries)
        addresses = _list_addresses(data_by_position.values())
        message_text = subject_search.decode_blob(self.store.content.select_message_blob(message_position))
        if subject.is_mentioned_in(message_text, [to for to in addresses if not subject.has_address(to)]):
            return deliveries
        return [
            delivery
            for delivery in deliveries
            if subject_search.is_mentioned_in_personal_data(subject, data_by_position[delivery.first_position])
        ]

    def _scrub_files(self) -> bool | None:
        return None if self.preview else self.store.database.scrub_files(SCRUB_TIMEOUT_SECONDS, rewrite_inbox=True)


def _list_addresses(data_of_deliveries: Iterable[Iterable[PersonalData]]) -> list[str]:
    return [data["to"] for delivery_data in data_of_deliveries for data in delivery_data if "to" in data]
