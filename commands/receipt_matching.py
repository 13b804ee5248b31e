"""Finds the delivery that each receipt refers to. An ambiguous receipt matches none."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from typing import NamedTuple

from sendbook.commands.address_history import has_corrected_address, is_same_address, load_address_histories
from sendbook.commands.channel_policy import ChannelPolicy
from sendbook.commands.suppress import get_channel_traits
from sendbook.ledger.domain.addresses import Medium, normalize_address
from sendbook.ledger.domain.attempts import MAX_PROVIDER_ID_CHARS
from sendbook.ledger.domain.bounce_key import is_valid_bounce_tag, may_have_revealed_key
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.identity import IdFactory, get_delivery_id, get_notification_id, parse_id
from sendbook.ledger.domain.outcome import clean_text
from sendbook.ledger.domain.receipt import Receipt
from sendbook.ledger.domain.receipt_rules import can_match_delivery
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.lookup import find_by_provider_id

# The first batch usually decides, and a notification can have 1,000 targets.
_SIBLING_BATCH_SIZE = 20


class ReceiptMatch(NamedTuple):
    """`generation` is None if the receipt does not identify a copy of the delivery."""

    delivery: Delivery
    generation: int | None


class _Reference(NamedTuple):
    """One interpretation of `Receipt.id`. `id` is that of a delivery or of a notification."""

    id: bytes
    generation: int | None


def get_provider_id(receipt: Receipt) -> str | None:
    return clean_text(receipt.provider_id, MAX_PROVIDER_ID_CHARS)


def find_deliveries(
    store: Store,
    policies: Mapping[str, ChannelPolicy],
    view_runner: ViewRunner,
    receipts: Sequence[Receipt],
    identities: Sequence[bytes],
) -> list[ReceiptMatch | None]:
    """Return a match or None for each receipt. Its `id` is tried first, and then its `provider_id`.

    `identities` has the identity of each receipt.
    """
    reference_lists = [_list_references(store.id_factory, receipt) for receipt in receipts]
    deliveries = store.repository.get_deliveries(
        _to_delivery_id(reference.id) for references in reference_lists for reference in references
    )
    matches = [
        _match_bounce_mail(store, policies, receipt, identity, deliveries)
        if receipt.is_bounce_mail
        else _match_references(store, receipt, references, deliveries)
        for receipt, identity, references in zip(receipts, identities, reference_lists, strict=True)
    ]
    unresolved_provider_ids = {
        index: provider_id
        for index, receipt in enumerate(receipts)
        if not matches[index] and (provider_id := get_provider_id(receipt))
    }
    if unresolved_provider_ids:
        # The view is only an index. A receipt that it misses is stored as unmatched, and matched later.
        view_runner.advance_to_head()
        by_provider_id = find_by_provider_id(store, unresolved_provider_ids.values())
        for index, provider_id in unresolved_provider_ids.items():
            matches[index] = _match_provider_id(store, receipts[index], by_provider_id.get(provider_id, []))
    return matches


def _list_references(id_factory: IdFactory, receipt: Receipt) -> list[_Reference]:
    """Interpret `receipt.id` as an ID or handoff key, and then as an idempotency key."""
    if not receipt.id:
        return []
    by_key = _Reference(id_factory.compute_notification_id(receipt.tenant, receipt.id), None)
    parsed_id = parse_id(receipt.id)
    return [_Reference(*parsed_id), by_key] if parsed_id else [by_key]


def _to_delivery_id(id: bytes) -> bytes:
    """Return a delivery ID unchanged, and map a notification ID to its first delivery."""
    return get_delivery_id(id, 0) if id == get_notification_id(id) else id


def _is_valid_match(receipt: Receipt, match: ReceiptMatch) -> bool:
    """A provider may report only on deliveries of its own channel and tenant."""
    intent = match.delivery.intent
    is_in_scope = receipt.tenant in (None, intent.tenant) and receipt.channel in (None, intent.channel)
    return is_in_scope and can_match_delivery(match.delivery, receipt.kind, match.generation)


def _match_references(
    store: Store, receipt: Receipt, references: list[_Reference], deliveries: Mapping[bytes, Delivery]
) -> ReceiptMatch | None:
    for candidate in _iter_candidates(store, receipt, references, deliveries):
        if _is_valid_match(receipt, candidate):
            return _select_generation_by_address(store, receipt, candidate)
    return None


def _select_generation_by_address(store: Store, receipt: Receipt, match: ReceiptMatch) -> ReceiptMatch:
    """Return the generation that was sent to `receipt.to`, if neither a suffix nor a provider ID names one."""
    delivery, generation = match
    is_undetermined = generation in (None, 1) and delivery.generation > 1 and not _has_provider_id(delivery, receipt)
    if not (receipt.to and is_undetermined and has_corrected_address(delivery)):
        return match
    generations = [
        number
        for number, to in load_address_histories(store, [delivery])[delivery.id].items()
        if is_same_address(to, receipt.to) and can_match_delivery(delivery, receipt.kind, number)
    ]
    return ReceiptMatch(delivery, generations[-1]) if generations and generation not in generations else match


def _match_provider_id(store: Store, receipt: Receipt, deliveries: list[Delivery]) -> ReceiptMatch | None:
    """Return the newest of `deliveries`, or None if they have several tenants or recipients that `to` cannot separate.

    Providers reuse IDs, and a webhook's receiver chooses its own. The view of unmatched receipts has this rule in SQL.
    """
    candidates = [delivery for delivery in deliveries if _is_valid_match(receipt, ReceiptMatch(delivery, None))]
    if len(candidates) > 1:
        addresses = {id: data.get("to", "") for id, data in store.content.load_personal_data(candidates).items()}
        candidates = [d for d in candidates if is_same_address(addresses[d.id], receipt.to)] or candidates
        if len({(delivery.intent.tenant, normalize_address(addresses[delivery.id])) for delivery in candidates}) > 1:
            return None
    return ReceiptMatch(candidates[0], None) if candidates else None


def _match_bounce_mail(
    store: Store,
    policies: Mapping[str, ChannelPolicy],
    receipt: Receipt,
    identity: bytes,
    deliveries: Mapping[bytes, Delivery],
) -> ReceiptMatch | None:
    """Match unsigned mail only by an exact handoff key of an email, and only if the sender cannot have derived it."""
    id, suffix = parse_id(receipt.id or "") or (b"", None)
    if (delivery := deliveries.get(id)) is None:
        return None
    generation = suffix or 1
    match = ReceiptMatch(delivery, generation)
    if identity in delivery.receipts:
        return match  # A mailbox is read repeatedly, and a recorded mail must remain a duplicate.
    if _get_medium(policies, delivery) not in (None, "email") or not _is_valid_match(receipt, match):
        return None
    if receipt.bounce_tag:
        return match if is_valid_bounce_tag(store.id_factory, receipt.id or "", receipt.bounce_tag) else None
    return None if _is_key_derivable(store, policies, delivery, generation) else match


def _is_key_derivable(store: Store, policies: Mapping[str, ChannelPolicy], delivery: Delivery, generation: int) -> bool:
    """Return True if another recipient may have a key from which to derive the handoff key of `generation`."""
    if generation > 1 and has_corrected_address(delivery):
        return True
    sibling_ids = (id for id in delivery.sibling_ids if id != delivery.id)
    return any(
        may_have_revealed_key(sibling, _get_medium(policies, sibling))
        for ids in batched(sibling_ids, _SIBLING_BATCH_SIZE, strict=False)
        for sibling in store.repository.get_deliveries(ids).values()
    )


def _get_medium(policies: Mapping[str, ChannelPolicy], delivery: Delivery) -> Medium | None:
    intent = delivery.intent
    return get_channel_traits(intent.channel, policies.get(intent.channel), intent.medium).medium


def _iter_candidates(
    store: Store, receipt: Receipt, references: list[_Reference], deliveries: Mapping[bytes, Delivery]
) -> Iterator[ReceiptMatch]:
    for id, generation in references:
        if (delivery := deliveries.get(_to_delivery_id(id))) is None:
            continue
        if id == delivery.id:
            # A bare ID is also the handoff key of generation 1, so only a provider ID can refer to a later one.
            yield ReceiptMatch(delivery, generation or (None if _has_provider_id(delivery, receipt) else 1))
        elif target := _find_unique_target(store, receipt, delivery) if delivery.intent.targets > 1 else delivery:
            yield ReceiptMatch(target, generation)


def _has_provider_id(delivery: Delivery, receipt: Receipt) -> bool:
    provider_id = get_provider_id(receipt)
    return provider_id is not None and any(attempt.provider_id == provider_id for attempt in delivery.attempts)


def _find_unique_target(store: Store, receipt: Receipt, first_delivery: Delivery) -> Delivery | None:
    """Return the only attempted sibling that agrees with the receipt's channel, address and provider ID, or None."""
    candidates = [
        delivery
        for delivery in store.repository.get_deliveries(first_delivery.sibling_ids).values()
        if delivery.attempts and receipt.channel in (None, delivery.intent.channel)
    ]
    if receipt.to:
        data_by_id, to = store.content.load_personal_data(candidates), normalize_address(receipt.to)
        candidates = [
            delivery for delivery in candidates if normalize_address(data_by_id[delivery.id].get("to", "")) == to
        ]
    candidates = [delivery for delivery in candidates if _has_provider_id(delivery, receipt)] or candidates
    return candidates[0] if len(candidates) == 1 else None
