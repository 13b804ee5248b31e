"""Reads and writes whole tables in pages of bounded size, for `copy`, `verify` and `erase`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sendbook.ledger.store.backends.base import BulkColumns, Database, Row
from sendbook.ledger.store.rows import ContentRow, LogRow, to_named_rows

PAGE_ROWS = 2048
_MAX_PAGE_BYTES = 8 * 1024 * 1024


@contextmanager
def pin_tables(database: Database, tables: Sequence[str]) -> Iterator[None]:
    """Prevent the replacement of `tables`, which a snapshot alone does not. Must come first in the snapshot."""
    database.fetch_rows("SAVEPOINT pinned")
    database.lock_tables(tables, exclusive=False)
    yield
    database.fetch_rows("ROLLBACK TO SAVEPOINT pinned")


def iter_query_pages(database: Database, sql: str) -> Iterator[list[Row]]:
    """Requires an open snapshot or transaction."""
    return database.iter_row_pages(sql, PAGE_ROWS)


def insert_rows(database: Database, table: str, columns: BulkColumns, rows: Sequence[Row]) -> None:
    database.execute_bulk(columns, rows, f"INSERT INTO {table} ({', '.join(columns.names)}) SELECT * FROM input_rows")


def iter_log_pages(database: Database) -> Iterator[list[LogRow]]:
    """Yield every row of the log, even if tampering has left gaps or values of other types."""
    as_bytes = database.blob_as_bytes_sql.format
    sql = f"""SELECT position, CAST(first_position AS bigint), CAST(recorded_at_ms AS bigint), CAST(version AS bigint),
        {as_bytes("stream_id")}, CAST(type AS text), {as_bytes("data")}
        FROM sendbook_log WHERE position > $1 ORDER BY position LIMIT {PAGE_ROWS}"""
    after = -(2**63)
    while rows := to_named_rows(LogRow, database.fetch_rows(sql, after)):
        yield rows
        after = rows[-1].position


def iter_content_pages(database: Database, after: int, until: int) -> Iterator[list[ContentRow]]:
    """Yield the content after the position `after` and up to `until`, in pages of about _MAX_PAGE_BYTES at most."""
    as_bytes = database.blob_as_bytes_sql.format
    in_range = "FROM sendbook_content WHERE position > $1 AND position <= $2 ORDER BY position"
    select_sizes = f"""SELECT position, coalesce(length(personal_data), 0) + coalesce(length(message), 0)
        {in_range} LIMIT {PAGE_ROWS}"""
    select_rows = f"SELECT position, {as_bytes('personal_data')}, {as_bytes('message')} {in_range}"
    while sizes := dict[int, int](database.fetch_rows(select_sizes, after, until)):
        page_bytes, last_position = 0, max(sizes)
        for position, size in sizes.items():
            page_bytes += size
            if page_bytes >= _MAX_PAGE_BYTES or position == last_position:
                yield to_named_rows(ContentRow, database.fetch_rows(select_rows, after, position))
                after, page_bytes = position, 0
