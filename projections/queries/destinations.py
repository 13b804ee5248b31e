"""Converts between a destination's digest, which is in the log, and its name, which is erasable personal data."""

import re
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import urlsplit

from sendbook.ledger.store.backends.base import BulkColumns
from sendbook.ledger.store.store import Store

# Returns the destination of an address on one channel.
type DestinationResolver = Callable[[str | None], str | None]

_DIGEST = re.compile(r"(?:[0-9a-f]{8})?[0-9a-f]{16}")  # The digest of a URL starts with that of its host.
_DIGESTS = BulkColumns("destination text")
_DEFAULT_PORTS = frozendict(http=80, https=443)
_SELECT_NEWEST_ADDRESS_POSITIONS = """SELECT destination, (SELECT address_position FROM sendbook_destinations r
    WHERE r.destination = input_rows.destination AND address_position IS NOT NULL
    ORDER BY r.first_position + 0 DESC LIMIT 1) FROM input_rows"""
_SELECT_NEWEST_TENANTS = """SELECT destination, (SELECT tenant FROM sendbook_deliveries WHERE first_position = (
    SELECT first_position FROM sendbook_destinations r WHERE r.destination = input_rows.destination
    ORDER BY r.first_position + 0 DESC LIMIT 1)) FROM input_rows"""


def is_destination_digest(text: str) -> bool:
    return bool(_DIGEST.fullmatch(text))


def find_destination_digests(store: Store, name_or_digest: str, tenant: str | None) -> list[str]:
    """Return the digests that `name_or_digest` stands for. A name has one for each tenant, unless `tenant` is set."""
    if is_destination_digest(name_or_digest):
        return [name_or_digest]
    tenant_rows = [(tenant,)] if tenant else store.database.fetch_rows("SELECT DISTINCT tenant FROM sendbook_totals")
    # Format 1 digests have no tenant.
    tenants = {"", *(name for (name,) in tenant_rows)}
    digests = [store.id_factory.compute_destination_digest(name, name_or_digest) for name in tenants]
    return sorted(_find_address_positions(store, digests))


def load_destination_addresses(store: Store, digests: list[str]) -> dict[str, str]:
    """Return the newest address of each destination in `digests`, omitting those whose addresses are all erased."""
    positions = _find_address_positions(store, digests)
    personal_data = store.content.load_personal_data_at(positions.values())
    return {digest: to for digest, position in positions.items() if (to := personal_data.get(position, {}).get("to"))}


def find_destination_tenants(store: Store, digests: list[str]) -> dict[str, str | None]:
    """Return the tenant of the newest delivery to each destination in `digests`."""
    return dict(store.database.fetch_bulk(_DIGESTS, [(digest,) for digest in digests], _SELECT_NEWEST_TENANTS))


def identify_destination(
    store: Store, digest: str, tenant: str | None, address: str, resolver: DestinationResolver | None
) -> tuple[str | None, str | None]:
    """Return the name and the tenant that have `digest`, given one delivery to it. A search for that name matches."""
    for name in _iter_candidate_names(address, resolver):
        # In format 1, tenants shared a destination.
        for candidate_tenant in (tenant, None):
            if store.id_factory.compute_destination_digest(candidate_tenant, name) == digest:
                return name, candidate_tenant
    return None, tenant


def _iter_candidate_names(address: str, resolver: DestinationResolver | None) -> Iterator[str | None]:
    yield address
    if resolver:
        yield resolver(address)
    # In format 1, a URL's destination was its host and port.
    try:
        url = urlsplit(address)
        yield f"{url.hostname}:{url.port or _DEFAULT_PORTS.get(url.scheme)}"
    except ValueError:
        return


def _find_address_positions(store: Store, digests: list[str]) -> Mapping[str, int]:
    rows = store.database.fetch_bulk(_DIGESTS, [(digest,) for digest in digests], _SELECT_NEWEST_ADDRESS_POSITIONS)
    return {digest: position for digest, position in rows if position is not None}
