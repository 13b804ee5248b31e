"""A finished run as plain data. The log is parsed without the product's aggregates, so as not to share their bugs."""

from bisect import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from hashlib import sha256
from math import inf
from typing import NamedTuple

from pydantic_core import from_json

from sendbook.ledger.domain.identity import get_delivery_id
from tests.simulation.history import list_delivery_ids
from tests.simulation.settings import URL_CHANNEL
from tests.simulation.suppression_model import Scope, SuppressionModel
from tests.support.internals import get_store

_CYCLE_START_TYPES = frozenset({"intent-recorded", "retry-authorized", "fallback-started"})
_TERMINAL_TYPES = frozenset({"acknowledged", "dead-lettered", "expired", "suppressed", "cancelled"})
_RESULT_TYPES = frozenset({"sink-accepted", "attempt-failed", "attempt-uncertain"})
_SUPPRESSION_KEY_FIELDS = (
    *("tenant", "all_tenants", "category", "medium", "channel", "suppression_group"),
    *("source", "origin", "receipt"),
)


class Event(NamedTuple):
    position: int
    recorded_at_ms: int
    type: str
    data: dict

    @property
    def generation(self):
        return self.data.get("edition", 1)


@dataclass(slots=True)
class AttemptCycle:
    """The part of a delivery from an intent, a fallback or an authorized retry to the next terminal event."""

    start_position: int
    generation: int
    due_at_ms: int
    expires_at_ms: int
    budget_position: int
    """The start of the cycle whose attempt and resend budgets it uses. A resumed fallback step gets no new ones."""
    attempt_starts: list[Event] = field(default_factory=list)
    terminal_event: Event | None = None
    end_position: float = inf
    """The first position at which it has a terminal event and no attempt in flight."""

    def is_open_at(self, position):
        return self.start_position < position < self.end_position


class GroupMember(NamedTuple):
    sequence: int
    id: str
    cycle: AttemptCycle

    @property
    def rank(self):
        return self.sequence, self.cycle.due_at_ms


def _start_cycle(event, previous):
    due_at_ms = event.data.get("due_at") or event.data.get("send_at") or event.recorded_at_ms
    cycle = AttemptCycle(event.position, event.generation, due_at_ms, event.data["expires_at"], event.position)
    if event.data.get("resumed"):
        cycle.generation, cycle.budget_position = previous.generation, previous.budget_position
    return cycle


class DeliveryTrace:
    """The events of one delivery. `attempt_starts` and `cycle_by_attempt` are keyed by attempt number."""

    __slots__ = ("attempt_starts", "cycle_by_attempt", "cycles", "events", "id", "intent")

    def __init__(self, id, events):
        self.id, self.events, self.intent = id, events, events[0].data
        self.cycles, self.attempt_starts, self.cycle_by_attempt = [], {}, {}
        in_flight = None
        for event in events:
            if event.type in _CYCLE_START_TYPES:
                cycle = _start_cycle(event, self.cycles[-1] if self.cycles else None)
                self.cycles.append(cycle)
            elif event.type == "attempt-started":
                in_flight = event.data["attempt"]
                cycle.attempt_starts.append(event)
                self.attempt_starts[in_flight], self.cycle_by_attempt[in_flight] = event, cycle
            elif event.type == "attempt-released":
                cycle.attempt_starts.pop()
                del self.attempt_starts[in_flight], self.cycle_by_attempt[in_flight]
                in_flight = None
            elif event.type in _TERMINAL_TYPES:
                cycle.terminal_event = cycle.terminal_event or event
            elif event.type in _RESULT_TYPES and event.data.get("attempt") == in_flight and "source" not in event.data:
                in_flight = None
            if cycle.terminal_event and in_flight is None and cycle.end_position == inf:
                cycle.end_position = event.position

    @property
    def active_cycles(self):
        """The cycles in which it may be attempted. A later target of a fallback chain is first on standby."""
        return self.cycles[1:] if "fallback" in self.intent and "index" in self.intent else self.cycles

    def count_budgeted_attempts(self, cycle):
        return sum(len(other.attempt_starts) for other in self.cycles if other.budget_position == cycle.budget_position)

    def list_events(self, event_type):
        return [event for event in self.events if event.type == event_type]

    def get_handoff_key(self, generation):
        return self.id if generation == 1 else f"{self.id}-{generation}"

    def find_lease_expiry(self, attempt):
        """Return the event that records the expiry of the lease of attempt number `attempt`, or None."""
        expiries = (event for event in self.list_events("attempt-uncertain") if "took_ms" not in event.data)
        return next((event for event in expiries if event.data["attempt"] == attempt), None)

    def was_sent_after_lease_expiry(self, request):
        expiry = self.find_lease_expiry(request.attempt)
        return expiry is not None and expiry.position <= request.head_position

    def was_reported(self, attempt):
        return any("took_ms" in event.data and event.data["attempt"] == attempt for event in self.events)


class RunTrace:
    """The input of every check: the log, the statuses, the sink's requests and the callers' history."""

    def __init__(self, simulation):
        self.ledger, self.history = simulation.ledger, simulation.history
        self.notifications, self.requests = simulation.application.notifications, simulation.sink.requests
        self.statuses = {status.id: status for status in self.ledger.list()}
        self.event_count = simulation.get_head_position()
        streams, self.log_digest = _read_log(self.ledger)
        self.deliveries, self._recipient_streams, self._pause_streams = {}, {}, []
        for stream_id, events in streams.items():
            if events[0].type == "intent-recorded":
                self.deliveries[stream_id.hex()] = DeliveryTrace(stream_id.hex(), events)
            elif events[0].type == "channel-paused":
                self._pause_streams.append((events[0].data["channel"], [event.position for event in events]))
            else:
                self._recipient_streams[stream_id] = events
        self.judged_counts = Counter()
        """The number of cases in which each check could have found a violation."""
        self.notification_by_id = self._map_notifications(simulation.application)
        self.ordering_groups = self._collect_ordering_groups()
        self.suppression_model = SuppressionModel(self)

    def _map_notifications(self, application):
        """Return the caller's notification for each delivery in the log, whether or not its send was confirmed."""
        compute_id, notifications = get_store(self.ledger).id_factory.compute_notification_id, {}
        for notification in (*application.notifications, *application.inbox_notifications):
            if (ids := self.history.confirmed_ids.get(notification["key"])) is None:
                first_id = get_delivery_id(compute_id(notification.get("tenant"), notification["key"]), 0).hex()
                ids = list_delivery_ids(first_id, len(notification.get("targets", [notification])))
            notifications.update((id, notification) for id in ids if id in self.deliveries)
        return notifications

    def _collect_ordering_groups(self):
        """Return the lists of GroupMember objects that share a tenant, an ordering key, a channel and a destination."""
        groups = defaultdict(list)
        for id, notification in self.notification_by_id.items():
            if "ordering_key" in notification:
                delivery = self.deliveries[id]
                channel = delivery.intent["channel"]
                for cycle in delivery.active_cycles:
                    destination = (
                        self.get_address(delivery, cycle.start_position + 1) if channel == URL_CHANNEL else None
                    )
                    group = groups[notification["tenant"], notification["ordering_key"], channel, destination]
                    group.append(GroupMember(notification["sequence"], id, cycle))
        return list(groups.values())

    def get_target(self, delivery):
        """Return the mapping with the `channel` and the `to` that the caller gave for `delivery`."""
        notification = self.notification_by_id[delivery.id]
        return notification["targets"][delivery.intent.get("index", 0)] if "targets" in notification else notification

    def get_address(self, delivery, position):
        """Return the address of `delivery` at `position`, which an operator's retry may have corrected."""
        to = self.get_target(delivery)["to"]
        for event in delivery.list_events("retry-authorized") if len(delivery.cycles) > 1 else ():
            if event.position < position and event.data.get("new_address"):
                to = self.history.calls_by_actor[event.data["actor"]].arguments["to"]
        return to

    def list_siblings(self, delivery):
        return [self.deliveries[id] for id in list_delivery_ids(delivery.id, delivery.intent.get("targets", 1))]

    def iter_sent_deliveries(self):
        """Yield each delivery with its requests, if all are in the log. The check of promise 2 reports the rest."""
        for id, requests in self.requests.items():
            delivery = self.deliveries.get(id)
            if delivery and all(request.attempt in delivery.attempt_starts for request in requests):
                yield delivery, requests

    def has_arrived(self, delivery, max_start_position=inf):
        """Return whether an attempt that started by `max_start_position` ever produced a copy that did not bounce."""
        copies = (request for request in self.requests.get(delivery.id, ()) if request.is_copy)
        starts = (delivery.attempt_starts.get(copy.attempt) for copy in copies if copy.receipt_kind != "bounced")
        return any(start is None or start.position <= max_start_position for start in starts)

    def has_receipt(self, id, request):
        return any(
            event.data["kind"] == request.receipt_kind and event.data["provider_id"] == f"{id}.{request.attempt}"
            for event in self.deliveries[id].list_events("receipt-recorded")
        )

    def was_paused(self, channel, position):
        # Pause and resume events alternate in their stream.
        return any(
            name in (channel, "*") and bisect(positions, position) % 2 for name, positions in self._pause_streams
        )

    def was_suppressed(self, to, intent, position):
        """Return whether the log has a suppression of `to` that covers `intent` and was in force at `position`."""
        entries = {}
        for event in self._recipient_streams.get(get_store(self.ledger).id_factory.compute_recipient_id(to), ()):
            key = tuple(map(event.data.get, _SUPPRESSION_KEY_FIELDS))
            if event.position < position and event.type == "recipient-suppressed":
                entries[key] = event.data
            elif event.position < position and event.type == "suppression-lifted":
                entries.pop(key, None)
        return any(Scope.parse_event_data(data).covers_intent(intent) for data in entries.values())


def _read_log(ledger):
    """Return the events of each stream by its ID, and a SHA-256 digest of the log."""
    streams, digest = defaultdict(list), sha256()
    for rows in get_store(ledger).recorder.iter_pages():
        for row in rows:
            streams[row.stream_id].append(Event(row.position, row.recorded_at_ms, row.type, from_json(row.data)))
            digest.update(b"%d%s%s%s" % (row.recorded_at_ms, row.stream_id, row.type.encode(), row.data))
    return streams, digest.hexdigest()
