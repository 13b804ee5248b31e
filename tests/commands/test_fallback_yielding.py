"""A fallback step that cannot start yields to one that timed out and can."""

from datetime import timedelta

import pytest

from sendbook import Breaker, Outcome
from tests.commands.test_fallback_budgets import PHONE, SENT, TIMED_OUT, get_now, list_states, make_code
from tests.support.invariants import assert_ledger_consistent
from tests.support.ledgers import list_event_types
from tests.support.mails import TRANSIENT_FAILURE, advance_and_drain, send_and_drain


@pytest.fixture
def ledger(open_ledger, push, sms):
    breaker = Breaker(failures=2, cooldown="1h")
    return open_ledger(channels={"push": push.make_channel(), "sms": sms.make_channel(breaker=breaker)})


def send_code(ledger):
    send_and_drain(ledger, make_code(timeout="30s", expires_at=get_now(ledger) + timedelta(minutes=10)))


def drain_for(ledger, clock, seconds):
    for _ in range(seconds // 5):
        advance_and_drain(ledger, clock, "5s")


@pytest.mark.parametrize("hold", ["pause", "breaker"])
def test_held_step_yields_when_retry_of_timed_out_step_is_due(ledger, push, sms, clock, hold):
    if hold == "pause":
        ledger.pause("sms")
    else:
        sms.default = Outcome.transient("503", party="channel")
        send_and_drain(ledger, *({"key": key, "channel": "sms", "to": PHONE + key, "body": "x"} for key in "12"))
    push.script_outcomes("a", Outcome.rate_limited("429", retry_after=35))
    send_code(ledger)
    drain_for(ledger, clock, 30)
    status = ledger.status("a")
    assert (status.channel, status.waiting_for) == ("sms", hold)
    drain_for(ledger, clock, 5)
    assert list_states(ledger) == [SENT, TIMED_OUT]
    assert_ledger_consistent(ledger)


def test_held_step_yields_soon_after_other_channel_is_resumed(ledger, clock):
    ledger.pause("push")
    ledger.pause("sms")
    send_code(ledger)
    drain_for(ledger, clock, 40)
    ledger.resume("push")
    drain_for(ledger, clock, 10)
    assert list_states(ledger) == [SENT, TIMED_OUT]


def test_failing_step_yields_back_once_hold_ends(ledger, push, clock):
    ledger.pause("sms")
    push.default = TRANSIENT_FAILURE
    send_code(ledger)
    drain_for(ledger, clock, 90)
    ledger.resume("sms")
    drain_for(ledger, clock, 30)
    assert list_states(ledger) == [TIMED_OUT, SENT]
    assert_ledger_consistent(ledger)


def test_event_count_is_bounded_while_both_steps_are_held(ledger, clock):
    ledger.pause("*")
    send_code(ledger)
    drain_for(ledger, clock, 600)
    assert len(list_event_types(ledger, "a")) < 40
    assert {status for status, _ in list_states(ledger)} == {"expired"}
    assert_ledger_consistent(ledger)
