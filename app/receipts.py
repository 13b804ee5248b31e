"""Parses the receipts that a caller passes, and records them in batches."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from itertools import batched

from sendbook.address_normalization import AddressNormalizer
from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.receipt_matching import find_deliveries
from sendbook.commands.receipts import ReceiptResult, record_receipts
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.receipt import Receipt
from sendbook.ledger.domain.receipt_rules import CONSENT_RECEIPT_KINDS
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.lookup import has_channel
lazy from sendbook.keywords import ReceiptLike


def record_raw_receipts(
    store: Store,
    policies: ChannelPolicies,
    view_runner: ViewRunner,
    normalizer: AddressNormalizer,
    raw_receipts: Iterable[ReceiptLike],
) -> list[ReceiptResult]:
    """Return each receipt's result. A malformed one raises InvalidInput if it is the only one."""
    if isinstance(raw_receipts, str | bytes | Mapping | Receipt):
        raise InvalidInput("receipts: must be a list of receipts. `receipt` takes a single one.")

    @cache
    def is_known_channel(channel: str) -> bool:
        # A process that has no channels cannot recognize a mistyped name.
        if not policies or channel in policies:
            return True
        view_runner.advance_to_head()
        return has_channel(store, channel)

    def parse_receipt(raw_receipt: ReceiptLike) -> Receipt:
        receipt = Receipt.parse(raw_receipt)
        # An opt-out covers only its channel, so with a mistyped name it would appear to succeed and stop nothing.
        if receipt.kind in CONSENT_RECEIPT_KINDS and receipt.channel and not is_known_channel(receipt.channel):
            raise policies.build_unknown_channel_error(receipt.channel)
        return _validate_consent_address(store, policies, view_runner, normalizer, receipt)

    results: list[ReceiptResult] = []
    for batch in batched(raw_receipts, MAX_BATCH_ITEMS, strict=False):
        is_only_receipt = len(batch) == 1 and not results
        receipts = map(parse_receipt if is_only_receipt else partial(_parse_leniently, parse_receipt), batch)
        results += record_receipts(store, policies, view_runner, list(map(normalizer.normalize_receipt, receipts)))
    return results


def _validate_consent_address(
    store: Store, policies: ChannelPolicies, view_runner: ViewRunner, normalizer: AddressNormalizer, receipt: Receipt
) -> Receipt:
    """Raise InvalidInput for an opt-out or opt-in that matches no delivery, if its `to` identifies no recipient.

    One with a provider ID can still match later, so it is kept, with `to` replaced by the error in its `detail`.
    """
    if receipt.kind not in CONSENT_RECEIPT_KINDS or receipt.to is None:
        return receipt
    try:
        normalizer.resolve_address(receipt.to, receipt.tenant, receipt.channel)
    except InvalidInput as error:
        # Only bounce mail is matched by its identity.
        if any(find_deliveries(store, policies, view_runner, [receipt], [b""])):
            return receipt
        if not receipt.provider_id:
            raise
        return receipt.model_copy(update={"to": None, "detail": f"{error} {receipt.detail or ''}"})
    return receipt


def _parse_leniently(parse_receipt: Callable[[ReceiptLike], Receipt], raw_receipt: ReceiptLike) -> Receipt:
    """Return the parsed receipt or, if it is malformed, an "unreadable" receipt that quotes it."""
    try:
        return parse_receipt(raw_receipt)
    except InvalidInput as error:
        fields = {"kind": "unreadable", "code": "malformed", "detail": f"{error} {_format_raw_receipt(raw_receipt)}"}
    # If they are valid, the tenant and channel are kept, to separate it from other tenants' receipts.
    scope = {name: raw_receipt.get(name) for name in ("tenant", "channel")} if isinstance(raw_receipt, Mapping) else {}
    try:
        return Receipt.parse(fields | scope)
    except InvalidInput:
        return Receipt.parse(fields)


def _format_raw_receipt(raw_receipt: object) -> str:
    try:
        return ascii(raw_receipt)
    except ValueError, RecursionError:
        return "It is too large to show."
