"""One-click unsubscribe. A token holds a delivery ID and a recipient ID, so it still works after content is erased.

After a ".", it also holds the encrypted tenant and category, for a ledger that has lost the delivery in a restore.
"""

import base64
import hashlib
import hmac
from typing import NamedTuple

from sendbook.commands.moved_ledger import require_active_ledger
from sendbook.commands.suppress import append_recipient_events
from sendbook.commands.unit_of_work import UnitOfWork, run_command
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.errors import NotFound
from sendbook.ledger.domain.identity import ID_BYTES, IdFactory
from sendbook.ledger.domain.recipient import OPTED_OUT, RECIPIENT_ACTOR, Recipient, SuppressionKey, SuppressionScope
from sendbook.ledger.domain.suppression_rules import suppress_recipient
from sendbook.ledger.store.store import Store

_SCOPE_MAC_BYTES = 9
# Keeps the List-Unsubscribe header under the line limit of 998 characters.
_MAX_SCOPE_BYTES = 300


class UnsubscribeToken(NamedTuple):
    """`scope` is None for a token of format 1."""

    delivery_id: bytes
    recipient_id: bytes
    scope: SuppressionScope | None


def create_unsubscribe_token(id_factory: IdFactory, delivery_id: bytes, to: str, intent: ev.IntentRecorded) -> str:
    token = _sign_payload(id_factory, delivery_id + id_factory.compute_recipient_id(to))
    scope_bytes = f"{intent.tenant or ''}\0{intent.category or ''}".encode()
    return (
        f"{token}.{_encrypt_scope(id_factory, token, scope_bytes)}" if len(scope_bytes) <= _MAX_SCOPE_BYTES else token
    )


def parse_unsubscribe_token(id_factory: IdFactory, token: str) -> UnsubscribeToken:
    """Raise NotFound if this ledger did not sign `token`."""
    try:
        signed_ids, _, encrypted_scope = token.partition(".")
        payload = base64.urlsafe_b64decode(signed_ids)[: 2 * ID_BYTES]
        if hmac.compare_digest(_sign_payload(id_factory, payload), signed_ids):
            scope = _decrypt_scope(id_factory, signed_ids, encrypted_scope) if encrypted_scope else None
            return UnsubscribeToken(payload[:ID_BYTES], payload[ID_BYTES:], scope)
    except ValueError, TypeError, AttributeError:
        pass
    raise NotFound("that is not an unsubscribe link of this ledger.")


def unsubscribe_recipient(store: Store, token: str) -> None:
    """Opt the recipient out of the delivery's category, in its tenant and on every channel. This is idempotent."""
    delivery_id, recipient_id, token_scope = parse_unsubscribe_token(store.id_factory, token)

    def decide_events(unit_of_work: UnitOfWork) -> None:
        require_active_ledger(unit_of_work)
        delivery = unit_of_work.load_aggregate(Delivery, delivery_id)
        recipient = unit_of_work.load_aggregate(Recipient, recipient_id)
        if delivery.version:
            scope = SuppressionScope(delivery.intent.tenant, delivery.intent.category)
            to = store.content.load_personal_data([delivery])[delivery_id].get("to")
        else:
            # A restore lost the delivery. If the token has no scope either, only the widest one honors the request.
            scope, to = token_scope or SuppressionScope(all_tenants=True), None
        events = suppress_recipient(recipient, SuppressionKey(scope, OPTED_OUT), RECIPIENT_ACTOR)
        # A retry may have corrected the delivery's address since the token was created.
        is_same_address = to and store.id_factory.compute_recipient_id(to) == recipient_id
        append_recipient_events(unit_of_work, recipient, events, to if is_same_address else None)

    run_command(store, decide_events)


def _sign_payload(id_factory: IdFactory, payload: bytes) -> str:
    return base64.urlsafe_b64encode(payload + id_factory.compute_digest("unsubscribe", payload.hex())).decode()


def _encrypt_scope(id_factory: IdFactory, signed_ids: str, scope_bytes: bytes) -> str:
    """Encrypt deterministically, with the MAC as the nonce (SIV), so that every attempt sends the same link."""
    mac = id_factory.compute_digest("unsubscribe-scope", signed_ids, scope_bytes.hex())[:_SCOPE_MAC_BYTES]
    return base64.urlsafe_b64encode(mac + _apply_keystream(id_factory, mac, scope_bytes)).decode().rstrip("=")


def _decrypt_scope(id_factory: IdFactory, signed_ids: str, encrypted_scope: str) -> SuppressionScope:
    """Raise ValueError if `encrypted_scope` was altered, or belongs to another token."""
    decoded = base64.urlsafe_b64decode(encrypted_scope + "==")
    scope_bytes = _apply_keystream(id_factory, decoded[:_SCOPE_MAC_BYTES], decoded[_SCOPE_MAC_BYTES:])
    if not hmac.compare_digest(_encrypt_scope(id_factory, signed_ids, scope_bytes), encrypted_scope):
        raise ValueError("the scope's MAC does not match")
    tenant, _, category = scope_bytes.decode().partition("\0")
    return SuppressionScope(tenant or None, category or None)


def _apply_keystream(id_factory: IdFactory, nonce: bytes, text: bytes) -> bytes:
    keystream = hashlib.shake_256(id_factory.compute_digest("unsubscribe-keystream", nonce.hex())).digest(len(text))
    return (int.from_bytes(text) ^ int.from_bytes(keystream)).to_bytes(len(text))
