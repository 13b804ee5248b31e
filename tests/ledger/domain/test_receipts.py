from itertools import permutations

import pytest

from sendbook import Outcome
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.receipt_rules import get_suppression_source
from tests.ledger.domain.builders import (
    ACKNOWLEDGED,
    DEAD_LETTERED,
    RETRY_SCHEDULED,
    build_scenario,
    make_accepted,
    make_failed,
    make_intent,
    make_receipt,
    make_retry_authorized,
    make_started,
    make_timed_out,
    receive_receipt,
    report_result,
    retry_delivery,
    start_attempt,
)


@pytest.mark.parametrize(
    ("kinds", "status"),
    [
        (("accepted", "delayed"), "sent-to-provider"),
        (("accepted", "delivered", "complained"), "delivered"),
        (("accepted", "delivered", "bounced"), "failed"),
    ],
)
def test_status_is_independent_of_evidence_order(kinds, status):
    receipts = [(receive_receipt, make_receipt(kind)) for kind in kinds]
    for steps in permutations([*receipts, (report_result, Outcome.uncertain("timeout"))]):
        scenario = build_scenario(make_intent(), make_started())
        for step in steps * 2:
            scenario.run_command(*step)
        scenario.assert_status(status, is_scheduled=False)
        assert len(scenario.delivery.receipts) == len(kinds)


def test_bounce_cause_is_independent_of_receipt_order():
    for bounces in permutations(
        [make_receipt("bounced", cause="expired"), make_receipt("bounced", cause="invalid-address")]
    ):
        scenario = build_scenario(make_intent(), make_started(), make_accepted(), ACKNOWLEDGED, *bounces)
        scenario.assert_status("failed", cause="invalid-address")


def test_opt_out_receipt_does_not_imply_acceptance():
    scenario = build_scenario(make_intent(), make_started(), make_timed_out())
    scenario.run_command(receive_receipt, make_receipt("opted-out")).assert_events("receipt-recorded")
    scenario.assert_status("uncertain")


def test_receipt_does_not_count_for_unsent_generation():
    scenario = build_scenario(
        make_intent(), make_started(), make_accepted(), ACKNOWLEDGED, make_retry_authorized(edition=2)
    )
    scenario.run_command(receive_receipt, make_receipt("delivered")).assert_events("receipt-recorded", edition=1)
    scenario.assert_status("queued")


def test_provider_id_from_earlier_receipt_identifies_its_generation():
    scenario = build_scenario(make_intent(), make_started(), make_timed_out())
    scenario.run_command(receive_receipt, make_receipt("accepted", provider_id="p1"), 1)
    scenario.run_command(retry_delivery, new_copy=True).run_command(start_attempt)
    scenario.run_command(receive_receipt, make_receipt("bounced", provider_id="p1"))
    scenario.assert_events("receipt-recorded", edition=1).assert_status("sending")


def test_bounce_rules_out_only_one_copy():
    bounce = make_receipt("bounced")
    resend = (make_intent(), make_started(), make_timed_out(), RETRY_SCHEDULED, make_started(2))
    scenario = build_scenario(make_intent(), make_started(), make_accepted(), ACKNOWLEDGED, bounce)
    scenario.assert_status("failed", may_have_arrived=False)
    build_scenario(*resend, make_accepted(2), ACKNOWLEDGED, bounce).assert_status("failed", may_have_arrived=True)
    scenario = build_scenario(*resend, make_accepted(2, duplicate=True), ACKNOWLEDGED, bounce)
    scenario.assert_status("failed", may_have_arrived=False)


@pytest.mark.parametrize(("kind", "second_result"), [("bounced", make_timed_out(2)), ("delivered", make_failed(2))])
def test_receipt_for_one_generation_does_not_rule_out_another(kind, second_result):
    first_generation = (
        make_started(),
        make_failed(),
        make_receipt(kind),
        ev.SinkAccepted(source="receipt"),
        ACKNOWLEDGED,
    )
    scenario = build_scenario(
        make_intent(),
        *first_generation,
        make_retry_authorized(edition=2),
        make_started(2),
        second_result,
        DEAD_LETTERED,
    )
    scenario.assert_status("failed", may_have_arrived=True)


def test_only_hard_bounce_complaint_and_opt_out_cause_suppression():
    suppressing = [
        make_receipt("bounced", cause="invalid-address"),
        make_receipt("complained"),
        make_receipt("opted-out"),
    ]
    non_suppressing = [
        make_receipt("bounced"),
        make_receipt("bounced", cause="content-rejected"),
        make_receipt("delayed"),
    ]
    assert [*map(get_suppression_source, suppressing)] == ["hard-bounce", "complaint", "opted-out"]
    assert [*map(get_suppression_source, non_suppressing)] == [None, None, None]
