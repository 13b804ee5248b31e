"""Console sessions. They are stored in the ledger, so all servers share them and revoking a key ends them."""

import secrets
from datetime import timedelta

from sendbook.auth import Principal, hash_credential
from sendbook.client import Ledger, derive_secret_key, get_credentials
from sendbook.ledger.domain.times import to_datetime, to_ms

SESSION_TTL = timedelta(hours=12)


class Sessions:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._credentials = get_credentials(ledger)
        # The label is an input to the key derivation. Changing it invalidates every session cookie.
        self.cookie_key = derive_secret_key(ledger, "console-cookies")

    def get_principal(self, session_id: str) -> Principal | None:
        """Return None if the session is expired or revoked. `session_id` is no secret: take it from a signed cookie."""
        return self._credentials.get_principal(bytes.fromhex(session_id))

    def create_from_link(self, token: str) -> Principal | None:
        """Exchange a sign-in link's `token` for a session. Return None if it is unknown, used or expired."""
        link_digest = hash_credential(b"l", token)
        return self._credentials.replace_credential(link_digest, _generate_session_id(), to_ms(SESSION_TTL))

    def create_from_key(self, api_key: str) -> Principal | None:
        """Create a session with the key's name, scopes, tenant and channels, that expires no later than the key.

        Return None if `api_key` is unknown, expired or revoked.
        """
        if (principal := self._ledger.authenticate(api_key)) is None:
            return None
        ttl = SESSION_TTL
        if principal.expires_at:
            key_ttl = principal.expires_at - to_datetime(self._credentials.get_time_ms())
            ttl = max(timedelta(0), min(ttl, key_ttl))
        session_id = _generate_session_id()
        self._credentials.create_credential(
            session_id, principal.name, principal.scopes, principal.tenant, ttl, principal.channels
        )
        # Check the key again, because a concurrent revocation of it or of a channel would have missed the new row.
        return self._credentials.get_principal(session_id) if self._ledger.authenticate(api_key) == principal else None

    def end_session(self, session_id: str) -> None:
        self._credentials.store.delete_credential(bytes.fromhex(session_id))


def _generate_session_id() -> bytes:
    return b"s" + secrets.token_bytes(32)
