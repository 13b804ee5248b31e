"""The flag of a ledger that was moved to another database. Writes that bypass the log check it.

The record of a move is the pause of all channels, which sets and clears this flag in the same transaction.
"""

from sendbook.ledger.domain.errors import StoreError
from sendbook.ledger.store.backends.base import Database


class LedgerMoved(StoreError):
    """The command would have no effect, because the copy of this ledger sends its messages."""


MOVED_MESSAGE = (
    "this ledger was moved to another database, so nothing was changed. Use that one as db,"
    " or run `sendbook mark-restored` here if it was abandoned."
)


def is_ledger_moved(database: Database) -> bool:
    return bool(database.fetch_rows("SELECT 1 FROM sendbook_ledger WHERE is_moved"))


def require_unmoved_ledger(database: Database) -> None:
    if is_ledger_moved(database):
        raise LedgerMoved(MOVED_MESSAGE)


def set_moved_flag(database: Database, is_moved: bool) -> None:
    database.execute_write("UPDATE sendbook_ledger SET is_moved = $1 WHERE is_moved <> $1", is_moved)
