"""Creates a ledger, or upgrades its format."""

import logging
import os
import secrets
import shlex
from contextlib import closing
from typing import NamedTuple

from sendbook.ledger.store import schema
from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.backends.connect import connect_database
from sendbook.ledger.store.credentials import CredentialStore

logger = logging.getLogger("sendbook")


class Migrated(NamedTuple):
    """`from_format` is 0 if the database held no ledger."""

    from_format: int
    to_format: int


def migrate(db: str | os.PathLike[str]) -> Migrated:
    """Create a ledger at `db`, or upgrade the existing one to this release's format. Log any step that remains."""
    result, key_names = migrate_database(db)
    if key_names:
        logger.warning("%s", format_grant_step(key_names))
    return result


def migrate_database(db: str | os.PathLike[str]) -> tuple[Migrated, list[str]]:
    """Migrate, and also return the result of `list_keys_without_grants`."""
    with closing(connect_database(db, create=True)) as database:
        result = Migrated(schema.migrate_schema(database, secrets.token_bytes(32)), schema.CURRENT_FORMAT)
        return result, list_keys_without_grants(database)


def list_keys_without_grants(database: Database) -> list[str]:
    """Return the names of the active tenant keys from format 1 whose channels nobody has granted or revoked since."""
    rows = CredentialStore(database).list_active(database.get_time_ms())
    return [row.name for row in rows if row.is_api_key and row.tenant is not None and row.channels is None]


def format_grant_step(key_names: list[str]) -> str:
    """Return the upgrade step for `key_names`, as one line."""
    commands = "; ".join(f"`sendbook keys grant {shlex.quote(name)} --channel CHANNEL`" for name in key_names)
    return (
        f"Tenant keys can't send or retry until their channels are granted. Run, with each key's channels: {commands}."
    )
