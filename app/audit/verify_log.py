"""Verifies the log's positions, times and versions, and that each delivery's events are legal transitions."""

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.errors import IllegalTransition, StoreError, StoreUnavailable, quote_value
from sendbook.ledger.domain.lifecycle import DELIVERY_EVENT_TYPES
from sendbook.ledger.proofs.report import Verification
from sendbook.ledger.store.integrity import find_version_errors
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.event_batch import EventBatch

_DELIVERY_ONLY_EVENT_TYPES = DELIVERY_EVENT_TYPES - {ev.ContentErased.type}


class LogCheck:
    def __init__(self, store: Store, report: Verification) -> None:
        self._database = store.database
        self._report = report
        self._last_position = self._last_recorded_at_ms = 0
        if store.id_factory.compute_digest("ledger").hex() != store.id:
            text = "The ledger's secret doesn't match its ID, so keys and opt-outs are not recognised."
            report.add_problem("log", None, text)

    def check_rows(self, rows: list[LogRow]) -> None:
        """Check the next page of the log."""
        self._check_order(rows)
        self._report.events += len(rows)
        start, stop = rows[0].position, rows[-1].position
        for position in self._database.find_mistyped_events(start, stop):
            self._add_problem(position, "was rewritten: a column holds a value of another type")
        for position in find_version_errors(self._database, start, stop):
            self._add_problem(position, "doesn't follow the version before it in its stream")

    def _check_order(self, rows: list[LogRow]) -> None:
        """Check that positions are contiguous and that times never decrease."""
        for row in rows:
            position, expected_position = row.position, self._last_position + 1
            if position < expected_position:
                self._add_problem(position, "stands before the start of the log")
                continue
            if position == expected_position + 1:
                self._add_problem(expected_position, "is missing")
            elif position > expected_position:
                text = f"Events {expected_position} to {position - 1} are missing."
                self._report.add_problem("log", expected_position, text)
            if row.recorded_at_ms < self._last_recorded_at_ms:
                self._add_problem(position, "is dated earlier than the event before it")
            self._last_position, self._last_recorded_at_ms = position, row.recorded_at_ms

    def _add_problem(self, position: int, description: str) -> None:
        self._report.add_problem("log", position, f"Event {position} {description}.")


def replay_rows(store: Store, rows: list[LogRow], report: Verification) -> EventBatch:
    """Return `rows` as a batch, and report illegal events. If there are any, the batch has no usable transitions."""
    batch = EventBatch(store, rows)
    try:
        non_delivery_events = batch.non_delivery_events
    except StoreUnavailable:
        raise
    except (IllegalTransition, StoreError, TypeError) as error:
        _report_illegal_events(batch, report)
        if not report.has_problems("rules"):
            text = f"Events {batch.previous_position + 1} to {batch.last_position} can't be replayed: {error}"
            report.add_problem("rules", None, text)
        return batch
    for recorded in non_delivery_events:
        if recorded.event.type in _DELIVERY_ONLY_EVENT_TYPES:
            text = f"Event {recorded.position} belongs to a delivery that was never recorded."
            report.add_problem("rules", recorded.position, text)
    return batch


def _report_illegal_events(batch: EventBatch, report: Verification) -> None:
    """Replay `batch` one event at a time, to find the positions that made it fail."""
    first_positions = {row.first_position for row in batch.rows if row.type in _DELIVERY_ONLY_EVENT_TYPES}
    earlier_rows = batch.store.recorder.select_streams_at(first_positions, batch.previous_position)
    deliveries: dict[int, Delivery] = {}
    failed_streams = set()
    for row in (*earlier_rows, *batch.rows):
        position, first_position = row.position, row.first_position
        try:
            recorded = batch.store.mapper.to_domain_event(row)
            if first_position in first_positions and first_position not in failed_streams:
                recorded.mutate(deliveries.setdefault(first_position, Delivery(row.stream_id)))
            continue
        except IllegalTransition as error:
            description = f"breaks the rules: {error}"
        except StoreError, TypeError:
            description = f"can't be read as {quote_value(str(row.type))}."
        failed_streams.add(first_position)
        if position > batch.previous_position or not report.has_problems("rules"):
            report.add_problem("rules", position, f"Event {position} {description}")
