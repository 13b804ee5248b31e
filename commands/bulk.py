"""Retries or cancels all the deliveries that matched a query at a log position, one batch at a time.

A delivery that has been retried or has changed its status since that position is left alone. Repeating a command with
the same position therefore selects the same deliveries, and changes none of them twice.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import batched
from typing import Annotated

from pydantic import Field

from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.cancel import cancel_deliveries
from sendbook.commands.retry import Retried, RetryCommand
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.lifecycle import CLOSED, Status
from sendbook.ledger.domain.notification import InputModel
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.bulk_selection import select_as_of
from sendbook.projections.queries.past_holds import SelectionPoint
from sendbook.projections.queries.possible_arrivals import count_possible_arrivals
from sendbook.projections.queries.search import SearchQuery

# Called after each batch, with the number of deliveries matched so far.
type _ProgressCallback = Callable[[int], None]
# Takes a delivery as it was selected and as it is now. Returns its result if it must be left alone, or else None.
type _SkipRule = Callable[[Delivery, Delivery], str | None]


class RetryRate(InputModel):
    per_second: Annotated[float, Field(ge=0.001, le=1e9)]


@dataclass
class BulkResult:
    """`results` counts each result, and `refusals` each reason for "refused". A preview sets neither.

    `may_have_arrived` counts the matches that may already have reached their recipient. `position` is an opaque
    string that identifies the selection. Pass a preview's to the command, with the same filters.
    """

    matched: int = 0
    results: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    may_have_arrived: int = 0
    position: str = ""

    def add_refusal(self, reason: str) -> None:
        self.results["refused"] += 1
        self.refusals[reason] += 1


class _Batch:
    """`selected` has the deliveries as they were at the selection's position, by ID."""

    def __init__(self, selected: dict[bytes, Delivery], skip_rule: _SkipRule) -> None:
        self.selected = selected
        self._skip_rule = skip_rule
        # By ID, because a version conflict runs `is_eligible` again.
        self.skip_results: dict[bytes, str | None] = {}

    def is_eligible(self, delivery: Delivery) -> bool:
        result = self.skip_results[delivery.id] = self._skip_rule(self.selected[delivery.id], delivery)
        return result is None


class BulkCommand:
    """Selects the deliveries that matched `query` at `position`, which defaults to the head of the log."""

    def __init__(
        self,
        store: Store,
        view_runner: ViewRunner,
        query: SearchQuery,
        position: str | None,
        progress: _ProgressCallback | None,
    ) -> None:
        self._store = store
        self._progress = progress
        view_runner.advance_to_head()
        if position is None:
            point = SelectionPoint.from_current_state(store, query)
        else:
            point = SelectionPoint.from_token(store, query, position)
        # The log may have grown before `point` was read.
        view_runner.advance_to_head()
        self._position, self._token = point.position, point.to_token(store)
        self._first_positions = select_as_of(store, query, point)

    def build_preview(self) -> BulkResult:
        arrival_count = count_possible_arrivals(self._store, self._first_positions, self._position)
        return BulkResult(len(self._first_positions), may_have_arrived=arrival_count, position=self._token)

    def retry_all(self, command: RetryCommand, rate: RetryRate, allowed_channels: Collection[str] | None) -> BulkResult:
        """Retry the selection, with the due times spaced at `rate`. Refuse those outside `allowed_channels`."""
        summary, started_at_ms = BulkResult(position=self._token), self._store.database.get_time_ms()
        # The position identifies the command, so that its repeats share one rate.
        pace = (self._position, max(1, round(1_000_000 / rate.per_second)))
        for batch in self._iter_batches(summary, _get_retry_skip_result):
            ids = []
            for id, delivery in batch.selected.items():
                if allowed_channels is None or delivery.intent.channel in allowed_channels:
                    ids.append(id)
                else:
                    summary.add_refusal("its channel is not granted. The operator grants it with `sendbook keys grant`")
            due_times_ms = {
                id: started_at_ms + round(index * 1000 / rate.per_second)
                for index, id in enumerate(ids, start=summary.results["retrying"])
            }
            for result in command.retry_deliveries(due_times_ms, batch.is_eligible, pace):
                if isinstance(result, Retried):
                    summary.results[result.result] += 1
                else:
                    summary.add_refusal(result.rejection_reason)
        return summary

    def cancel_all(self, audit_info: AuditInfo) -> BulkResult:
        summary = BulkResult(position=self._token)
        for batch in self._iter_batches(summary, _get_cancel_skip_result):
            summary.results.update(cancel_deliveries(self._store, batch.selected, audit_info, batch.is_eligible))
        return summary

    def _iter_batches(self, summary: BulkResult, skip_rule: _SkipRule) -> Iterator[_Batch]:
        """Yield each batch. Once the caller has processed it, add its size and its skipped deliveries to `summary`."""
        for first_positions in batched(self._first_positions, MAX_BATCH_ITEMS, strict=False):
            deliveries = self._store.repository.get_deliveries_at(first_positions, self._position).values()
            by_position = {delivery.first_position: delivery for delivery in deliveries}
            batch = _Batch({by_position[first].id: by_position[first] for first in first_positions}, skip_rule)
            yield batch
            summary.matched += len(batch.selected)
            summary.may_have_arrived += sum(delivery.may_have_arrived for delivery in deliveries)
            summary.results.update(filter(None, batch.skip_results.values()))
            if self._progress:
                self._progress(summary.matched)


def _get_retry_skip_result(selected: Delivery, current: Delivery) -> str | None:
    if _was_retried(selected, current):
        return "already-retried"
    return None if _has_same_status(selected, current) else "changed"


def _get_cancel_skip_result(selected: Delivery, current: Delivery) -> str | None:
    if current.status is Status.CANCELLED and selected.status is not Status.CANCELLED:
        return "already-cancelled"
    # An attempt that started or failed since the preview must not exempt an open delivery.
    is_still_open = selected.phase is not CLOSED and current.phase is not CLOSED
    is_unchanged = is_still_open or _has_same_status(selected, current)
    return None if is_unchanged and not _was_retried(selected, current) else "changed"


def _was_retried(selected: Delivery, current: Delivery) -> bool:
    return len(current.retry_command_digests) > len(selected.retry_command_digests)


def _has_same_status(selected: Delivery, current: Delivery) -> bool:
    """Also compare the attempts, because a fallback step can resume and end again with no manual retry."""
    has_same_attempts = len(current.attempts) == len(selected.attempts)
    return has_same_attempts and (current.status, current.cause) == (selected.status, selected.cause)
