"""The log position of each view, as a tracking recorder of the eventsourcing library."""

from dataclasses import dataclass
from typing import override

from eventsourcing.persistence import IntegrityError, Tracking, TrackingRecorder

from sendbook.ledger.store.backends.base import Database


@dataclass(frozen=True)
class ViewTracking(Tracking):
    """Advances a view to `notification_id`, only from `previous_position` and only in `view_version`."""

    previous_position: int
    view_version: int


class ViewTrackingRecorder(TrackingRecorder):
    """Within a transaction, a position commits atomically with the view's rows."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @override
    def insert_tracking(self, tracking: Tracking) -> None:
        """Raise IntegrityError if another process has advanced or replaced the view."""
        name, position = tracking.application_name, tracking.notification_id
        if not isinstance(tracking, ViewTracking):
            tracking = self._to_view_tracking(name, position)
        sql = """UPDATE sendbook_views SET position = $4, error = NULL
            WHERE name = $1 AND view_version = $2 AND position = $3 AND position < $4 RETURNING 1"""
        if not self._database.execute_write(sql, name, tracking.view_version, tracking.previous_position, position):
            raise IntegrityError(f"the view {name} cannot advance from {tracking.previous_position} to {position}")

    def _to_view_tracking(self, name: str, position: int) -> ViewTracking:
        """Return the tracking that advances `name` from its current state, creating that state if needed."""
        sql = """INSERT INTO sendbook_views (name, position) VALUES ($1, 0)
            ON CONFLICT (name) DO UPDATE SET name = $1 RETURNING position, view_version"""
        [(previous_position, version)] = self._database.execute_write(sql, name)
        return ViewTracking(name, position, previous_position, version)

    @override
    def max_tracking_id(self, application_name: str) -> int | None:
        rows = self._database.fetch_rows("SELECT position FROM sendbook_views WHERE name = $1", application_name)
        return rows[0][0] if rows else None
