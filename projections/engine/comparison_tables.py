"""The tables with which `verify` compares live views against a replay of the log.

A scratch database holds two versions of each table: a copy of the live one, and one that is rebuilt from the start.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.snapshot import insert_rows, iter_query_pages, pin_tables
from sendbook.projections.engine.table_manager import LIVE
from sendbook.projections.engine.view import View, ViewTables

_COPY_PREFIX = "copy_"
_REBUILT_PREFIX = "rebuilt_"


class ComparisonTables:
    """Construct it before the snapshot of `database` starts. It only reads `database`, and writes to `scratch`."""

    def __init__(self, database: Database, scratch: Database, views: Iterable[View]) -> None:
        self._database = database
        self._scratch = scratch
        self._pinned_tables = [table for view in views for table in view.tables if self._has_live_table(table)]

    @contextmanager
    def pin_live_tables(self) -> Iterator[None]:
        """Prevent a rebuild from replacing the live tables. Must come first in the snapshot."""
        with pin_tables(self._database, [LIVE.table_prefix + table for table in self._pinned_tables]):
            yield

    def is_pinned(self, view: View) -> bool:
        """Return False if one of the view's tables was created after this object."""
        return all(table in self._pinned_tables for table in view.tables)

    def has_live_tables(self, view: View) -> bool:
        return all(map(self._has_live_table, view.tables))

    def _has_live_table(self, table: str) -> bool:
        return self._database.has_table(LIVE.table_prefix + table)

    def load_live_positions(self) -> dict[tuple[str, int], int]:
        """Return the log position of each built view, by its name and version."""
        if not self._database.has_table("sendbook_views"):
            return {}
        rows = self._database.fetch_rows("SELECT name, view_version, position FROM sendbook_views")
        return {(name, version): position for name, version, position in rows}

    def create_tables(self, view: View) -> None:
        """Copy the view's live tables, and create empty ones to rebuild it in."""
        for table, definition in view.tables.items():
            for name in (_COPY_PREFIX + table, _REBUILT_PREFIX + table):
                self._scratch.execute_ddl(f"CREATE TABLE {name} ({definition.columns})")
                for number, index in enumerate(definition.indexes):
                    self._scratch.execute_ddl(f"CREATE INDEX {name}_{number} ON {name} {index}")
            columns = self._scratch.get_table_columns(_COPY_PREFIX + table)
            select_live_rows = f"SELECT {', '.join(columns.names)} FROM {LIVE.table_prefix}{table}"
            for rows in iter_query_pages(self._database, select_live_rows):
                insert_rows(self._scratch, _COPY_PREFIX + table, columns, rows)

    def get_copied_tables(self, view: View) -> ViewTables:
        return ViewTables(self._scratch, {table: _COPY_PREFIX + table for table in view.tables})

    def get_rebuilt_tables(self, view: View) -> ViewTables:
        return ViewTables(self._scratch, {table: _REBUILT_PREFIX + table for table in view.tables})

    def find_differences(self, table: str, limit: int) -> list[int | None]:
        """Return up to `limit` log positions of rows that are in only one version of `table`. None is unknown."""
        copied, rebuilt = _COPY_PREFIX + table, _REBUILT_PREFIX + table
        column_names = self._scratch.get_table_columns(copied).names
        key = next((name for name in ("position", "first_position") if name in column_names), "NULL")
        sql = f"""SELECT {key} FROM (SELECT * FROM {copied} EXCEPT SELECT * FROM {rebuilt})
            UNION SELECT {key} FROM (SELECT * FROM {rebuilt} EXCEPT SELECT * FROM {copied})
            ORDER BY 1 LIMIT {limit}"""
        return [position if isinstance(position, int) else None for (position,) in self._scratch.fetch_rows(sql)]
