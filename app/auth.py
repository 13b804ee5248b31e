"""Credentials for the HTTP service: API keys, and the console's one-time sign-in links and sessions."""

import secrets
import shlex
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from hashlib import sha256
from typing import Annotated, Literal, cast

from pydantic import BaseModel, Field

from sendbook.ledger.domain.errors import InvalidInput, NotFound, quote_value, suggest_closest_match
from sendbook.ledger.domain.notification import ChannelName, InputModel, Label
from sendbook.ledger.domain.times import Duration, to_datetime, to_ms
from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.credentials import API_KEY_DIGEST_PREFIX, CredentialRow, CredentialStore

KeyScope = Literal["send", "read", "content", "retry", "operate", "admin"]
KeyKind = Literal["key", "link", "session"]
KEY_PREFIX = "sbk_"
LINK_TTL = timedelta(minutes=15)
# The first byte of a digest identifies its kind, so that a link's token is never accepted as a key.
_KIND_BY_PREFIX: frozendict[bytes, KeyKind] = frozendict({API_KEY_DIGEST_PREFIX: "key", b"l": "link", b"s": "session"})


class ChannelNotGranted(InvalidInput):
    """A tenant's key named a channel that it has no grant for. The message is the same if no such channel exists."""


class Principal(BaseModel, frozen=True, defer_build=True):
    """The holder of a key, sign-in link or session. `id` is not secret.

    A `tenant` of None means every tenant, and `channels` is then None too. Otherwise it has the granted channels.
    """

    id: str
    name: str
    kind: KeyKind
    scopes: tuple[KeyScope, ...]
    tenant: str | None
    channels: tuple[str, ...] | None = None
    state: Literal["active", "expired", "revoked"]
    created_at: datetime
    expires_at: datetime | None

    def has_scope(self, scope: KeyScope) -> bool:
        return scope in self.scopes or "admin" in self.scopes or (scope == "retry" and "operate" in self.scopes)

    def can_use_channel(self, channel: str) -> bool:
        return self.tenant is None or channel in (self.channels or ())

    def require_channel(self, channel: str) -> None:
        """Raise ChannelNotGranted unless the principal may use `channel`."""
        if not self.can_use_channel(channel):
            listing = f"Its channels are: {', '.join(self.channels)}." if self.channels else "It has no channels."
            raise ChannelNotGranted(
                f"channel {quote_value(channel)} is not granted to the key {quote_value(self.name)}. {listing} The"
                f" operator can grant one with `sendbook keys grant {shlex.quote(self.name)} --channel CHANNEL`."
            )

    @property
    def signs_checkpoints(self) -> bool:
        """Whether its request for a proof may sign a checkpoint, which is a write that concerns every tenant."""
        return self.tenant is None and self.has_scope("operate")

    @property
    def reads_content(self) -> bool:
        """Whether it may read addresses, messages, provider messages and operators' reasons."""
        return self.has_scope("content")


class _Grants(InputModel):
    name: Label
    channels: tuple[ChannelName, ...]


class _CredentialRequest(_Grants):
    scopes: Annotated[tuple[KeyScope, ...], Field(min_length=1)]
    tenant: Label | None
    expires_in: Duration | None


class Credentials:
    """Creates, authenticates and revokes credentials. Only their digests are stored.

    `validate_channel` raises for a channel name that does not exist, before it is granted.
    """

    def __init__(self, database: Database, validate_channel: Callable[[str], None]) -> None:
        self._validate_channel = validate_channel
        self.get_time_ms = database.get_time_ms
        self.store = CredentialStore(database)

    def create_key(
        self,
        name: str,
        scopes: Iterable[str],
        tenant: str | None,
        ttl: timedelta | str | None,
        channels: Iterable[str] | None,
    ) -> str:
        if any(key.name == name and key.kind == "key" and key.state == "active" for key in self.list_principals()):
            raise InvalidInput(f"a key named {quote_value(name)} is in use. Revoke it first, or choose another name.")
        key, scopes = KEY_PREFIX + secrets.token_urlsafe(32), tuple(scopes)
        if tenant and channels is None and "send" in scopes:
            raise InvalidInput(
                f'channels: is required with the tenant {quote_value(str(tenant))} and the scope "send". Name each'
                " channel that the key may send on (--channel)."
            )
        self.create_credential(
            hash_credential(API_KEY_DIGEST_PREFIX, key), name, scopes, tenant, ttl, self._parse_grants(name, channels)
        )
        return key

    def create_link_token(
        self, name: str, scopes: Iterable[str], tenant: str | None, channels: Iterable[str] | None
    ) -> str:
        token, grants = secrets.token_urlsafe(32), self._parse_grants(name, channels)
        self.create_credential(hash_credential(b"l", token), name, scopes, tenant, LINK_TTL, grants)
        return token

    def create_credential(
        self,
        digest: bytes,
        name: str,
        scopes: Iterable[str],
        tenant: str | None,
        ttl: timedelta | str | None,
        channels: tuple[str, ...] | None = None,
    ) -> None:
        """Store a credential under `digest`. With a `ttl` of None, it never expires."""
        request = _CredentialRequest.parse(
            {"name": name, "scopes": tuple(scopes), "tenant": tenant, "expires_in": ttl, "channels": channels or ()}
        )
        if request.channels and request.tenant is None:
            raise InvalidInput("channels: needs a tenant. A key without one may use every channel.")
        now_ms = self.get_time_ms()
        expires_at_ms = None if request.expires_in is None else now_ms + to_ms(request.expires_in)
        unique_scopes = " ".join(dict.fromkeys(request.scopes))
        row = CredentialRow(digest, request.name, unique_scopes, request.tenant, now_ms, expires_at_ms)
        self.store.insert_credential(row._replace(channels=_join_channels(request.channels)) if request.tenant else row)

    def grant_channels(self, name: str, channels: Iterable[str]) -> tuple[str, ...]:
        """Add `channels` to the grants of the key `name` and of its sessions. Return the key's grants."""
        if not (added := self._parse_grants(name, channels)):
            raise InvalidInput("channels: must name at least one channel.")
        return self._update_grants(self._get_tenant_key(name), set(added), set())

    def revoke_channels(self, name: str, channels: Iterable[str]) -> tuple[str, ...]:
        """Remove `channels` from the grants of the key `name` and of its sessions. Return the key's grants."""
        removed, key = _Grants.parse({"name": name, "channels": channels}).channels, self._get_tenant_key(name)
        for channel in removed:
            # A misspelled name would otherwise leave the real grant in force.
            if not key.can_use_channel(channel):
                self._validate_channel(channel)
        return self._update_grants(key, set(), set(removed))

    def _parse_grants(self, name: str, channels: Iterable[str] | None) -> tuple[str, ...]:
        grants = _Grants.parse({"name": name, "channels": () if channels is None else channels})
        for channel in grants.channels:
            self._validate_channel(channel)
        return grants.channels

    def _get_tenant_key(self, name: str) -> Principal:
        keys = {key.name: key for key in self.list_principals() if key.kind == "key" and key.state == "active"}
        if name not in keys:
            raise NotFound(f"no active key is named {quote_value(name)}.{suggest_closest_match(name, keys)}")
        if keys[name].tenant is None:
            raise InvalidInput(
                f"name: the key {quote_value(name)} has no tenant, so it may use every channel."
                " Create a key with a tenant to restrict its channels."
            )
        return keys[name]

    def _update_grants(self, key: Principal, added: set[str], removed: set[str]) -> tuple[str, ...]:
        """Repeat until a read finds nothing to change, since a sign-in or another update may be concurrent."""
        while True:
            new_channels_by_row = {
                row: _join_channels({*(row.channels or "").split(), *added} - removed)
                for row in self.store.list_active(self.get_time_ms())
                if (row.name, row.tenant) == (key.name, key.tenant)
            }
            updates = [(row, channels) for row, channels in new_channels_by_row.items() if channels != row.channels]
            if not updates:
                return self._get_tenant_key(key.name).channels or ()
            for row, channels in updates:
                self.store.replace_channels(row, channels)

    def authenticate_key(self, key: str) -> Principal | None:
        return self.get_principal(hash_credential(API_KEY_DIGEST_PREFIX, key)) if key.startswith(KEY_PREFIX) else None

    def get_principal(self, digest: bytes) -> Principal | None:
        """Return the principal for `digest`, or None if it is unknown, expired or revoked."""
        now_ms = self.get_time_ms()
        row = self.store.get_active(digest, now_ms)
        return _to_principal(row, now_ms) if row else None

    def list_principals(self) -> list[Principal]:
        now_ms = self.get_time_ms()
        return [_to_principal(row, now_ms) for row in self.store.list_credentials()]

    def replace_credential(self, digest: bytes, new_digest: bytes, ttl_ms: int) -> Principal | None:
        """Atomically move an active credential to `new_digest` and return its principal, or return None."""
        now_ms = self.get_time_ms()
        row = self.store.replace_digest(digest, new_digest, now_ms, now_ms + ttl_ms)
        return _to_principal(row, now_ms) if row else None

    def revoke_credentials(self, name: str) -> bool:
        """Revoke every credential named `name`. Return False if all were revoked already."""
        names = {principal.name for principal in self.list_principals()}
        if name not in names:
            raise NotFound(f"no key is named {quote_value(name)}.{suggest_closest_match(name, names)}")
        return bool(self.store.revoke_by_name(name, self.get_time_ms()))


def hash_credential(kind_prefix: bytes, secret: str) -> bytes:
    """Return the digest that is stored for `secret`. It has 256 random bits, so a slow hash would add no security."""
    return kind_prefix + sha256(secret.encode(errors="backslashreplace")).digest()


def _join_channels(channels: Iterable[str]) -> str:
    return " ".join(sorted(set(channels)))


def _to_principal(row: CredentialRow, now_ms: int) -> Principal:
    is_expired = row.expires_at_ms is not None and row.expires_at_ms <= now_ms
    return Principal(
        id=row.digest.hex(),
        name=row.name,
        kind=_KIND_BY_PREFIX[row.digest[:1]],
        scopes=cast(tuple[KeyScope, ...], tuple(row.scopes.split())),
        tenant=row.tenant,
        channels=None if row.tenant is None else tuple((row.channels or "").split()),
        state="revoked" if row.revoked_at_ms is not None else "expired" if is_expired else "active",
        created_at=to_datetime(row.created_at_ms),
        expires_at=None if row.expires_at_ms is None else to_datetime(row.expires_at_ms),
    )
