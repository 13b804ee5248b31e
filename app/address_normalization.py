"""Maps an address that a caller typed to the forms that channels store, such as E.164 for a national phone number."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from sendbook.channels.base import Channel
from sendbook.ledger.domain.addresses import normalize_address
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.receipt import Receipt
from sendbook.ledger.domain.recipient import Recipient
from sendbook.ledger.store.store import Store
from sendbook.near_matches import is_national_number, list_contained_addresses, list_number_variants
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.search import SearchQuery, iter_matching_positions
from sendbook.projections.queries.suppressions import find_used_addresses


class AddressNormalizer:
    def __init__(self, store: Store, view_runner: ViewRunner, channels: Mapping[str, Channel]) -> None:
        self._store = store
        self._view_runner = view_runner
        self._channels = channels

    def resolve_address(self, to: str, tenant: str | None = None, channel: str | None = None) -> list[str]:
        """Return the stored forms of `to` for a command, which may be restricted to a `tenant` or a `channel`.

        A command must not guess its recipient, or report success after matching nobody. So raise InvalidInput if the
        channels disagree about `to`, or if it is unknown and is malformed or a national phone number.
        """
        channels = [self._channels[channel]] if channel and channel in self._channels else [*self._channels.values()]
        addresses = get_normalized_addresses(channels, to)
        if len(rewritten := [address for address in addresses if address != to]) > 1:
            alternatives = _join_alternatives(rewritten)
            raise InvalidInput(f"to: the channels read {quote_value(to)} as {alternatives}. Pass one of these forms.")
        if not rewritten:
            self._reject_malformed_address(to, tenant)
            # The named channel's own reading is not a guess.
            if not (channel in self._channels and addresses and channels[0].medium != "sms"):
                self._reject_national_number(to, tenant, channels)
        return addresses or [to]

    def expand_query(self, query: SearchQuery) -> SearchQuery:
        """Return a query that matches every stored form of `query.to`. Unlike a command, a search may be ambiguous."""
        if query.to is None:
            return query
        return query.with_addresses([query.to, *get_normalized_addresses(self._channels.values(), query.to)])

    def normalize_receipt(self, receipt: Receipt) -> Receipt:
        """Return `receipt` with `to` in its stored form, if it has exactly one.

        Only that form selects a target, suppresses the address, and is found by an erasure.
        """
        if receipt.to is None:
            return receipt
        channels = (channel for name, channel in self._channels.items() if receipt.channel in (None, name))
        addresses = get_normalized_addresses(channels, receipt.to)
        return receipt.model_copy(update={"to": addresses[0]}) if len(addresses) == 1 else receipt

    def _reject_malformed_address(self, to: str, tenant: str | None) -> None:
        contained = list_contained_addresses(to)
        is_read_as_contained = normalize_address(to) in map(normalize_address, contained)
        # "A <a>, B <b>" is read as b, so the fact that it is known says nothing about a.
        if len(contained) > 1 and (is_read_as_contained or not self._is_known_address(to, tenant)):
            raise InvalidInput(
                f"to: {quote_value(to)} contains {len(contained)} addresses. Pass one at a time, such as"
                f" {quote_value(contained[0])}."
            )
        if len(contained) == 1 and not is_read_as_contained and not self._is_known_address(to, tenant):
            raise InvalidInput(f"to: {quote_value(to)} is malformed. Did you mean {quote_value(contained[0])}?")

    def _reject_national_number(self, to: str, tenant: str | None, channels: list[Channel]) -> None:
        if not is_national_number(to) or self._is_known_address(to, tenant):
            return
        near_matches = find_used_addresses(self._store, list_number_variants(to), tenant)
        # A channel that uses `to` only as an identifier accepts any text, which proves nothing.
        is_accepted = get_normalized_addresses((channel for channel in channels if channel.uses_address), to)
        is_rejected = any(
            channel.medium == "sms" and not get_normalized_addresses([channel], to) for channel in channels
        )
        if near_matches or is_rejected or not is_accepted:
            suggestion = f" Did you mean {_join_alternatives(near_matches[:3])}?" if near_matches else ""
            raise InvalidInput(
                f"to: {quote_value(to)} looks like a national phone number, and no configured channel can determine"
                f" its country. Start with + and the country code.{suggestion}"
            )

    def _is_known_address(self, to: str, tenant: str | None) -> bool:
        """Return whether the ledger has a recipient stream for `to`, or a delivery to it in `tenant`."""
        recipient_id = self._store.id_factory.compute_recipient_id(to)
        [recipient] = self._store.repository.get_many(Recipient, [recipient_id]).values()
        self._view_runner.advance_to_head()
        query = SearchQuery(to=to, tenant=tenant, limit=1)
        return bool(recipient.version or any(iter_matching_positions(self._store, query)))


def _join_alternatives(addresses: list[str]) -> str:
    return " or ".join(map(quote_value, addresses))


def get_normalized_addresses(channels: Iterable[Channel], to: str) -> list[str]:
    """Return one address for each distinct recipient that `channels` map `to` to. `to` represents its equivalents."""
    addresses = {}
    for channel in channels:
        with suppress(InvalidInput):
            stored_address = channel.check_address(to) or to
            normalized = normalize_address(stored_address)
            addresses[normalized] = to if normalized == normalize_address(to) else stored_address
    return list(addresses.values())
