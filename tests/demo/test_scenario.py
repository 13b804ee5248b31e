"""The demo's report, and each delivery state in its scenario, with child processes and on both database backends."""

import os

import pytest

from sendbook.demo.worker import CHANNEL, CRASH_EXIT_STATUS, make_clock, open_ledger, run_worker_process
from sendbook.testing import ScriptedSink
from tests.support.cli import start_command, wait_for_command
from tests.support.ledgers import list_event_types


def test_json_report_is_deterministic_and_demo_leaves_no_files(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path), "SENDBOOK_DB": "user.db"}
    processes = [start_command("demo", "--json", cwd=tmp_path, env=environment) for _ in range(2)]
    first_result, second_result = map(wait_for_command, processes)
    assert first_result == second_result
    assert (first_result.status, first_result.err, list(tmp_path.iterdir())) == (0, "", [])
    report = first_result.json
    deliveries = [
        (delivery["kind"], delivery["outcomes"], delivery["sink_requests"], delivery["sink_copies"])
        for delivery in report.pop("deliveries")
    ]
    assert report == {
        "input": [2, 1, 3, 2, 4],
        "worker_exits": [75, 0],
        "recorded": 4,
        "duplicates": 1,
        "acknowledged": 3,
        "sink_ids": 3,
        "dead_letters": 1,
    }
    assert deliveries == [
        ("needs_attention", ["accepted"], 1, 1),
        ("completed", ["uncertain", "duplicate"], 2, 1),
        ("failed", ["transient", "accepted"], 2, 1),
        ("completed", ["transient"] * 3, 3, 0),
    ]


class DeliveryHarness:
    """Drives one delivery through the demo's ledger to a deduplicating sink."""

    def __init__(self, db, sink, ledger, clock):
        self.db, self.sink, self.ledger, self.clock = db, sink, ledger, clock
        self.id = ledger.send(key="event", channel=CHANNEL, body="{}").id

    def drain_queue(self, after="0s"):
        self.clock.advance(after)
        self.ledger.work(drain=True)

    def run_crashing_worker(self):
        assert run_worker_process(self.db, self.sink.url, minute=0, crash_key="event") == CRASH_EXIT_STATUS

    @property
    def delivery(self):
        return self.ledger.status(self.id)

    @property
    def event_types(self):
        return list_event_types(self.ledger, self.id)

    @property
    def sink_counts(self):
        """The number of requests that the sink received, and of copies that it accepted."""
        assert {request.id for request in self.sink.requests} <= {self.id}
        return len(self.sink.requests), len(self.sink.accepted)


@pytest.fixture
def harness(db):
    clock = make_clock(minute=0)
    with ScriptedSink(deduplicate=True) as sink, open_ledger(db, sink.url, clock) as ledger:
        yield DeliveryHarness(db, sink, ledger, clock)


def test_new_delivery_is_queued_without_attempts_until_worker_runs(harness):
    assert (harness.delivery.status, harness.delivery.attempts, harness.sink_counts) == ("queued", 0, (0, 0))
    harness.drain_queue()
    assert harness.sink_counts == (1, 1)


def test_transient_failure_is_recorded_and_retried(harness):
    harness.sink.script(503)
    harness.drain_queue()
    assert (harness.delivery.status, harness.sink_counts) == ("delayed", (1, 0))
    harness.drain_queue(after="1m")
    attempts = [(attempt.outcome, attempt.code) for attempt in harness.delivery.attempt_log]
    assert attempts == [("transient", "http-503"), ("accepted", None)]


def test_acknowledged_delivery_is_not_resent(harness):
    harness.drain_queue()
    harness.drain_queue(after="1d")
    assert harness.event_types == ["intent-recorded", "attempt-started", "sink-accepted", "acknowledged"]
    assert (harness.delivery.status, harness.sink_counts) == ("sent-to-provider", (1, 1))


def test_crash_before_acknowledgement_causes_resend_with_same_id(harness):
    harness.run_crashing_worker()
    assert (harness.event_types, harness.sink_counts) == (["intent-recorded", "attempt-started"], (1, 1))
    harness.drain_queue(after="1m")
    assert [request.id for request in harness.sink.requests] == [harness.id, harness.id]


def test_resend_of_accepted_id_is_acknowledged_as_duplicate_and_ends_retries(harness):
    harness.run_crashing_worker()
    assert run_worker_process(harness.db, harness.sink.url, minute=1) == 0
    harness.drain_queue(after="1d")
    assert harness.ledger.history(harness.id)[-1].text.startswith("Acknowledged as duplicate")
    assert (harness.delivery.attempts, harness.delivery.may_be_duplicated, harness.sink_counts) == (2, False, (2, 1))


def test_exhausted_retries_dead_letter_with_all_errors_until_manual_retry(harness):
    harness.sink.script(503, 408, 500)
    for _ in range(5):
        harness.drain_queue(after="1h")
    assert [attempt.code for attempt in harness.delivery.attempt_log] == ["http-503", "http-408", "http-500"]
    assert harness.delivery.dead_letter is True
    assert (harness.event_types[-1], harness.sink_counts) == ("dead-lettered", (3, 0))
    harness.ledger.retry(harness.id)
    harness.drain_queue()
    assert harness.sink_counts == (4, 1)


def test_out_of_order_input_is_delivered_in_sequence_order(harness):
    harness.drain_queue()
    for sequence in (2, 1, 3, 2, 4):
        harness.ledger.send(key=f"e{sequence}", channel=CHANNEL, data=sequence, ordering_key="task", sequence=sequence)
    harness.drain_queue()
    assert [request.json() for request in harness.sink.requests[1:]] == [1, 2, 3, 4]
