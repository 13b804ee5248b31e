"""The checkpoints in the database. Anyone who can write to it can delete them, so auditors keep their own copies."""

from typing import NamedTuple

from sendbook.ledger.store.backends.base import Database

_SELECT = "SELECT size, signed_at_ms, note FROM sendbook_checkpoints"


class StoredCheckpoint(NamedTuple):
    """`note` is the signed note, in C2SP format, of the first `size` events."""

    size: int
    signed_at_ms: int
    note: str


def get_checkpoint_origin(ledger_id: str) -> str:
    """Return the first line of the ledger's checkpoints."""
    return f"sendbook/{ledger_id}"


class CheckpointStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_latest(self) -> StoredCheckpoint | None:
        rows = self._database.fetch_rows(f"{_SELECT} ORDER BY size DESC LIMIT 1")
        return StoredCheckpoint(*rows[0]) if rows else None

    def list_between(self, after: int, until: int) -> list[StoredCheckpoint]:
        rows = self._database.fetch_rows(f"{_SELECT} WHERE size > $1 AND size <= $2 ORDER BY size", after, until)
        return [StoredCheckpoint(*row) for row in rows]

    def save_checkpoint(self, checkpoint: StoredCheckpoint) -> None:
        sql = """INSERT INTO sendbook_checkpoints (size, signed_at_ms, note) VALUES ($1, $2, $3)
            ON CONFLICT (size) DO UPDATE SET signed_at_ms = $2, note = $3"""
        self._database.execute_write(sql, *checkpoint)
