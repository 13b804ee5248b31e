"""Rebuilds what is derived from the log: the views, custom projections, the schedule and the Merkle tree."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from sendbook.commands.restore_schedule import restore_schedule
from sendbook.ledger.domain.errors import InvalidInput, quote_value, suggest_closest_match
from sendbook.ledger.store import schema
from sendbook.ledger.store.merkle_tree import MerkleTreeStore
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ProgressCallback, ViewRunner
lazy from sendbook.projections.engine.custom_registry import ProjectionRegistry

_SCHEDULE = "schedule"
_TREE = "tree"


class Rebuilt(NamedTuple):
    """`views` names everything that was rebuilt, and `events` is the log position that the views reached."""

    views: list[str]
    events: int
    schedule_rows_restored: int


def list_built_in_names(view_runner: ViewRunner) -> list[str]:
    """Return the names that `rebuild_ledger` accepts besides those of custom projections."""
    return [*view_runner.views, _SCHEDULE, _TREE]


def rebuild_ledger(
    store: Store,
    view_runner: ViewRunner,
    get_projections: Callable[[], ProjectionRegistry],
    view: str | None,
    lease_ms: int,
    progress: ProgressCallback | None,
) -> Rebuilt:
    """Rebuild `view`, or everything if it is None.

    `get_projections` imports the user's modules and may fail, so it is called only when needed, and as late as it can.
    """
    built_in_names = list_built_in_names(view_runner)
    if view is not None and view not in built_in_names and view not in get_projections().runners:
        known_names = [*built_in_names, *get_projections().runners]
        suggestion = suggest_closest_match(view, known_names) or f" Known: {', '.join(known_names)}."
        raise InvalidInput(f"unknown view {quote_value(view)}.{suggestion}")
    names = built_in_names if view is None else [view]
    # A missing schedule table is recreated below. Left empty, it would hide every pending delivery.
    if not schema.has_schedule_tables(store.database) and _SCHEDULE not in names:
        names.append(_SCHEDULE)
    schema.restore_working_tables(store.database)
    with _rebuild_tree(store) if _TREE in names else nullcontext():
        view_runner.rebuild_views([view_runner.views[name] for name in names if name in view_runner.views], progress)
        event_count = view_runner.advance_to_head()
        restored_count = restore_schedule(store, lease_ms) if _SCHEDULE in names else 0
    if view is None:
        names = [*built_in_names, *get_projections().runners]
    if custom_names := [name for name in names if name not in built_in_names]:
        get_projections().rebuild_projections(custom_names, progress)
    return Rebuilt(names, event_count, restored_count)


@contextmanager
def _rebuild_tree(store: Store) -> Iterator[None]:
    """Rebuild the Merkle tree after the block, or concurrently if the block has a database server to wait for."""
    tree = MerkleTreeStore(store.recorder)
    if store.database.is_in_process:
        yield
        tree.rebuild_tree()
    else:
        with ThreadPoolExecutor(1, "sendbook-tree") as executor:
            future = executor.submit(tree.rebuild_tree)
            yield
            future.result()
