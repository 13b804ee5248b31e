"""Authenticates bounce mail, which is unsigned, by a tag in the Message-ID of the mail that it returns.

Whoever has one handoff key can derive those of its sibling deliveries and later generations. Only those need a tag.
"""

import hmac

from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.identity import IdFactory

_TAG_BYTES = 10


def may_have_revealed_key(delivery: Delivery, medium: Medium | None) -> bool:
    """Return True if the recipient of `delivery`, whose channel has `medium`, may know its handoff key.

    An SMS does not carry the key. A mail server or a webhook's receiver reads it even if it rejects the message.
    """
    if medium == "sms":
        return False
    return delivery.may_have_arrived if medium == "push" else bool(delivery.handoff_generations)


def compute_bounce_tag(id_factory: IdFactory, handoff_key: str) -> str:
    return id_factory.compute_digest("bounce", handoff_key)[:_TAG_BYTES].hex()


def get_bounce_tag(id_factory: IdFactory, delivery: Delivery) -> str | None:
    """Return the tag for the delivery's current generation, or None if it needs none."""
    if delivery.intent.targets > 1 or delivery.generation > 1:
        return compute_bounce_tag(id_factory, delivery.handoff_key)
    return None


def is_valid_bounce_tag(id_factory: IdFactory, handoff_key: str, tag: str) -> bool:
    return hmac.compare_digest(compute_bounce_tag(id_factory, handoff_key).encode(), tag.encode())
