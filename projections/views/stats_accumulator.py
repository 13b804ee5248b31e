"""Computes what one batch adds to the counters. Each event counts in the minute in which it was recorded.

A batch has each delivery in its state at the end of the batch or later, so the state before an event is unknown.
The events of a plain success need none. From the first other event on, `DeliveryCounter` counts the delivery.
"""

from collections import defaultdict

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.events import Acknowledged, AttemptStarted, IntentRecorded, SinkAccepted
from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.domain.transition import DeliveryTransition
from sendbook.projections.engine.event_batch import EventBatch
from sendbook.projections.views.counter_table import LONGEST_WAIT_COLUMN
from sendbook.projections.views.delivery_counter import DeliveryCounter, Increment, count_latency

MINUTE_MS = 60_000
THROUGHPUT_COLUMNS = ("recorded", "attempts", "waited_ms", "longest_wait_ms", "first_accepted", "sent")
_RECORDED, _ATTEMPTS, _WAITED_MS, _LONGEST_WAIT_MS, _FIRST_ACCEPTED, _SENT = range(len(THROUGHPUT_COLUMNS))
EVENT_COUNTER_COLUMNS = ("n", "total_ms")
_COUNT, _TOTAL_MS = range(len(EVENT_COUNTER_COLUMNS))
_STATUS_INDEX = frozendict({status: index for index, status in enumerate(Status)})
_REPEATED_KEY_MEASURES = frozendict({ev.DuplicateIgnored.type: "duplicates", ev.ConflictRefused.type: "conflicts"})
_THROUGHPUT_INDEX = frozendict({column: index for index, column in enumerate(THROUGHPUT_COLUMNS)})
_PLAIN_STATUSES = frozenset({Status.QUEUED, Status.SENDING, Status.SENT})
_SENT_STATUS = Status.SENT  # Attribute lookups on an enum class are slow.


class StatsAccumulator:
    """Each attribute maps a key to the deltas of its table's counter columns, as a list for speed."""

    throughput_counters: dict[tuple[str, int, str], list[int]]
    """By tenant, minute and channel."""
    event_counters: dict[tuple[str, int, str, str], list[int]]
    """By tenant, minute, channel and measure."""
    status_totals: dict[tuple[str, str], list[int]]
    """By tenant and channel."""

    def __init__(self, batch: EventBatch) -> None:
        self.throughput_counters = defaultdict(lambda: [0] * len(THROUGHPUT_COLUMNS))
        self.event_counters = defaultdict(lambda: [0, 0])
        self.status_totals = defaultdict(lambda: [0] * len(_STATUS_INDEX))
        replays = [
            (transition, position)
            for transition in batch.transitions.values()
            if (position := self._count_plain_events(transition))
        ]
        if replays:
            self._count_by_replay(batch, replays)
        for recorded in batch.non_delivery_events:
            if isinstance(event := recorded.event, ev.RepeatedKeyEvent):
                minute, measure = recorded.recorded_at_ms // MINUTE_MS, _REPEATED_KEY_MEASURES[event.type]
                self.event_counters[event.tenant or "", minute, event.channel, measure][_COUNT] += 1

    def _count_plain_events(self, transition: DeliveryTransition) -> int | None:
        """Count the status and the leading events of a plain success. Return the position of the next event, if any."""
        delivery, previous_status = transition.delivery, transition.previous_status
        intent = delivery.intent
        tenant, channel = intent.tenant or "", intent.channel
        totals = self.status_totals[tenant, channel]
        totals[_STATUS_INDEX[transition.status]] += 1
        if previous_status:
            totals[_STATUS_INDEX[previous_status]] -= 1
            has_repeated = transition.attempt_count > 1 or delivery.retry_command_digests or delivery.release_count
            if has_repeated or previous_status not in _PLAIN_STATUSES:
                return transition.events[0].position
        minute_end_ms = 0
        for recorded in transition.events:
            recorded_at_ms, event = recorded.recorded_at_ms, recorded.event
            if type(event) is Acknowledged:
                continue
            if type(event) is IntentRecorded:
                column = _RECORDED
            elif type(event) is AttemptStarted and not event.may_duplicate:
                column = _ATTEMPTS
            elif type(event) is SinkAccepted:
                if event.source != "reply" or event.duplicate or previous_status is _SENT_STATUS:
                    return recorded.position
                column = _SENT
            elif type(event) is ev.ReceiptRecorded and event.kind == "delivered" and len(delivery.receipts) == 1:
                self._add_increment(tenant, channel, count_latency(delivery, event, recorded_at_ms))
                continue
            else:
                return recorded.position
            if recorded_at_ms >= minute_end_ms:
                minute = recorded_at_ms // MINUTE_MS
                minute_end_ms, counters = (minute + 1) * MINUTE_MS, self.throughput_counters[tenant, minute, channel]
            counters[column] += 1
            if column == _SENT:
                counters[_FIRST_ACCEPTED] += 1
            elif type(event) is AttemptStarted:
                # If `send_at` was in the past, the wait starts when the delivery was recorded.
                due_at_ms = event.scheduled_at
                wait_ms = recorded_at_ms - (due_at_ms if due_at_ms > delivery.recorded_at else delivery.recorded_at)
                counters[_WAITED_MS] += wait_ms
                if wait_ms > counters[_LONGEST_WAIT_MS]:
                    counters[_LONGEST_WAIT_MS] = wait_ms
        return None

    def _count_by_replay(self, batch: EventBatch, replays: list[tuple[DeliveryTransition, int]]) -> None:
        """Count each transition's events from the position that is paired with it."""
        first_positions = [
            transition.delivery.first_position for transition, _ in replays if transition.previous_status
        ]
        earlier_events: dict[int, list[RecordedEvent]] = defaultdict(list)
        for row in batch.store.recorder.select_streams_at(first_positions, batch.previous_position):
            earlier_events[row.first_position].append(batch.store.mapper.to_domain_event(row))
        for transition, start_position in replays:
            delivery = transition.delivery
            counter, tenant, channel = DeliveryCounter(delivery.id), delivery.intent.tenant, delivery.intent.channel
            for recorded in (*earlier_events[delivery.first_position], *transition.events):
                increments = counter.count_event(recorded)
                if recorded.position >= start_position:
                    for increment in increments:
                        self._add_increment(tenant or "", channel, increment)

    def _add_increment(self, tenant: str, channel: str, increment: Increment) -> None:
        time_ms, measure, amount, total_ms = increment
        key = (tenant, time_ms // MINUTE_MS, channel)
        if (index := _THROUGHPUT_INDEX.get(measure)) is None:
            counters = self.event_counters[*key, measure]
            counters[_COUNT] += amount
            counters[_TOTAL_MS] += total_ms
        else:
            counters = self.throughput_counters[key]
            counters[index] = (
                max(counters[index], amount) if measure == LONGEST_WAIT_COLUMN else counters[index] + amount
            )
