"""The scenario of `sendbook demo`: duplicate and out-of-order input, a worker crash, a retry and a dead letter."""

import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sendbook.client import Ledger
from sendbook.demo.worker import CHANNEL, make_clock, open_ledger, run_worker_process
from sendbook.ledger.domain import events as ev
from sendbook.projections.queries.status import DeliveryStatus
from sendbook.testing.sink import ScriptedSink


class _DemoNotification(NamedTuple):
    key: str
    kind: str
    error_statuses: tuple[int, ...] = ()
    """The HTTP statuses that the sink returns before it accepts the message."""


_NOTIFICATION_BY_SEQUENCE = frozendict(
    {
        1: _DemoNotification("evt-attention-001", "needs_attention"),
        2: _DemoNotification("evt-completed-002", "completed"),
        3: _DemoNotification("evt-failed-003", "failed", (503,)),
        4: _DemoNotification("evt-completed-004", "completed", (503, 500, 503)),
    }
)
_INPUT_SEQUENCES = (2, 1, 3, 2, 4)
_CRASH_KEY = "evt-completed-002"


def run_scenario(on_step: Callable[[str], object]) -> dict[str, Any]:
    """Run the scenario on a temporary ledger, and return a report that is identical on every run.

    `on_step` receives a line of text that describes each step.
    """
    with tempfile.TemporaryDirectory(prefix="sendbook-demo-") as directory:
        db = str(Path(directory, "demo.db"))
        with ScriptedSink(deduplicate=True) as sink, open_ledger(db, sink.url, make_clock(minute=0)) as ledger:
            on_step(f"Recording the input, which arrives in the order {', '.join(map(str, _INPUT_SEQUENCES))}.")
            _record_input(ledger, sink)
            on_step(f"Starting a worker that stops dead once the sink has accepted {_CRASH_KEY}.")
            crash_status = run_worker_process(db, sink.url, minute=1, crash_key=_CRASH_KEY)
            on_step(f"It exited with status {crash_status}. Starting another, a minute later by the demo's clock.")
            restart_status = run_worker_process(db, sink.url, minute=2)
            on_step(f"It exited with status {restart_status}.")
            return _build_report(ledger, sink, [crash_status, restart_status])


def _record_input(ledger: Ledger, sink: ScriptedSink) -> None:
    for sequence in _INPUT_SEQUENCES:
        key, kind, error_statuses = _NOTIFICATION_BY_SEQUENCE[sequence]
        data = {"event": key}
        sent = ledger.send(key=key, channel=CHANNEL, kind=kind, data=data, ordering_key="task", sequence=sequence)
        if not sent.duplicate:
            sink.script(*error_statuses, id=sent.id)


def _build_report(ledger: Ledger, sink: ScriptedSink, exit_statuses: list[int]) -> dict[str, Any]:
    event_counts = Counter(entry.type for entry in ledger.events())
    deliveries = [ledger.status(notification.key) for notification in _NOTIFICATION_BY_SEQUENCE.values()]
    return {
        "input": _INPUT_SEQUENCES,
        "worker_exits": exit_statuses,
        "recorded": event_counts[ev.IntentRecorded.type],
        "duplicates": event_counts[ev.DuplicateIgnored.type],
        "acknowledged": event_counts[ev.Acknowledged.type],
        "sink_ids": len(sink.accepted),
        "dead_letters": sum(delivery.dead_letter for delivery in deliveries),
        "deliveries": [_describe_delivery(ledger, sink, delivery) for delivery in deliveries],
    }


def _describe_delivery(ledger: Ledger, sink: ScriptedSink, delivery: DeliveryStatus) -> dict[str, Any]:
    return {
        **delivery.model_dump(include={"id", "key", "kind", "status", "attempts", "dead_letter", "may_be_duplicated"}),
        "outcomes": [attempt.outcome for attempt in delivery.attempt_log],
        "sink_requests": sum(request.id == delivery.id for request in sink.requests),
        "sink_copies": sink.accepted.count(delivery.id),
        "history": [line.model_dump(include={"type", "at", "text"}) for line in ledger.history(delivery.id)],
    }
