"""Creates, locks and swaps the tables of views, and keeps their state in sendbook_views.

A view's row in sendbook_views is the lock on its tables. Writers lock these rows in name order, to avoid deadlocks.
"""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from eventsourcing.persistence import IntegrityError

from sendbook.ledger.domain.errors import StoreError
from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.tracking_recorder import ViewTracking, ViewTrackingRecorder
from sendbook.projections.engine.view import ViewSchema

_SWAP_LOCK_TIMEOUT_MS = 100


class TableSet(NamedTuple):
    """One of the two copies of a view's tables: LIVE serves queries, and NEXT is built to replace it."""

    tracking_suffix: str
    table_prefix: str

    def get_tracking_name(self, view: ViewSchema) -> str:
        """Return the name of this copy's row in sendbook_views."""
        return view.name + self.tracking_suffix

    def get_table_names(self, view: ViewSchema) -> dict[str, str]:
        """Return the name in the database of each of `view.tables`."""
        return {table: self.table_prefix + table for table in view.tables}


LIVE = TableSet("", "sendbook_")
NEXT = TableSet(" (next)", "sendbook_next_")


class ViewState(NamedTuple):
    version: int = 0
    position: int = 0
    error: str | None = None


class ViewStates(dict[str, ViewState]):
    """The rows of sendbook_views, by tracking name."""

    def get_state(self, view: ViewSchema, table_set: TableSet = LIVE) -> ViewState:
        """Return the stored state, or one with version 0 if there is none."""
        return self.get(table_set.get_tracking_name(view), ViewState())

    def filter_current[V: ViewSchema](self, views: Iterable[V], table_set: TableSet) -> list[V]:
        """Return the views whose stored version in `table_set` equals the version of their code."""
        return [view for view in views if self.get_state(view, table_set).version == view.version]


class ViewTableManager:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._tracking_recorder = ViewTrackingRecorder(database)

    def load_states(self) -> ViewStates:
        try:
            rows = self._database.fetch_rows("SELECT name, view_version, position, error FROM sendbook_views")
        except StoreError as error:
            if error.retryable or self._database.has_table("sendbook_views"):
                raise
            raise StoreError("the table sendbook_views is missing. Run `sendbook rebuild`.") from None
        return ViewStates({name: ViewState(*state) for name, *state in rows})

    def try_advance_position(
        self, view: ViewSchema, table_set: TableSet, previous_position: int, position: int
    ) -> bool:
        """Return False if another process has advanced or replaced the view. Call it before writing the view's rows."""
        tracking = ViewTracking(table_set.get_tracking_name(view), position, previous_position, view.version)
        try:
            self._tracking_recorder.insert_tracking(tracking)
        except IntegrityError:
            return False
        return True

    def record_error(self, view: ViewSchema, table_set: TableSet, position: int, message: str) -> None:
        """Store why the view cannot apply the event at `position`, unless another process has applied it since."""
        sql = "UPDATE sendbook_views SET error = $4 WHERE name = $1 AND view_version = $2 AND position < $3"
        self._database.execute_write(sql, table_set.get_tracking_name(view), view.version, position, message)

    def recreate_dropped_tables(self, views: Iterable[ViewSchema]) -> bool:
        """Restart from position 0 each view that has a state but lacks a table. Return True if there was one."""
        states = self.load_states()
        damaged_views = []
        for view in views:
            table_set = LIVE if states.get_state(view).version >= view.version else NEXT
            if states.get_state(view, table_set).version == view.version and not self._has_tables(view, table_set):
                damaged_views.append(view)
        if damaged_views:
            self.begin_builds(damaged_views, force=False)
        return bool(damaged_views)

    def begin_builds(self, views: Iterable[ViewSchema], *, force: bool) -> None:
        """Create the tables in which each view will be built, unless they exist. Safe to call concurrently.

        With `force`, also begin a replacement for a view whose stored version is current or newer.
        """
        with self._database.transaction():
            self._database.lock_schema()
            states = self.load_states()
            for view in sort_in_lock_order(views):
                live, replacement = states.get_state(view), states.get_state(view, NEXT)
                if not force and live.version > view.version:
                    continue
                if not live.version or (live.version == view.version and not self._has_tables(view, LIVE)):
                    self._create_tables(view, LIVE)  # There are no live tables to serve queries during the build.
                elif replacement.version == view.version and self._has_tables(view, NEXT):
                    if force and replacement.error:
                        self._create_tables(view, NEXT)  # Its code has probably been fixed, so discard its rows.
                elif force or live.version < view.version >= replacement.version:
                    self._create_tables(view, NEXT)

    @contextmanager
    def lock_views(self, views: Iterable[ViewSchema]) -> Iterator[None]:
        """Open a transaction during which no other can advance either table set of `views`."""
        lock_sql = "UPDATE sendbook_views SET error = error WHERE name = $1"
        with self._database.transaction():
            self._database.lock_schema()
            for view in sort_in_lock_order(views):
                for table_set in (LIVE, NEXT):
                    self._database.execute_write(lock_sql, table_set.get_tracking_name(view))
            yield

    def swap_tables(self, views: Iterable[ViewSchema]) -> None:
        """Replace LIVE with NEXT. Requires `lock_views`. Raise StoreUnavailable if a reader has locked a table."""
        database = self._database
        # Readers lock tables in any order. A short timeout neither deadlocks one nor queues the others behind the swap.
        database.set_lock_timeout(_SWAP_LOCK_TIMEOUT_MS)
        for view in views:
            live_name, next_name = LIVE.get_tracking_name(view), NEXT.get_tracking_name(view)
            database.execute_write("DELETE FROM sendbook_views WHERE name = $1", live_name)
            database.execute_write("UPDATE sendbook_views SET name = $1 WHERE name = $2", live_name, next_name)
            for table in view.tables:
                database.execute_ddl(f"DROP TABLE IF EXISTS {LIVE.table_prefix}{table}")
                database.execute_ddl(f"ALTER TABLE {NEXT.table_prefix}{table} RENAME TO {LIVE.table_prefix}{table}")

    def _has_tables(self, view: ViewSchema, table_set: TableSet) -> bool:
        return all(map(self._database.has_table, table_set.get_table_names(view).values()))

    def _create_tables(self, view: ViewSchema, table_set: TableSet) -> None:
        database, tracking_name = self._database, table_set.get_tracking_name(view)
        database.execute_write("DELETE FROM sendbook_views WHERE name = $1", tracking_name)
        insert_sql = "INSERT INTO sendbook_views (name, view_version, position) VALUES ($1, $2, 0)"
        database.execute_write(insert_sql, tracking_name, view.version)
        # An index keeps its name when its table is renamed, so each build needs unique index names.
        build_id = secrets.token_hex(4)
        for table, definition in view.tables.items():
            table_name = table_set.table_prefix + table
            database.execute_ddl(f"DROP TABLE IF EXISTS {table_name}")
            database.execute_ddl(f"CREATE TABLE {table_name} ({definition.columns})")
            for number, index in enumerate(definition.indexes):
                database.execute_ddl(f"CREATE INDEX sendbook_{build_id}_{table}_{number} ON {table_name} {index}")


def sort_in_lock_order[V: ViewSchema](views: Iterable[V]) -> list[V]:
    return sorted(views, key=LIVE.get_tracking_name)
