"""The statements that copy a ledger's tables into another database."""

from collections.abc import Sequence

from sendbook.ledger.store.backends.base import BulkColumns, Database
from sendbook.ledger.store.inbox import InboxRow
from sendbook.ledger.store.rows import ContentRow, LogRow
from sendbook.ledger.store.snapshot import insert_rows, iter_query_pages

_LOG_COLUMNS = BulkColumns(
    "position bigint, first_position bigint, recorded_at_ms bigint, version bigint, stream_id bytea, type text, "
    "data bytea"
)
_CONTENT_COLUMNS = BulkColumns("position bigint, personal_data bytea, message bytea")
_INBOX_COLUMNS = BulkColumns("notification text, routing text, refusal text, restored_since_ms bigint")
_VERBATIM_TABLES = ("sendbook_checkpoints", "sendbook_keys", "sendbook_schedule", "sendbook_parked_partitions")
_INITIALLY_EMPTY_TABLES = ("sendbook_log", "sendbook_inbox", "sendbook_keys")


def is_ledger_empty(database: Database) -> bool:
    """Return True if the ledger has no events, inbox rows or API keys."""
    return not any(database.fetch_rows(f"SELECT 1 FROM {table} LIMIT 1") for table in _INITIALLY_EMPTY_TABLES)


def lock_empty_tables(database: Database) -> None:
    """Lock the tables that `is_ledger_empty` reads, until the transaction ends."""
    database.lock_tables(_INITIALLY_EMPTY_TABLES, exclusive=True)


def has_ledger_id(database: Database, ledger_id: str) -> bool:
    return bool(database.fetch_rows("SELECT 1 FROM sendbook_ledger WHERE id = $1", ledger_id))


def replace_ledger_identity(database: Database, ledger_id: str, secret: bytes) -> None:
    """Set the ledger's ID and secret, and delete the checkpoints of its previous identity."""
    database.execute_write("UPDATE sendbook_ledger SET id = $1, secret = $2", ledger_id, secret)
    database.execute_write("DELETE FROM sendbook_checkpoints")


def insert_log_rows(database: Database, rows: Sequence[LogRow]) -> None:
    insert_rows(database, "sendbook_log", _LOG_COLUMNS, rows)


def insert_content_rows(database: Database, rows: Sequence[ContentRow]) -> None:
    insert_rows(database, "sendbook_content", _CONTENT_COLUMNS, rows)


def insert_inbox_rows(database: Database, rows: Sequence[InboxRow]) -> None:
    """Insert `rows` in order, under new IDs."""
    values = [
        (notification, routing and routing.decode(errors="replace"), rejection_reason, restored_since_ms)
        for _, notification, routing, rejection_reason, restored_since_ms in rows
    ]
    insert_rows(database, "sendbook_inbox", _INBOX_COLUMNS, values)


def copy_verbatim_tables(source: Database, target: Database) -> None:
    """Copy the checkpoints, the API keys and the schedule. Requires an open snapshot of `source`."""
    for table in _VERBATIM_TABLES:
        columns = target.get_table_columns(table)
        for rows in iter_query_pages(source, f"SELECT {', '.join(columns.names)} FROM {table}"):
            insert_rows(target, table, columns, rows)


def count_schedule_rows(database: Database) -> int:
    [(row_count,)] = database.fetch_rows("SELECT count(*) FROM sendbook_schedule")
    return int(row_count)
