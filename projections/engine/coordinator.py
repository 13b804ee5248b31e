"""Decides which range of the log each view needs next, and when to rebuild a view and swap in its replacement.

Many processes may advance the same view concurrently. Only the first to commit a batch applies it.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from sendbook.ledger.domain.errors import StoreError, StoreUnavailable
from sendbook.ledger.store.backends.base import LOCK_TIMEOUT_SECONDS
from sendbook.ledger.store.recorder import MAX_POSITION, LogRecorder
from sendbook.projections.engine.table_manager import LIVE, NEXT, TableSet, ViewStates, ViewTableManager
from sendbook.projections.engine.view import ViewSchema

_SWAP_RETRY_INTERVAL_SECONDS = 0.1


class NewerViewError(StoreError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f'the view "{name}" was built by newer code than this process runs. '
            f"Upgrade, or go back to this version with `sendbook rebuild {name}`."
        )


class BatchApplier[V: ViewSchema](Protocol):
    def apply_batch(self, views: list[V], table_set: TableSet, after: int, max_events: int) -> None:
        """Apply up to `max_events` events that follow the position `after`, at which all of `views` are.

        Commit each view's rows together with its position. The applier chooses the batch size within that limit.
        """


class ViewCoordinator[V: ViewSchema]:
    def __init__(
        self, recorder: LogRecorder, table_manager: ViewTableManager, views: Sequence[V], applier: BatchApplier[V]
    ) -> None:
        self._recorder = recorder
        self._table_manager = table_manager
        self._views = list(views)
        self._applier = applier
        # The lock only avoids duplicate work. A forked child needs its own, as the parent's might never be released.
        self._locks_by_pid: dict[int, threading.Lock] = {}
        self._has_checked_tables = False

    def advance_to_head(self, until: int | None = None) -> int:
        """Advance every view to the position `until`, by default the head of the log, and return that position."""
        until = self._recorder.get_head_position() if until is None else until
        while self.apply_next_batch(until):
            pass
        return until

    def apply_next_batch(self, until: int) -> bool:
        """Apply one batch to the views that are furthest behind. Return False if all had already reached `until`."""
        with self._locks_by_pid.setdefault(os.getpid(), threading.Lock()):
            try:
                return self._upgrade_or_advance_views(until)
            except StoreError as error:
                if error.retryable or not self._recreate_dropped_tables():
                    raise
                return True

    def rebuild_views(self, views: Iterable[V], progress: Callable[[int, int], None] | None) -> None:
        """Replay the log into new tables while the old ones serve, then swap. An interrupted rebuild resumes."""
        views = list(views)
        self._table_manager.begin_builds(views, force=True)
        head = self._recorder.get_head_position()
        while views:
            states = self._table_manager.load_states()
            next_views = states.filter_current(views, NEXT)
            live_views = [view for view in states.filter_current(views, LIVE) if view not in next_views]
            if progress:
                positions = [states.get_state(view, NEXT).position for view in next_views]
                positions += [states.get_state(view, LIVE).position for view in live_views]
                progress(min([head, *positions]), head)
            if next_views:
                self._advance_replacements(next_views, head)
            elif not self._advance_lagging_views(live_views, LIVE, states, head):
                return

    def _upgrade_or_advance_views(self, until: int) -> bool:
        """Do one step: repair dropped tables, else build the views whose version has increased, else apply a batch."""
        states = self._table_manager.load_states()
        outdated_views = [view for view in self._views if states.get_state(view).version < view.version]
        for view in self._views:
            if states.get_state(view, NEXT if view in outdated_views else LIVE).version > view.version:
                raise NewerViewError(view.name)
        if not self._has_checked_tables and self._recreate_dropped_tables():
            return True
        if not outdated_views:
            return self._advance_lagging_views(self._views, LIVE, states, until)
        if any(states.get_state(view, NEXT).version < view.version for view in outdated_views):
            self._table_manager.begin_builds(outdated_views, force=False)
        else:
            self._advance_replacements(outdated_views, until)
        return True

    def _recreate_dropped_tables(self) -> bool:
        has_recreated = self._table_manager.recreate_dropped_tables(self._views)
        self._has_checked_tables = True
        return has_recreated

    def _advance_lagging_views(self, views: list[V], table_set: TableSet, states: ViewStates, until: int) -> bool:
        """Apply one batch to the views with the lowest position. Return False if that is not below `until`."""
        positions = [states.get_state(view, table_set).position for view in views]
        after = min(positions, default=until)
        if after >= until:
            return False
        lagging_views = [view for view, position in zip(views, positions, strict=True) if position == after]
        # Ending the batch at another view's position lets them share every later batch.
        max_events = min((position - after for position in positions if position > after), default=MAX_POSITION)
        self._applier.apply_batch(lagging_views, table_set, after, max_events)
        return True

    def _advance_replacements(self, views: list[V], until: int) -> None:
        """Apply one batch to the NEXT tables, and swap them in once they catch up. Another process may swap first."""
        states = self._table_manager.load_states()
        until = max(until, self._get_max_live_position(views, states))
        self._advance_lagging_views(states.filter_current(views, NEXT), NEXT, states, until)
        states = self._table_manager.load_states()
        if all(states.get_state(view, NEXT).position >= until for view in states.filter_current(views, NEXT)):
            self._swap_with_retries(views)

    def _swap_with_retries(self, views: list[V]) -> None:
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while True:
            try:
                return self._swap_replacements(views)
            except StoreUnavailable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_SWAP_RETRY_INTERVAL_SECONDS)

    def _swap_replacements(self, views: list[V]) -> None:
        with self._table_manager.lock_views(views):
            states = self._table_manager.load_states()
            next_views = states.filter_current(views, NEXT)
            # A reader may just have advanced the live tables, and the swap must not move it back in the log.
            live_position = self._get_max_live_position(next_views, states)
            while self._advance_lagging_views(next_views, NEXT, states, live_position):
                states = self._table_manager.load_states()
            self._table_manager.swap_tables(next_views)

    def _get_max_live_position(self, views: list[V], states: ViewStates) -> int:
        max_position = max((states.get_state(view).position for view in views), default=0)
        # A position beyond the head is corrupt, and must not prevent the rebuild that repairs it.
        return min(max_position, self._recorder.get_head_position())
