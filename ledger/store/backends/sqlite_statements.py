"""Translates the store's SQL and bulk rows for the sqlite3 module."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from sendbook.ledger.store.backends.base import BulkColumns, Row

_MAX_ROWS_PER_STATEMENT = 256
_MAX_COPIED_BLOB_BYTES = 4096
_NUMBERED_PARAMETER = re.compile(r"\$(\d+)")
_SQLITE_TYPES = frozendict({"bigint": "INTEGER", "bytea": "BLOB", ' COLLATE "C"': ""})


def translate_ddl(ddl: str) -> str:
    for postgres_type, sqlite_type in _SQLITE_TYPES.items():
        ddl = ddl.replace(postgres_type, sqlite_type)
    # With a composite primary key, a rowid would add a second B-tree to every search and write.
    return f"{ddl} WITHOUT ROWID" if "PRIMARY KEY (" in ddl else ddl


@lru_cache(maxsize=1024)
def translate_statement(sql: str) -> tuple[str, list[int]]:
    """Return `sql` with ? placeholders, and the parameter index of each."""
    return _NUMBERED_PARAMETER.sub("?", sql), [int(number) - 1 for number in _NUMBERED_PARAMETER.findall(sql)]


def iter_bulk_statements(
    columns: BulkColumns, rows: Sequence[Row], sql: str, params: Sequence[Any]
) -> Iterator[tuple[str, list[Any]]]:
    """Yield statements that take `rows` as multi-row VALUES, each with its parameters.

    executemany releases the GIL for every row, and is slow to reacquire it beside a busy event loop. Chunk sizes are
    powers of two, so that few statements need to be cached.
    """
    offset = 0
    while offset < len(rows):
        row_count = min(_MAX_ROWS_PER_STATEMENT, 1 << (len(rows) - offset).bit_length() - 1)
        values = columns.transpose_rows(rows[offset : offset + row_count])
        literals = tuple(map(_to_literal, values))
        bound_columns = [
            _to_bindable(columns.types[index], values[index]) for index, literal in enumerate(literals) if not literal
        ]
        bound_values: list[Any] = [None] * (row_count * len(bound_columns))
        for index, column in enumerate(bound_columns):
            bound_values[index :: len(bound_columns)] = column
        statement, param_indexes = _build_bulk_statement(columns, literals, row_count, sql)
        yield statement, bound_values + [params[index] for index in param_indexes]
        offset += row_count


# The sqlite3 module binds None, bool and bytes several times slower than int, str and bytearray.
def _to_literal(column: Sequence[Any]) -> str | None:
    """Return the SQL literal of a column that is all None, all True or all False."""
    first = column[0]
    if (first is None or first is True or first is False) and column.count(first) == len(column):
        return "NULL" if first is None else str(int(first))
    return None


def _to_bindable(sql_type: str, column: Sequence[Any]) -> Sequence[Any]:
    if sql_type != "bytea":
        return column
    if all(column) and max(map(len, column)) < _MAX_COPIED_BLOB_BYTES:
        return list(map(bytearray, column))
    return [value and (bytearray(value) if len(value) < _MAX_COPIED_BLOB_BYTES else value) for value in column]


@lru_cache(maxsize=1024)
def _build_bulk_statement(
    columns: BulkColumns, literals: tuple[str | None, ...], row_count: int, sql: str
) -> tuple[str, list[int]]:
    statement, param_indexes = translate_statement(sql)
    row = f"({','.join(literal or '?' for literal in literals)})"
    return columns.build_statement("VALUES " + ",".join([row] * row_count), statement), param_indexes
