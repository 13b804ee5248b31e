"""Finds the address of each generation of a delivery. A manual retry that corrects it starts a new generation."""

from collections.abc import Collection

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.addresses import normalize_address
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.store.store import Store

# The address of each generation. It is None if the delivery has none, or if it was erased.
type AddressHistory = dict[int, str | None]


def is_same_address(first: str | None, second: str | None) -> bool:
    return bool(first and second and normalize_address(first) == normalize_address(second))


def has_corrected_address(delivery: Delivery) -> bool:
    return delivery.address_position != delivery.first_position


def load_address_histories(store: Store, deliveries: Collection[Delivery]) -> dict[bytes, AddressHistory]:
    """Return the history of each delivery by its ID."""
    # For each delivery and generation, the position of the event whose personal data has the address.
    positions = {d.id: dict.fromkeys(range(1, d.generation + 1), d.first_position) for d in deliveries}
    if corrected_positions := {delivery.first_position for delivery in deliveries if has_corrected_address(delivery)}:
        for recorded in map(store.mapper.to_domain_event, store.recorder.select_streams_at(corrected_positions)):
            if isinstance(event := recorded.event, ev.RetryAuthorized) and event.new_address:
                by_generation = positions[recorded.stream_id]
                by_generation |= {number: recorded.position for number in by_generation if number >= event.edition}
    personal_data = store.content.load_personal_data_at(
        {*by_generation.values() for by_generation in positions.values()}
    )
    return {
        id: {number: personal_data.get(position, {}).get("to") for number, position in by_generation.items()}
        for id, by_generation in positions.items()
    }
