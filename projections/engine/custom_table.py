"""The table of a custom projection: a text key, and one column for each field of its row dataclass."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, date, datetime
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import AwareDatetime, Field, StringConstraints, TypeAdapter, ValidationError

from sendbook.ledger.domain.errors import ConfigError
from sendbook.ledger.store.backends.base import BulkColumns, Database, Row
from sendbook.projections.engine.table_manager import TableSet
from sendbook.projections.engine.view import TableDefinition

MAX_FIELDS = 50
MAX_KEY_LENGTH = 512
_FLOAT_SQL_TYPE = "double precision"
_UNSTORABLE_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")
_KEYS = BulkColumns("key text")


class _ColumnType(NamedTuple):
    """`annotation` is a pydantic type that accepts only the values that both databases return unchanged."""

    sql_type: str
    annotation: Any
    encoder: Callable[[Any], str] | None = None


def _encode_datetime(value: datetime) -> str:
    return value.astimezone(UTC).isoformat(timespec="microseconds")


_REQUIRED_COLUMN_TYPES = frozendict(
    {
        int: _ColumnType("bigint", Annotated[int, Field(ge=-(2**63), lt=2**63)]),
        bool: _ColumnType("boolean", bool),
        str: _ColumnType("text", Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]),
        float: _ColumnType(_FLOAT_SQL_TYPE, Annotated[float, Field(allow_inf_nan=False)]),
        date: _ColumnType("text", date, date.isoformat),
        datetime: _ColumnType("text", AwareDatetime, _encode_datetime),
    }
)
_COLUMN_TYPE_BY_HINT: Mapping[object, _ColumnType] = frozendict(
    pair
    for cls, column in _REQUIRED_COLUMN_TYPES.items()
    for pair in ((cls, column), (cls | None, column._replace(annotation=column.annotation | None)))
)


class ProjectionTable[R]:
    def __init__(self, database: Database, projection_name: str, row_class: type[R]) -> None:
        columns = _get_column_types(row_class)
        column_ddl = ", ".join(f'"{name}" {column.sql_type}' for name, column in columns.items())
        self.name = f"projection_{projection_name}"
        self.definition = TableDefinition(f'key text COLLATE "C" NOT NULL PRIMARY KEY, {column_ddl}')
        self._database = database
        self._row_class = row_class
        self._field_names = list(columns)
        # Qualified, because SQLite reads an unknown quoted name as a string literal.
        self._select_list = ", ".join(f't."{name}"' for name in ("key", *columns))
        self._validator: TypeAdapter[list[Row]] = TypeAdapter(
            list[tuple[str, *(column.annotation for column in columns.values())]]  # type: ignore[misc, arg-type]
        )
        self._encoders: list[Callable[[Any], str] | None] = [None]
        input_columns, input_values = ["key text"], ["key"]
        for index, column in enumerate(columns.values()):
            # Bulk columns have no float type, so a float is sent in a text column and cast back exactly.
            is_float = column.sql_type == _FLOAT_SQL_TYPE
            self._encoders.append(type(database).float_encoder if is_float else column.encoder)
            input_columns.append(f"c{index} {'text' if is_float else column.sql_type}")
            input_values.append(f"CAST(c{index} AS {column.sql_type})" if is_float else f"c{index}")
        self._input_columns = BulkColumns(", ".join(input_columns))
        self._input_select_list = ", ".join(input_values)

    def load_rows(self, table_set: TableSet, keys: Iterable[str]) -> dict[str, R]:
        """Return the existing rows among `keys`."""
        table = table_set.table_prefix + self.name
        sql = f"SELECT {self._select_list} FROM input_rows CROSS JOIN {table} t WHERE t.key = input_rows.key"
        return self._decode_rows(self._database.fetch_bulk(_KEYS, [(key,) for key in keys], sql))

    def load_page(self, table_set: TableSet, after_key: str | None, limit: int) -> dict[str, R]:
        """Return up to `limit` rows in key order, after `after_key` or from the start."""
        table, operator = table_set.table_prefix + self.name, ">=" if after_key is None else ">"
        sql = f"SELECT {self._select_list} FROM {table} t WHERE key {operator} $1 ORDER BY key LIMIT $2"
        return self._decode_rows(self._database.fetch_rows(sql, after_key or "", limit))

    def encode_rows(self, rows: Mapping[str, R]) -> list[Row]:
        """Return the rows for `write_changes`. Raise ValueError if a value is not valid for its field."""
        raw_rows = [(key, *(getattr(row, name) for name in self._field_names)) for key, row in rows.items()]
        try:
            valid_rows = self._validator.validate_python(raw_rows, strict=True)
        except ValidationError as error:
            details = error.errors()[0]
            _, column_index, *_ = details["loc"]
            raise ValueError(f"{['key', *self._field_names][int(column_index)]}: {details['msg']}") from None
        if not any(self._encoders):
            return valid_rows
        return [
            tuple(
                value if value is None or not encode else encode(value)
                for value, encode in zip(row, self._encoders, strict=True)
            )
            for row in valid_rows
        ]

    def write_changes(self, table_set: TableSet, encoded_rows: list[Row], deleted_keys: Iterable[str]) -> None:
        table = table_set.table_prefix + self.name
        delete_sql = f"DELETE FROM {table} WHERE key IN (SELECT key FROM input_rows)"
        self._database.execute_bulk(_KEYS, [(key,) for key in deleted_keys], delete_sql)
        column_names = ", ".join(f'"{name}"' for name in self._field_names)
        assignments = ", ".join(f'"{name}" = excluded."{name}"' for name in self._field_names)
        upsert_sql = f"""INSERT INTO {table} (key, {column_names})
            SELECT {self._input_select_list} FROM input_rows WHERE true
            ON CONFLICT (key) DO UPDATE SET {assignments}"""
        self._database.execute_bulk(self._input_columns, encoded_rows, upsert_sql)

    def _decode_rows(self, stored_rows: list[Row]) -> dict[str, R]:
        rows = self._validator.validate_python(stored_rows)
        return {key: self._row_class(**dict(zip(self._field_names, values, strict=True))) for key, *values in rows}


def is_valid_key(key: object) -> bool:
    """Return True if both databases can store and index `key`."""
    if not isinstance(key, str) or len(key) > MAX_KEY_LENGTH:
        return False
    return key.isprintable() or not _UNSTORABLE_CHARACTER.search(key)


def _get_column_types(row_class: Any) -> dict[str, _ColumnType]:
    """Return the column type of each field of `row_class`. Raise ConfigError if a field is not supported."""
    hints, fields = get_type_hints(row_class), dataclasses.fields(row_class)
    if not 1 <= len(fields) <= MAX_FIELDS:
        raise ConfigError(f"row must have from 1 to {MAX_FIELDS} fields; got {len(fields)}.")
    for field in fields:
        if field.name.lower() == "key":
            raise ConfigError(f'the row field "{field.name}" has the name of the key column. Rename it.')
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ConfigError(f'the row field "{field.name}" needs a default, which is its value in a new row.')
        if hints[field.name] not in _COLUMN_TYPE_BY_HINT:
            raise ConfigError(
                f'the row field "{field.name}" must be int, float, bool, str, date or datetime, optionally with None; '
                f"got {hints[field.name]!r}."
            )
    return {field.name: _COLUMN_TYPE_BY_HINT[hints[field.name]] for field in fields}
