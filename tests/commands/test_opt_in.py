"""Opt-outs and opt-ins that arrive late, out of order or repeatedly."""

from datetime import timedelta
from itertools import permutations, product

import pytest

from sendbook import Outcome
from tests.support.mails import make_mail
from tests.support.suppressions import ANN, CHANNELS, find_blocked_channels, send_accepted

STOP = {"kind": "opted-out", "channel": "sms", "to": ANN}
START = {**STOP, "kind": "opted-in"}


@pytest.fixture
def ledger(open_ledger):
    return open_ledger(channels=CHANNELS)


def test_opt_in_lifts_provider_opt_outs_of_its_group_and_nothing_else(ledger):
    send_accepted(ledger, "a", "sms", tenant="acme", category="offers")
    ledger.receipts([{"id": "a", "tenant": "acme", "kind": kind} for kind in ("opted-out", "complained")])
    ledger.receipts([STOP, {**STOP, "channel": "codes"}, {**STOP, "channel": None}])
    ledger.suppress(ANN, channel="sms", source="opted-out")
    assert ledger.receipt({**START, "channel": "sms-eu"}) == ("unmatched", None, False)
    assert [(s.source, s.channel, s.origin) for s in ledger.suppressions()] == [
        ("opted-out", "sms", None),
        ("opted-out", None, "provider"),
        ("opted-out", "codes", "provider"),
        ("complaint", None, None),
    ]
    assert ledger.verify().ok


@pytest.mark.parametrize("reference", ["tenant", "id"])
def test_opt_in_for_one_tenant_lifts_only_that_tenant(ledger, reference):
    send_accepted(ledger, "a", "sms", tenant="acme")
    ledger.receipts([{**STOP, "tenant": tenant} for tenant in ("acme", "rival", None)])
    ledger.receipt({**START, reference: getattr(ledger.status("a"), reference)})
    assert [s.tenant for s in ledger.suppressions()] == [None, "rival"]


@pytest.mark.parametrize("is_batch", [False, True])
def test_latest_time_wins_in_every_arrival_order_with_repeats(ledger, clock, is_batch):
    expected = set()
    for index, (kinds, order) in enumerate(product(product((STOP, START), repeat=3), permutations(range(3)))):
        to = f"user-{index}@example.com"
        receipts = [{**kinds[n], "to": to, "occurred_at": clock.now - timedelta(minutes=9 - n)} for n in order]
        receipts[1]["channel"] = "sms-eu"
        for batch in [receipts * 2] if is_batch else ([receipt] for receipt in receipts):
            ledger.receipts(batch)
        if kinds[-1] is STOP:
            expected.add(to)
    assert {suppression.to for suppression in ledger.suppressions()} == expected


def test_without_time_or_id_the_last_arrival_wins(ledger):
    for receipt, result in [(STOP, "unmatched"), (STOP, "duplicate"), (START, "unmatched"), (START, "duplicate")] * 2:
        assert ledger.receipt(receipt).result == result
        assert find_blocked_channels(ledger) == ({"sms", "sms-eu"} if receipt is STOP else set())


def test_redelivered_event_does_not_undo_later_one(ledger):
    first_stop, start = {**STOP, "event_id": "1"}, {**START, "event_id": "2"}
    assert ledger.receipts([first_stop, start, first_stop])[-1].result == "duplicate"
    assert list(ledger.suppressions()) == []
    assert ledger.receipts([{**STOP, "event_id": "3"}, start])[-1].result == "duplicate"
    assert len(list(ledger.suppressions())) == 1


@pytest.mark.parametrize("report", ["outcome", "callback"])
def test_refusal_of_attempt_from_before_opt_in_suppresses_nothing(ledger, clock, report):
    ledger.send(make_mail("a", channel="sms", to=ANN))
    [claim] = ledger.claim("sms")
    clock.advance("1s")
    ledger.receipt(START)
    ledger.report(claim, Outcome.opted_out("21610") if report == "outcome" else Outcome.accepted())
    if report == "callback":
        refusal = {"id": "a", "code": "21610"}
        ledger.receipts([{**refusal, "kind": "bounced", "cause": "policy"}, {**refusal, "kind": "opted-out"}])
    assert list(ledger.suppressions()) == []


@pytest.mark.parametrize(
    ("receipt", "is_applied"),
    [
        ({"kind": "opted-out", "to": ANN}, True),
        ({"kind": "opted-out", "id": "a"}, True),
        ({"kind": "complained", "id": "a"}, True),
        ({"kind": "bounced", "cause": "invalid-address", "id": "a"}, False),
        ({"kind": "opted-out", "id": "a", "event_id": "1"}, False),
    ],
)
def test_request_without_time_or_id_is_applied_again_after_lift(ledger, clock, receipt, is_applied):
    send_accepted(ledger, "a", "email")
    ledger.receipt(receipt)
    assert ledger.unsuppress(ANN) == "lifted"
    clock.advance("30d")
    assert (ledger.receipt(receipt).result != "duplicate") is is_applied
    assert ledger.receipt(receipt).result == "duplicate"
    assert ("email" in find_blocked_channels(ledger)) is is_applied


@pytest.mark.parametrize("event_id", [None, "1"])
@pytest.mark.parametrize("is_early", [False, True])
def test_repeat_with_all_categories_widens_opt_out(ledger, event_id, is_early):
    receipt = {**STOP, "provider_id": "p-1", "event_id": event_id}
    if not is_early:
        send_accepted(ledger, "a", "sms", "p-1", category="offers")
    else:
        ledger.send(make_mail("a", channel="sms", to=ANN, category="offers"))
        [claim] = ledger.claim("sms")
    results = [ledger.receipt({**receipt, "all_categories": value}).result for value in (False, True, True, False)]
    assert [result == "duplicate" for result in results] == [False, False, True, True]
    if is_early:
        ledger.report(claim, Outcome.accepted("p-1"))
    assert find_blocked_channels(ledger, category="security") == {"sms", "sms-eu"}
    assert find_blocked_channels(ledger, category="security", tenant="rival") == set()
