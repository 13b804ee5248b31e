"""Verifies that each salted blob matches its event's digest, and is absent exactly if the log records its erasure."""

from contextlib import suppress

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.content import compute_content_digest
from sendbook.ledger.domain.errors import StoreError
from sendbook.ledger.domain.identity import get_delivery_id
from sendbook.ledger.domain.notification import MAX_TARGETS
from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.proofs.report import Verification
from sendbook.ledger.store.integrity import count_erased_streams, find_content_after, select_erasures
from sendbook.ledger.store.snapshot import iter_content_pages
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.event_batch import EventBatch


def check_content(batch: EventBatch, report: Verification) -> None:
    """Report the missing, modified and unexpected content in the position range of `batch`."""
    events, undecodable_positions = _decode_events(batch)
    personal_data_digests, message_digests = _hash_stored_content(batch)
    events_with_content = [recorded for recorded in events if recorded.event.digest]
    erased_positions = _find_erased_positions(batch.store, events_with_content)
    for recorded in events_with_content:
        position, event = recorded.position, recorded.event
        is_erased = position in erased_positions
        expected_digest = None if is_erased else event.digest
        _compare_digests("content", position, personal_data_digests.pop(position, None), expected_digest, report)
        if isinstance(event, ev.IntentRecorded) and not event.index:
            # All targets share the first one's message, which is erased with the last of them.
            is_erased = is_erased and _has_only_erased_siblings(batch.store, recorded.stream_id, event.targets)
            expected_digest = None if is_erased else event.message_digest
            _compare_digests("message", position, message_digests.pop(position, None), expected_digest, report)
    for position in sorted({*personal_data_digests, *message_digests} - undecodable_positions):
        text = f"Content is stored for event {position}, which was recorded without it."
        report.add_problem("content", position, text)


def check_content_past_head(store: Store, head: int, report: Verification) -> None:
    position = find_content_after(store.database, head)
    if position is not None:
        report.add_problem("content", position, f"Content is stored for event {position}, and the log ends at {head}.")


def _decode_events(batch: EventBatch) -> tuple[list[RecordedEvent], set[int]]:
    """Return the decodable events, and the positions of the others, which the rules check has already reported."""
    events, undecodable_positions = [], set()
    for row in batch.rows:
        try:
            events.append(batch.store.mapper.to_domain_event(row))
        except StoreError:
            undecodable_positions.add(row.position)
    return events, undecodable_positions


def _hash_stored_content(batch: EventBatch) -> tuple[dict[int, bytes], dict[int, bytes]]:
    """Return the digests of the stored personal data and of the stored messages, each by position."""
    personal_data_digests, message_digests = {}, {}
    for rows in iter_content_pages(batch.store.database, batch.previous_position, batch.last_position):
        for position, personal_data, message in rows:
            if personal_data is not None:
                personal_data_digests[position] = compute_content_digest(personal_data)
            if message is not None:
                message_digests[position] = compute_content_digest(message)
    return personal_data_digests, message_digests


def _find_erased_positions(store: Store, events: list[RecordedEvent]) -> set[int]:
    """Return the positions of the `events` that a later erasure in the same stream covers.

    In a recipient's stream, an erasure may cover only one tenant's events.
    """
    last_erasures: dict[tuple[int, str | None], int] = {}
    for row in select_erasures(store.database, {recorded.first_position for recorded in events}):
        with suppress(StoreError, TypeError):
            scope = row.first_position, dict(store.mapper.to_domain_event(row).event)["tenant"]
            last_erasures[scope] = max(row.position, last_erasures.get(scope, 0))
    if not last_erasures:
        return set()
    return {
        recorded.position
        for recorded in events
        for tenant in (None, vars(recorded.event).get("tenant"))
        if last_erasures.get((recorded.first_position, tenant), 0) > recorded.position
    }


def _has_only_erased_siblings(store: Store, first_delivery_id: bytes, target_count: int) -> bool:
    sibling_ids = [get_delivery_id(first_delivery_id, index) for index in range(1, min(target_count, MAX_TARGETS))]
    return count_erased_streams(store.database, sibling_ids) == len(sibling_ids)


def _compare_digests(
    blob_name: str, position: int, actual: bytes | None, expected: bytes | None, report: Verification
) -> None:
    """Report a mismatch. `actual` is None if no blob is stored, and `expected` is None if it was erased."""
    if actual == expected:
        return
    if actual is None:
        description = "is missing, and no erasure accounts for that"
    elif expected is None:
        description = "is still stored, although it was erased"
    else:
        description = "doesn't match its digest"
    report.add_problem("content", position, f"The {blob_name} of event {position} {description}.")
