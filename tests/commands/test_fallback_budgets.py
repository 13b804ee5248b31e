"""The time budgets and expiries of a fallback chain, and the status that stands for it."""

import sqlite3
from collections import Counter
from contextlib import closing
from datetime import timedelta

import psycopg
import pytest

from sendbook import Breaker, Channel, IllegalTransition, InvalidInput, Ledger, Outcome, Retry
from sendbook.ledger.domain.times import to_datetime
from tests.support.internals import get_store
from tests.support.invariants import assert_ledger_consistent
from tests.support.ledgers import list_event_types
from tests.support.mails import (
    CONTENT_REJECTED,
    TRANSIENT_FAILURE,
    UNCERTAIN_TIMEOUT,
    advance_and_drain,
    claim_and_report,
)

PHONE = "+14155550100"
MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)


@pytest.fixture
def open_chain(open_ledger, push, sms):
    return lambda **push_settings: open_ledger(
        channels={"push": push.make_channel(**push_settings), "sms": sms.make_channel(), "voice": sms.make_channel()}
    )


@pytest.fixture
def ledger(open_chain):
    return open_chain()


def get_now(ledger):
    return to_datetime(get_store(ledger).database.get_time_ms())


def make_code(key="a", timeout=None, **fields):
    targets = [{"channel": "push", "to": f"token-{key}", "timeout": timeout}, {"channel": "sms", "to": PHONE}]
    return {"key": str(key), "body": "123456", "targets": targets, "fallback": True, **fields}


def list_states(ledger, key="a"):
    return [(delivery.status, delivery.cause) for delivery in ledger.deliveries(key)]


def drain_each_minute(ledger, clock, minute_count):
    ledger.work(drain=True)
    for _ in range(minute_count):
        advance_and_drain(ledger, clock, "1m")


TIMED_OUT, SENT, NOT_NEEDED = ("expired", "timed-out"), ("sent-to-provider", None), ("cancelled", "not-needed")


@pytest.mark.parametrize("fault", ["outage", "pause"])
def test_all_codes_fall_back_in_time(ledger, push, sms, clock, fault):
    push.default = TRANSIENT_FAILURE
    if fault == "pause":
        ledger.pause("push")
    ledger.send_many(make_code(number, expires_at=get_now(ledger) + 10 * MINUTE) for number in range(100))
    drain_each_minute(ledger, clock, 5)
    assert Counter(sms.keys) == {str(number): 1 for number in range(100)}
    assert list_states(ledger, "99") == [TIMED_OUT, SENT]
    assert_ledger_consistent(ledger)


def test_default_budget_is_at_most_one_hour(ledger, sms, clock):
    ledger.pause("push")
    ledger.send(make_code())
    assert ledger.status("a").fallback_at == get_now(ledger) + HOUR
    advance_and_drain(ledger, clock, "59m59s")
    assert sms.keys == []
    advance_and_drain(ledger, clock, "1s")
    assert (sms.keys, ledger.status("a").fallback_at) == (["a"], None)


def test_each_step_gets_equal_share_of_time_left(ledger, push, clock):
    start, notification = get_now(ledger), make_code(expires_at=get_now(ledger) + 9 * MINUTE)
    ledger.pause("sms")
    ledger.send(notification | {"targets": [*notification["targets"], {"channel": "voice", "to": PHONE}]})
    assert ledger.status("a").fallback_at == start + 3 * MINUTE
    push.default = CONTENT_REJECTED
    advance_and_drain(ledger, clock, "1m")
    assert ledger.status("a").fallback_at == start + 5 * MINUTE


def test_budget_counts_from_send_at(ledger, push, clock):
    send_at = get_now(ledger) + 48 * HOUR
    ledger.send(make_code(timeout="30s", send_at=send_at))
    assert ledger.status("a").fallback_at == send_at + MINUTE / 2
    advance_and_drain(ledger, clock, "2d")
    assert list_states(ledger) == [SENT, NOT_NEEDED]


def test_next_step_opens_at_once_if_retry_would_fall_after_budget(ledger, push):
    push.default = Outcome.rate_limited("429", retry_after=60)
    ledger.send(make_code(timeout="30s"))
    ledger.work(drain=True)
    assert list_states(ledger) == [TIMED_OUT, SENT]
    assert "time budget" in str(ledger.history("a"))


def test_step_times_out_under_rate_limit(open_chain, push, sms, clock):
    ledger = open_chain(rate_limit="1/h")
    ledger.send_many(make_code(key, timeout="30s") for key in "abc")
    ledger.claim("push", 3)
    advance_and_drain(ledger, clock, "30s")
    assert (push.keys, sorted(sms.keys)) == ([], ["b", "c"])


def test_step_times_out_behind_earlier_message_of_its_ordering_key(ledger, push, sms, clock):
    push.default = TRANSIENT_FAILURE
    ledger.send(key="first", channel="push", to="token-a", body="x", ordering_key="user")
    ledger.work(drain=True)
    ledger.send(make_code(timeout="30s", ordering_key="user"))
    advance_and_drain(ledger, clock, "1m")
    assert (set(push.keys), sms.keys) == ({"first"}, ["a"])


def test_step_times_out_if_no_worker_has_its_channel(ledger, open_ledger, sms, clock):
    ledger.send(make_code())
    advance_and_drain(open_ledger(channels={"sms": sms.make_channel()}), clock, "2h")
    assert list_states(ledger) == [TIMED_OUT, SENT]


def test_untried_step_gets_its_attempt_if_no_worker_ran_during_its_budget(ledger, push, sms, clock):
    ledger.send_many(make_code(number) for number in range(30))
    advance_and_drain(ledger, clock, "2h")
    assert (len(push.keys), sms.keys) == (30, [])
    assert "step-extended" in list_event_types(ledger, "29")
    assert_ledger_consistent(ledger)


def test_step_behind_backlog_times_out_while_worker_runs(ledger, clock):
    ledger.send_many(make_code(key, timeout="30s") for key in "abc")
    clock.advance("29s")
    [claim] = ledger.claim("push")
    ledger.report(claim, Outcome.accepted())
    clock.advance("1s")
    assert sorted(claim.message.key for claim in ledger.claim("sms", 3)) == ["b", "c"]


def test_step_that_may_have_arrived_continues_past_its_budget(open_chain, push, sms, clock):
    ledger = open_chain(breaker=Breaker(failures=0))
    push.script_outcomes("a", UNCERTAIN_TIMEOUT, TRANSIENT_FAILURE, TRANSIENT_FAILURE)
    ledger.send(make_code(timeout="30s"))
    ledger.work(drain=True)
    assert ledger.status("a").fallback_at is None
    drain_each_minute(ledger, clock, 5)
    assert (list_states(ledger), sms.keys) == ([SENT, NOT_NEEDED], [])


def test_fallback_if_uncertain_abandons_step_at_its_budget(ledger, push, clock):
    push.default = UNCERTAIN_TIMEOUT
    ledger.send(make_code(timeout="10m", fallback_if_uncertain=True))
    ledger.work(drain=True)
    ledger.pause("push")
    advance_and_drain(ledger, clock, "10m")
    assert list_states(ledger) == [TIMED_OUT, SENT]
    assert ledger.deliveries("a")[0].may_have_arrived


@pytest.mark.parametrize("report_delay", ["1s", "1h"])
def test_step_times_out_once_late_report_proves_it_did_not_arrive(ledger, sms, clock, report_delay):
    ledger.send(make_code(timeout="10m"))
    [claim] = ledger.claim("push")
    ledger.pause("push")
    advance_and_drain(ledger, clock, "2m")
    advance_and_drain(ledger, clock, report_delay)
    assert (ledger.status("a").status, sms.keys) == ("uncertain", [])
    ledger.report(claim, TRANSIENT_FAILURE)
    advance_and_drain(ledger, clock, "8m")
    assert list_states(ledger) == [TIMED_OUT, SENT]


@pytest.mark.parametrize("outcome", [CONTENT_REJECTED, Outcome.opted_out("stop"), Outcome.invalid_address("21211")])
def test_timed_out_step_resumes_after_its_backoff_if_later_steps_are_unusable(ledger, push, sms, clock, outcome):
    push.script_outcomes("a", Outcome.rate_limited("429", retry_after=120))
    sms.default = outcome
    ledger.send(make_code(timeout="30s"))
    drain_each_minute(ledger, clock, 1)
    status = ledger.status("a")
    assert (status.channel, status.status, status.fallback_at) == ("push", "delayed", None)
    assert (push.keys, sms.keys) == (["a"], ["a"])
    advance_and_drain(ledger, clock, "1m")
    assert ledger.status("a").status == "sent-to-provider"
    assert_ledger_consistent(ledger)


@pytest.mark.parametrize("sms_fault", ["outage", "pause"])
@pytest.mark.parametrize("push_fault", ["outage", "pause"])
def test_recovered_step_resumes_while_last_step_is_down(ledger, push, sms, clock, push_fault, sms_fault):
    for channel, provider, fault in (("push", push, push_fault), ("sms", sms, sms_fault)):
        provider.default = TRANSIENT_FAILURE
        if fault == "pause":
            ledger.pause(channel)
    ledger.send_many(make_code(number, expires_at=get_now(ledger) + 10 * MINUTE) for number in range(20))
    drain_each_minute(ledger, clock, 5)
    push.default = Outcome.accepted()
    ledger.resume("push")
    for _ in range(30):
        advance_and_drain(ledger, clock, "10s")
    assert Counter(tuple(list_states(ledger, str(number))) for number in range(20)) == {(SENT, TIMED_OUT): 20}
    assert_ledger_consistent(ledger)


def test_timeout_of_last_step_resumes_first(ledger, push, clock):
    ledger.pause("*")
    notification = make_code(timeout="30s")
    notification["targets"][1]["timeout"] = "10s"
    ledger.send(notification)
    advance_and_drain(ledger, clock, "30s")
    ledger.pause("sms")
    ledger.resume("*")
    advance_and_drain(ledger, clock, "10s")
    assert list_states(ledger) == [SENT, TIMED_OUT]


def test_last_step_keeps_its_position_in_backlog_until_shortly_before_expiry(open_ledger, push, sms, clock):
    ledger = open_ledger(channels={"push": push.make_channel(), "sms": sms.make_channel(rate_limit="1/m")})
    ledger.pause("push")
    expires_at = get_now(ledger) + 10 * MINUTE
    ledger.send_many(make_code(number, timeout="1m", expires_at=expires_at) for number in range(12))
    for _ in range(9 * 6):
        advance_and_drain(ledger, clock, "10s")
    assert len(sms.keys) == 9
    ledger.resume("push")
    for _ in range(6):
        advance_and_drain(ledger, clock, "10s")
    assert Counter(push.keys + sms.keys) == {str(number): 1 for number in range(12)}
    assert_ledger_consistent(ledger)


def test_timed_out_step_stays_closed_if_later_step_may_have_arrived(ledger, push, sms, clock):
    ledger.pause("push")
    sms.default = UNCERTAIN_TIMEOUT
    ledger.send(make_code(timeout="30s"))
    drain_each_minute(ledger, clock, 3)
    ledger.resume("push")
    ledger.work(drain=True)
    assert (list_states(ledger), push.keys) == ([TIMED_OUT, ("failed", "uncertain")], [])


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_late_bounce_resumes_timed_out_step_unless_notification_was_cancelled(ledger, push, sms, clock, is_cancelled):
    ledger.pause("push")
    ledger.send(make_code(timeout="30s"))
    advance_and_drain(ledger, clock, "30s")
    ledger.resume("push")
    if is_cancelled:
        assert ledger.cancel("a") == "too-late"
    ledger.receipt(id=sms.messages[0].handoff_key, kind="bounced")
    ledger.work(drain=True)
    assert push.keys == ([] if is_cancelled else ["a"])


def test_cancel_stops_chain_whose_first_step_timed_out(ledger, push, sms, clock):
    ledger.pause("*")
    ledger.send(make_code(timeout="30s"))
    advance_and_drain(ledger, clock, "30s")
    assert ledger.cancel("a") == "stopped"
    ledger.resume("*")
    ledger.work(drain=True)
    assert push.keys == sms.keys == []


def test_manual_retry_of_step_gets_new_budget(ledger, sms, clock):
    ledger.pause("push")
    ledger.send(make_code(timeout="30s"))
    first_id = ledger.deliveries("a")[0].id
    ledger.cancel(first_id)
    clock.advance("1h")
    ledger.retry(first_id)
    advance_and_drain(ledger, clock, "30s")
    assert list_states(ledger) == [TIMED_OUT, SENT]


@pytest.mark.parametrize(("bounce_delay", "expected_keys"), [("2d", ["a"]), ("30d", [])])
def test_bounce_opens_next_step_only_before_expiry_that_its_status_showed(
    ledger, push, sms, clock, bounce_delay, expected_keys
):
    ledger.send(make_code())
    expires_at = ledger.deliveries("a")[1].expires_at
    ledger.work(drain=True)
    clock.advance(bounce_delay)
    ledger.receipt(id=push.messages[0].handoff_key, kind="bounced")
    ledger.work(drain=True)
    assert (sms.keys, ledger.deliveries("a")[1].expires_at) == (expected_keys, expires_at)


def test_step_on_standby_expires_with_its_chain(ledger, push, sms, clock):
    ledger.send(make_code(expires_at=get_now(ledger) + 10 * MINUTE))
    advance_and_drain(ledger, clock, "10m")
    assert list_states(ledger) == [("expired", "expired")] * 2
    assert push.keys == sms.keys == []
    assert_ledger_consistent(ledger)


def test_short_lived_step_can_open_for_as_long_as_earlier_step_lives(open_ledger, push, sms, clock):
    channels = {"push": push.make_channel(), "sms": sms.make_channel(retry=Retry(expire_after="10m"))}
    ledger = open_ledger(channels=channels)
    ledger.pause("push")
    ledger.send(make_code())
    first, second = ledger.deliveries("a")
    assert second.expires_at == first.expires_at
    advance_and_drain(ledger, clock, "1h")
    assert (sms.keys, ledger.status("a").expires_at) == (["a"], get_now(ledger) + 10 * MINUTE)


def test_timeout_longer_than_default_expiry_leaves_time_for_next_step(ledger, sms, clock):
    ledger.pause("push")
    ledger.send(make_code(timeout="30d"))
    clock.advance(ledger.status("a").expires_at - get_now(ledger))
    ledger.work(drain=True)
    assert list_states(ledger) == [("expired", "expired"), SENT]


def test_status_of_chain_is_that_of_target_which_arrived(ledger, push, sms):
    push.script_outcomes("a", CONTENT_REJECTED)
    sms.default = CONTENT_REJECTED
    ledger.send(make_code())
    ledger.work(drain=True)
    assert (ledger.status("a").channel, ledger.status("a").status) == ("sms", "failed")
    retried = ledger.retry(ledger.deliveries("a")[0].id)
    assert (ledger.status("a").channel, ledger.status("a").status) == ("push", "queued")
    ledger.work(drain=True)
    ledger.receipt(id=retried.handoff_key, kind="delivered")
    assert (ledger.status("a").channel, ledger.status("a").status) == ("push", "delivered")


def test_status_of_chain_follows_late_receipt_for_earlier_step(open_chain, push, sms):
    ledger = open_chain(retry=Retry(max_uncertain_resends=0))
    push.default, sms.default = UNCERTAIN_TIMEOUT, CONTENT_REJECTED
    ledger.send(make_code(fallback_if_uncertain=True))
    ledger.work(drain=True)
    assert (ledger.status("a").may_have_arrived, sms.keys) == (True, ["a"])
    ledger.receipt(id=push.messages[0].handoff_key, kind="delivered")
    assert ledger.status("a").status == "delivered"


@pytest.mark.parametrize("outcome", [Outcome.mailbox_full("5.2.2"), Outcome.undeliverable("30006")])
def test_final_recipient_failure_opens_next_step_and_can_be_retried(ledger, push, outcome):
    push.script_outcomes("a", outcome)
    ledger.send(make_code())
    ledger.work(drain=True)
    first = ledger.deliveries("a")[0]
    assert (list_states(ledger), first.party) == ([("failed", outcome.kind), SENT], "recipient")
    with pytest.raises(IllegalTransition, match="another of its targets has it"):
        ledger.retry(first.id)
    ledger.retry(first.id, new_copy=True)
    ledger.work(drain=True)
    assert (list_states(ledger), ledger.status(first.id).party) == ([SENT, SENT], None)


@pytest.mark.parametrize(
    ("cause", "expected"), [(None, "recipient"), ("content-rejected", "message"), ("policy", None), ("expired", None)]
)
def test_status_names_party_of_bounce_only_if_its_cause_proves_it(ledger, push, cause, expected):
    ledger.send(make_code())
    ledger.work(drain=True)
    ledger.receipt(id=push.messages[0].handoff_key, kind="bounced", cause=cause)
    assert ledger.deliveries("a")[0].party == expected


def test_timeout_survives_inbox_and_does_not_make_repeat_a_conflict(ledger, db):
    with closing(sqlite3.connect(db) if db.endswith(".db") else psycopg.connect(db)) as connection:
        ledger.send(make_code(timeout=timedelta(days=1, milliseconds=250)), connection=connection)
        connection.commit()
    assert ledger.status("a").fallback_at == get_now(ledger) + timedelta(days=1, milliseconds=250)
    assert ledger.send(make_code()).duplicate


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (make_code(timeout=30), "targets.0.timeout: must be a duration with a unit"),
        (make_code(timeout="0s"), 'targets.0.timeout: must be at least "1ms"'),
        (make_code(timeout="30s", fallback=False), "a timeout needs fallback"),
        (make_code(targets=[{"channel": "sms", "timeout": "1s"}, {"channel": "sms"}]), "listed twice"),
    ],
)
def test_invalid_timeout_is_rejected(ledger, fields, expected):
    with pytest.raises(InvalidInput, match=expected):
        ledger.send(fields)


class DestinationChannel(Channel):
    def destination(self, to):
        return "one-server"


def test_step_times_out_behind_breaker_of_its_destination_in_moved_ledger(open_ledger, sms, clock, tmp_path):
    channels = {"push": DestinationChannel(breaker=Breaker(failures=2)), "sms": sms.make_channel()}
    ledger = open_ledger(channels=channels)
    ledger.send_many(make_code(number, timeout="10m") for number in range(10))
    while claim_and_report(ledger, TRANSIENT_FAILURE, "push", limit=1):
        pass
    assert ledger.status("9").waiting_for == "breaker"
    ledger.copy(tmp_path / "moved.db", move=True)
    with Ledger(tmp_path / "moved.db", channels=channels, clock=clock) as copy:
        assert copy.verify().problems == []
        copy.resume("*")
        advance_and_drain(copy, clock, "10m")
    assert len(sms.keys) == 10
