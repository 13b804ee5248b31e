import pytest

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.interventions import RetryRequest, is_repeated_request
from tests.ledger.domain.builders import (
    ACKNOWLEDGED,
    CANCELLED,
    DEAD_LETTERED,
    EXPIRY_MS,
    HOUR_MS,
    RETRY_SCHEDULED,
    START_MS,
    build_scenario,
    cancel_delivery,
    make_accepted,
    make_failed,
    make_intent,
    make_receipt,
    make_retry_authorized,
    make_started,
    make_timed_out,
    retry_delivery,
)

DEAD_LETTER = (make_intent(), make_started(), make_failed(outcome="content-rejected"), DEAD_LETTERED)
SENT = (make_intent(), make_started(), make_accepted(), ACKNOWLEDGED)


@pytest.mark.parametrize(
    ("past_events", "expected_result"),
    [
        ((make_intent(),), "stopped"),
        ((make_intent(), make_started(), make_failed(), RETRY_SCHEDULED), "stopped"),
        ((make_intent(), make_started(), make_timed_out(), RETRY_SCHEDULED), "may-still-arrive"),
        ((make_intent(), make_started(), CANCELLED), "may-still-arrive"),
        (SENT, "too-late"),
    ],
)
def test_cancel_result_depends_on_attempts(past_events, expected_result):
    assert build_scenario(*past_events).run_command(cancel_delivery).result == expected_result


def test_cancel_during_attempt_sets_may_still_arrive():
    scenario = build_scenario(make_intent(), make_started())
    scenario.run_command(cancel_delivery).assert_events("cancelled", may_still_arrive=True)


@pytest.mark.parametrize(
    ("past_events", "options", "generation"),
    [
        (DEAD_LETTER, {}, 1),
        (DEAD_LETTER, {"destination": ""}, 2),
        (SENT, {"new_copy": True}, 2),
        ((*SENT, make_receipt("bounced")), {}, 2),
    ],
)
def test_retry_changes_handoff_key_only_for_new_copy(past_events, options, generation):
    scenario = build_scenario(*past_events)
    key_before = scenario.delivery.handoff_key
    scenario.run_command(retry_delivery, **options).assert_events("retry-authorized", edition=generation)
    assert scenario.delivery.handoff_key == key_before + ("-2" if generation == 2 else "")
    assert len(scenario.delivery.attempts) == 1


def test_retry_of_suppressed_recipient_is_rejected():
    build_scenario(*DEAD_LETTER).assert_rejected(retry_delivery, "opted-out", match="suppressed")


def test_retry_renews_default_expiry_but_not_fixed_expiry():
    scenario = build_scenario(make_intent(), ev.Expired())
    scenario.advance_time(30 * HOUR_MS).run_command(retry_delivery)
    scenario.assert_events("retry-authorized", expires_at=START_MS + 54 * HOUR_MS)
    scenario = build_scenario(make_intent(fixed_expiry=True), ev.Expired()).advance_time(30 * HOUR_MS)
    scenario.assert_rejected(retry_delivery, match="past its expiry")
    scenario.run_command(retry_delivery, expires_at=EXPIRY_MS + 7 * HOUR_MS)
    scenario.assert_events("retry-authorized", expires_at=EXPIRY_MS + 7 * HOUR_MS)


def test_repeated_retry_is_detected_by_command_digest_after_delivery_closes():
    failed_retry = (make_retry_authorized(command=b"a"), make_started(2), make_failed(2), DEAD_LETTERED)
    delivery = build_scenario(*DEAD_LETTER, *failed_retry).delivery
    repeats = [is_repeated_request(delivery, RetryRequest("ana", START_MS, command=key)) for key in (b"a", b"b", None)]
    assert repeats == [True, False, False]
