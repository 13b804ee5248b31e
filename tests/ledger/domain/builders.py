"""Builders for domain tests: apply past events, run a command, and assert the new events."""

from random import Random

import pytest

from sendbook import IllegalTransition, Promises
from sendbook.ledger.domain import attempts, interventions, receipt_rules
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.retry import RetryProfile
from tests.support.events import decode_event, encode_event

SECOND_MS, MINUTE_MS, HOUR_MS = 1000, 60_000, 3_600_000
START_MS = 1_800_000_000_000
EXPIRY_MS = START_MS + 24 * HOUR_MS
PROFILE = RetryProfile(
    max_attempts=3,
    base_ms=10 * SECOND_MS,
    cap_ms=MINUTE_MS,
    max_retry_after_ms=HOUR_MS,
    expire_after_ms=24 * HOUR_MS,
    max_uncertain_resends=1,
)
_random = Random(0)


def make_intent(**fields):
    defaults = {"channel": "email", "profile": PROFILE, "expires_at": EXPIRY_MS, "size": 1, "message_digest": b""}
    return ev.IntentRecorded(**defaults | fields)


def make_started(attempt=1, **fields):
    return ev.AttemptStarted(attempt=attempt, scheduled_at=START_MS, **fields)


def make_failed(attempt=1, outcome="transient"):
    return ev.AttemptFailed(attempt=attempt, outcome=outcome, took_ms=1, code="503")


def make_timed_out(attempt=1):
    return ev.AttemptUncertain(attempt=attempt, review_at=START_MS, took_ms=1, code="timeout")


def make_lease_expired(attempt=1):
    return ev.AttemptUncertain(attempt=attempt, review_at=START_MS, code="lease-expired")


def make_accepted(attempt=1, **fields):
    return ev.SinkAccepted(attempt=attempt, took_ms=1, **fields)


def make_receipt(kind, **fields):
    return ev.ReceiptRecorded(kind=kind, identity=_random.randbytes(16), **fields)


def make_retry_authorized(**fields):
    return ev.RetryAuthorized(actor="ana", due_at=START_MS, expires_at=EXPIRY_MS, **fields)


RETRY_SCHEDULED = ev.RetryScheduled(due_at=START_MS)
ACKNOWLEDGED = ev.Acknowledged()
CANCELLED = ev.Cancelled(actor="ana")
DEAD_LETTERED = ev.DeadLettered(cause="content-rejected", errors=())


def build_scenario(*events, **capabilities):
    return Scenario(events, Promises(**capabilities))


class Scenario:
    """One delivery and a clock. `new_events` and `result` are those of the latest command."""

    def __init__(self, events, capabilities):
        self.delivery = Delivery(bytes(15) + b"\1")
        self.capabilities = capabilities
        self.now_ms = START_MS
        self.new_events = []
        self.apply_events(*events)

    def apply_events(self, *events):
        for event in filter(None, events):
            # Round-trip the event through its stored form, as a replay does.
            self.delivery.apply_event(decode_event(event.type, encode_event(event)), self.now_ms, 1)
            self.new_events.append(event)

    def advance_time(self, duration_ms):
        self.now_ms += duration_ms
        return self

    def run_command(self, command, *arguments, **options):
        self.new_events = []
        self.result = command(self, *arguments, **options)
        return self

    def assert_rejected(self, command, *arguments, match, **options):
        with pytest.raises(IllegalTransition, match=match):
            self.run_command(command, *arguments, **options)
        assert self.new_events == []

    def assert_events(self, *expected_types, **last_event_fields):
        assert [event.type for event in self.new_events] == list(expected_types)
        assert {name: getattr(self.new_events[-1], name) for name in last_event_fields} == last_event_fields
        return self

    def assert_status(self, status, **attributes):
        assert self.delivery.status == status
        assert {name: getattr(self.delivery, name) for name in attributes} == attributes
        return self


# Commands for `Scenario.run_command`.


def start_attempt(scenario, suppression_source=None):
    event = attempts.start_attempt(scenario.delivery, scenario.now_ms, scenario.capabilities, suppression_source)
    scenario.apply_events(event)


def decide_next_event(scenario):
    event = attempts.decide_next_event(scenario.delivery, scenario.now_ms, scenario.capabilities, get_min_jitter)
    scenario.apply_events(event)


def report_result(scenario, outcome, attempt=1):
    event = attempts.record_result(scenario.delivery, attempt, outcome, 1, scenario.now_ms, scenario.capabilities)
    scenario.apply_events(event)
    decide_next_event(scenario)


def expire_lease(scenario):
    scenario.apply_events(attempts.expire_lease(scenario.delivery, scenario.now_ms, scenario.capabilities))
    decide_next_event(scenario)


def record_lookup(scenario, outcome, attempt=1):
    scenario.apply_events(*attempts.record_lookup(scenario.delivery, attempt, outcome, scenario.now_ms, get_min_jitter))
    decide_next_event(scenario)


def receive_receipt(scenario, receipt_event, generation=None):
    if receipt_rules.can_match_delivery(scenario.delivery, receipt_event.kind, generation):
        scenario.apply_events(*receipt_rules.record_receipt(scenario.delivery, receipt_event, generation))
        scenario.apply_events(attempts.acknowledge_delivery(scenario.delivery))


def cancel_delivery(scenario):
    result, event = interventions.cancel_delivery(scenario.delivery, "ana")
    scenario.apply_events(event)
    return result


def retry_delivery(scenario, suppression_source=None, **options):
    request = interventions.RetryRequest("ana", scenario.now_ms, **options)
    scenario.apply_events(interventions.authorize_retry(scenario.delivery, request, suppression_source))


def get_min_jitter():
    return 0
