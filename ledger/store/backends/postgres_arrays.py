"""Passes bulk rows to PostgreSQL as binary arrays. psycopg's own list dumper is several times slower."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from struct import Struct
from struct import error as StructError
from typing import Any, override

from psycopg.adapt import Dumper
from psycopg.postgres import types
from psycopg.pq import Format

from sendbook.ledger.store.backends.base import BulkColumns, Row

_pack_header = Struct("!iiiii").pack
_pack_length = Struct("!i").pack
_pack_bigint = Struct("!iq").pack
_NULL = _pack_length(-1)
_ENCODED_BOOLEANS = {None: _NULL, False: _pack_length(1) + b"\0", True: _pack_length(1) + b"\1"}
_TYPE_OIDS = frozendict(
    bigint=types["int8"].oid, boolean=types["bool"].oid, bytea=types["bytea"].oid, text=types["text"].oid
)
_IN_SUBQUERY = re.compile(r"(?<=\w)(?<!NOT) IN\s+(?=\(SELECT)")


class BinaryArray(bytes):
    """An array in wire format. The statement must cast it to its type."""


class BinaryArrayDumper(Dumper):
    format = Format.BINARY

    @override
    def dump(self, obj: BinaryArray) -> bytes:
        return obj


def build_array_statement(columns: BulkColumns, array_names: Sequence[str], sql: str) -> str:
    """Return `sql` with `input_rows` read from the named arrays.

    `x IN (SELECT ...)` becomes `x = ANY(ARRAY(SELECT ...))`, which always probes the index on x. As a join, it could
    be planned as a scan of a table that the statistics still show as empty.
    """
    while match := _IN_SUBQUERY.search(sql):
        depths = accumulate((character == "(") - (character == ")") for character in sql[match.end() :])
        end = match.end() + list(depths).index(0) + 1
        sql = f"{sql[: match.start()]} = ANY(ARRAY{sql[match.end() : end]}){sql[end:]}"
    unnested = (f"unnest({name}::{sql_type}[])" for name, sql_type in zip(array_names, columns.types, strict=True))
    return columns.build_statement("SELECT " + ", ".join(unnested), sql)


def encode_arrays(columns: BulkColumns, rows: Sequence[Row]) -> list[BinaryArray]:
    """Return one array for each column. `rows` must not be empty."""
    typed_columns = zip(columns.types, columns.transpose_rows(rows), strict=True)
    if len(rows) == 1:
        # Single sends repeat most of their values, except for the blobs.
        return [
            (_encode_array if sql_type == "bytea" else _encode_array_cached)(sql_type, column)
            for sql_type, column in typed_columns
        ]
    return [_encode_array(sql_type, column) for sql_type, column in typed_columns]


def _encode_array(sql_type: str, column: Sequence[Any]) -> BinaryArray:
    length, first = len(column), column[0]
    if length > 1 and first == column[-1] and column.count(first) == length:
        body = _encode_elements(sql_type, column[:1]) * length
    else:
        body = _encode_elements(sql_type, column)
    return BinaryArray(_pack_header(1, 1, _TYPE_OIDS[sql_type], length, 1) + body)


_encode_array_cached = lru_cache(maxsize=256)(_encode_array)


def _encode_elements(sql_type: str, column: Sequence[Any]) -> bytes:
    if sql_type == "bigint":
        with_lengths = [8] * (2 * len(column))
        with_lengths[1::2] = column
        try:
            return Struct("!" + "iq" * len(column)).pack(*with_lengths)
        except StructError:  # The column contains None.
            return b"".join([_NULL if value is None else _pack_bigint(8, value) for value in column])
    if sql_type == "bytea":
        return b"".join([_NULL if value is None else _pack_length(len(value)) + value for value in column])
    # Text columns have few distinct values.
    encoded = _ENCODED_BOOLEANS if sql_type == "boolean" else {value: _encode_text(value) for value in set(column)}
    return b"".join(map(encoded.__getitem__, column))


def _encode_text(value: str | None) -> bytes:
    if value is None:
        return _NULL
    encoded = value.encode()
    return _pack_length(len(encoded)) + encoded
