"""Derives the ordering group of a delivery, which is per tenant, ordering key, channel and endpoint."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sendbook.ledger.domain.addresses import normalize_address
from sendbook.ledger.domain.content import PersonalData
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.identity import IdFactory


class GroupMembership(NamedTuple):
    group: bytes
    sequence: int


def compute_memberships(
    id_factory: IdFactory, deliveries: Collection[Delivery], personal_data_by_id: Mapping[bytes, PersonalData]
) -> dict[bytes, GroupMembership]:
    """Return the group of each ordered delivery by its ID. One whose content is missing is omitted."""
    memberships = {}
    for delivery in deliveries:
        if personal_data := personal_data_by_id[delivery.id]:
            intent, endpoint = delivery.intent, _get_endpoint(delivery, personal_data.get("to", ""))
            ordering_key = personal_data["ordering_key"]
            group = id_factory.compute_ordering_group(intent.tenant, ordering_key, intent.channel, endpoint)
            memberships[delivery.id] = GroupMembership(group, personal_data.get("sequence", 0))
        elif delivery.erased and delivery.erased_ordering_group:
            # Its attempt is in flight, so it is the head of its group whatever its sequence was.
            memberships[delivery.id] = GroupMembership(delivery.erased_ordering_group, 0)
    return memberships


def _get_endpoint(delivery: Delivery, to: str) -> str:
    """Use the address, because a format 1 delivery to the same URL has another destination digest, or none."""
    return normalize_address(to) if delivery.destination or to.startswith(("http://", "https://")) else ""
