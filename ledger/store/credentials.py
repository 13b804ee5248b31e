"""The API keys, sign-in links and sessions of the HTTP service. Only their digests are stored."""

from typing import NamedTuple

from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.moved_flag import require_unmoved_ledger

API_KEY_DIGEST_PREFIX = b"k"


class CredentialRow(NamedTuple):
    """`channels` is None if there is no tenant, or if the row is from format 1 and has had no grant since."""

    digest: bytes
    name: str
    scopes: str
    tenant: str | None
    created_at_ms: int
    expires_at_ms: int | None
    revoked_at_ms: int | None = None
    channels: str | None = None

    @property
    def is_api_key(self) -> bool:
        return self.digest.startswith(API_KEY_DIGEST_PREFIX)


_COLUMNS = ", ".join(CredentialRow._fields)
_IS_ACTIVE = "revoked_at_ms IS NULL AND (expires_at_ms IS NULL OR expires_at_ms > $1)"


class CredentialStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def insert_credential(self, row: CredentialRow) -> None:
        if row.is_api_key:
            require_unmoved_ledger(self._database)
        sql = f"INSERT INTO sendbook_keys ({_COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)"
        self._database.execute_write(sql, *row)

    def list_credentials(self) -> list[CredentialRow]:
        sql = f"SELECT {_COLUMNS} FROM sendbook_keys ORDER BY created_at_ms, name"
        return [CredentialRow(*row) for row in self._database.fetch_rows(sql)]

    def get_active(self, digest: bytes, now_ms: int) -> CredentialRow | None:
        sql = f"SELECT {_COLUMNS} FROM sendbook_keys WHERE {_IS_ACTIVE} AND digest = $2"
        rows = self._database.fetch_rows(sql, now_ms, digest)
        return CredentialRow(*rows[0]) if rows else None

    def replace_digest(self, digest: bytes, new_digest: bytes, now_ms: int, expires_at_ms: int) -> CredentialRow | None:
        """Return the updated row, or None if it is not active. Only one of several concurrent callers gets it."""
        sql = f"""UPDATE sendbook_keys SET digest = $3, expires_at_ms = $4
            WHERE {_IS_ACTIVE} AND digest = $2 RETURNING {_COLUMNS}"""
        rows = self._database.execute_write(sql, now_ms, digest, new_digest, expires_at_ms)
        return CredentialRow(*rows[0]) if rows else None

    def list_active(self, now_ms: int) -> list[CredentialRow]:
        sql = f"SELECT {_COLUMNS} FROM sendbook_keys WHERE {_IS_ACTIVE} ORDER BY name"
        return [CredentialRow(*row) for row in self._database.fetch_rows(sql, now_ms)]

    def replace_channels(self, row: CredentialRow, channels: str) -> bool:
        """Return False, and change nothing, if the row's channels have changed since it was read."""
        require_unmoved_ledger(self._database)
        sql = "UPDATE sendbook_keys SET channels = $1 WHERE digest = $2 AND coalesce(channels, '') = $3 RETURNING name"
        return bool(self._database.execute_write(sql, channels, row.digest, row.channels or ""))

    def delete_credential(self, digest: bytes) -> None:
        self._database.execute_write("DELETE FROM sendbook_keys WHERE digest = $1", digest)

    def revoke_by_name(self, name: str, now_ms: int) -> int:
        """Return the number of credentials that were revoked."""
        require_unmoved_ledger(self._database)
        sql = f"UPDATE sendbook_keys SET revoked_at_ms = $1 WHERE {_IS_ACTIVE} AND name = $2 RETURNING name"
        return len(self._database.execute_write(sql, now_ms, name))
