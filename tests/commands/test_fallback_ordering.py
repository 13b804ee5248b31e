"""Chains with one ordering key reach the fallback channel in sequence order."""

from datetime import timedelta

import pytest

from sendbook import Outcome
from tests.commands.test_fallback_budgets import PHONE, get_now, make_code
from tests.support.invariants import assert_ledger_consistent
from tests.support.ledgers import FakeProvider
from tests.support.mails import TRANSIENT_FAILURE, advance_and_drain, claim_and_report


@pytest.fixture
def ledger(open_ledger, sms):
    return open_ledger(channels={"push": FakeProvider().make_channel(), "sms": sms.make_channel()})


def send_code(ledger, sequence, timeout, **fields):
    targets = [{"channel": "push", "to": "token", "timeout": timeout}, {"channel": "sms", "to": PHONE}]
    ledger.send(make_code(sequence, targets=targets, ordering_key="user", sequence=sequence, **fields))


def test_step_does_not_time_out_before_earlier_step_in_flight(ledger, sms, clock):
    for sequence in (1, 2, 3):
        send_code(ledger, sequence, "2s")
    claim_and_report(ledger, Outcome.rate_limited("429", retry_after=60), "push")
    [claim] = ledger.claim("push")
    advance_and_drain(ledger, clock, "2s")
    assert sms.keys == ["1"]
    ledger.pause("push")
    ledger.report(claim, TRANSIENT_FAILURE)
    advance_and_drain(ledger, clock, "1s")
    assert sms.keys == ["1", "2", "3"]
    assert_ledger_consistent(ledger)


@pytest.mark.parametrize("sequences", [(1, 2, 3), (3, 2, 1)])
def test_step_does_not_time_out_before_earlier_step_with_longer_budget(ledger, sms, clock, sequences):
    ledger.pause("push")
    for sequence in sequences:
        send_code(ledger, sequence, f"{4 - sequence}s")
    for _ in range(6):
        advance_and_drain(ledger, clock, "1s")
    assert sms.keys == ["1", "2", "3"]


def test_step_falls_back_out_of_order_instead_of_expiring(ledger, sms, clock):
    ledger.pause("push")
    send_code(ledger, 1, "1h")
    send_code(ledger, 2, "30s", expires_at=get_now(ledger) + timedelta(minutes=3))
    for _ in range(16):
        advance_and_drain(ledger, clock, "10s")
    assert sms.keys == ["2"]
