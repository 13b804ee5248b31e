"""The base class of the built-in views, and the definitions of their tables."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from sendbook.ledger.store.backends.base import BulkColumns, Database, Row
from sendbook.projections.engine.event_batch import EventBatch


class TableDefinition(NamedTuple):
    """`columns` is DDL in PostgreSQL's types. Each index is the DDL after the table name, as in "(a, b) WHERE c"."""

    columns: str
    indexes: tuple[str, ...] = ()


class ViewSchema(Protocol):
    """What is needed to create, track and rebuild a view, whether it is built in or a custom projection."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> int: ...

    @property
    def tables(self) -> Mapping[str, TableDefinition]: ...


class ViewTables:
    """Runs a view's SQL, replacing each placeholder {name} with the live table of that name or its replacement."""

    def __init__(self, database: Database, table_names: Mapping[str, str]) -> None:
        self._database = database
        self._table_names = table_names

    def execute_write(self, sql: str, *params: Any) -> list[Row]:
        return self._database.execute_write(sql.format_map(self._table_names), *params)

    def execute_bulk(self, columns: BulkColumns, rows: Sequence[Row], sql: str, *params: Any) -> list[Row]:
        return self._database.execute_bulk(columns, rows, sql.format_map(self._table_names), *params)


class View:
    """Tables that are derived from the log.

    Their rows must depend only on the log and the content that has not been erased, and never on batch boundaries.
    The live copy of a table is named sendbook_<name>. Incrementing `version` triggers a rebuild.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    tables: ClassVar[Mapping[str, TableDefinition]]

    def prepare_batch(self, batch: EventBatch) -> None:
        """Load what `apply_batch` needs. This runs before the transaction, so it blocks no writer."""
        _ = batch.transitions, batch.non_delivery_events

    def apply_batch(self, batch: EventBatch, tables: ViewTables) -> None:
        """Write the effect of `batch` to `tables`, in the transaction that advances the view's position."""
        raise NotImplementedError
