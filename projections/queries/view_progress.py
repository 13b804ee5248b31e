"""How far each view has processed the log."""

from typing import NamedTuple

from sendbook.ledger.store.store import Store

# A name that ends in " (next)" is a rebuild in progress.
_SELECT_VIEW_PROGRESS = """SELECT name, position, error,
    (SELECT recorded_at_ms FROM sendbook_log l WHERE l.position = v.position + 1)
    FROM sendbook_views v WHERE name NOT LIKE '% (next)' ORDER BY name"""


class ViewProgress(NamedTuple):
    name: str
    position: int
    error: str | None
    next_event_at_ms: int | None
    """The recording time of the first event that the view has not applied, or None if it is current."""


def list_view_progress(store: Store) -> list[ViewProgress]:
    """Return the progress of each built-in view and custom projection, ordered by name."""
    return [ViewProgress(*row) for row in store.database.fetch_rows(_SELECT_VIEW_PROGRESS)]
