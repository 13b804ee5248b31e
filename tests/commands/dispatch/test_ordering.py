"""The extent of an ordering group, and the order within it."""

from datetime import timedelta

import pytest

from sendbook import Channel, Outcome
from tests.commands.dispatch.helpers import UrlChannel, make_hook
from tests.support.invariants import assert_ledger_consistent
from tests.support.mails import TRANSIENT_FAILURE, claim_and_report, list_keys, make_mail


@pytest.fixture
def ledger(open_ledger):
    return open_ledger(channels={"email": Channel(), "hooks": UrlChannel()})


def deliver_serially(ledger, channel="email"):
    keys = []
    while messages := claim_and_report(ledger, Outcome.accepted(), channel):
        [message] = messages
        keys.append(message.key)
    return keys


def test_scheduled_message_does_not_hold_a_later_one_of_equal_sequence(ledger, clock):
    ledger.send(make_mail("review", ordering_key="order", send_at=clock.now + timedelta(days=14)))
    ledger.send(make_mail("receipt", ordering_key="order"))
    assert_ledger_consistent(ledger)
    assert deliver_serially(ledger) == ["receipt"]
    clock.advance("14d")
    assert deliver_serially(ledger) == ["review"]


def test_started_head_keeps_its_turn_through_its_retries(ledger, clock):
    ledger.send_many(make_mail(key, ordering_key="order") for key in "ab")
    claim_and_report(ledger, TRANSIENT_FAILURE)
    assert deliver_serially(ledger) == []
    clock.advance("1m")
    assert deliver_serially(ledger) == ["a", "b"]


def test_recording_order_holds_when_the_clock_steps_back(open_ledger, clock):
    ledger = open_ledger(channels={"email": Channel()})
    ledger.send(make_mail("a", ordering_key="order"))
    open_ledger(channels={"email": Channel()}, clock=lambda: clock() - 5).send(make_mail("b", ordering_key="order"))
    assert deliver_serially(ledger) == ["a", "b"]


def test_failing_target_holds_neither_another_channel_nor_another_endpoint(ledger):
    urls = [{"channel": "hooks", "to": f"https://a.test/{path}"} for path in ("down", "up")]
    targets = [*urls, {"channel": "email", "to": "a@example.com"}]
    ledger.send_many({"key": key, "targets": targets, "body": "b", "ordering_key": "order"} for key in "abc")
    down, up = sorted(ledger.claim("hooks", 10), key=lambda claim: claim.message.to)
    ledger.report_many([(down, TRANSIENT_FAILURE), (up, Outcome.accepted())])
    assert (deliver_serially(ledger), deliver_serially(ledger, "hooks")) == (["a", "b", "c"], ["b", "c"])


def test_recipients_on_one_channel_share_a_group(ledger):
    ledger.send_many(make_mail(key, ordering_key="order") for key in "ab")
    assert deliver_serially(ledger) == ["a", "b"]


def test_erased_attempt_holds_its_group_through_a_rebuild(ledger):
    ledger.send(make_hook("a", "a.test/", ordering_key="order"))
    [claim] = ledger.claim("hooks")
    ledger.erase(to="https://a.test/")
    ledger.send(make_hook("b", "a.test/", ordering_key="order"))
    assert_ledger_consistent(ledger)
    assert ledger.claim("hooks") == []
    ledger.report(claim, Outcome.accepted())
    assert list_keys(claim_and_report(ledger, Outcome.accepted(), "hooks")) == ["b"]
