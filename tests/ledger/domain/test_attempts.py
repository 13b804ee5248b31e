import pytest

from sendbook import Outcome
from sendbook.ledger.domain import events as ev
from tests.ledger.domain.builders import (
    CANCELLED,
    DEAD_LETTERED,
    EXPIRY_MS,
    HOUR_MS,
    MINUTE_MS,
    PROFILE,
    RETRY_SCHEDULED,
    SECOND_MS,
    START_MS,
    build_scenario,
    decide_next_event,
    expire_lease,
    make_accepted,
    make_failed,
    make_intent,
    make_lease_expired,
    make_retry_authorized,
    make_started,
    make_timed_out,
    record_lookup,
    report_result,
    start_attempt,
)

TIMEOUT = Outcome.uncertain("timeout")
UNCERTAIN_ATTEMPT = (make_started(), make_timed_out(), RETRY_SCHEDULED)


def make_intent_with_profile(**changes):
    return make_intent(profile=PROFILE._replace(**changes))


@pytest.mark.parametrize("outcome", [Outcome.transient, Outcome.rate_limited, Outcome.channel_fault])
def test_retryable_outcome_schedules_retry_after_backoff(outcome):
    scenario = build_scenario(make_intent(), make_started()).run_command(report_result, outcome("x"))
    scenario.assert_events("attempt-failed", "retry-scheduled", due_at=START_MS + 5 * SECOND_MS)
    scenario.advance_time(5 * SECOND_MS - 1).assert_rejected(start_attempt, match="no attempt is due")
    scenario.advance_time(1).run_command(start_attempt).assert_events("attempt-started", attempt=2, may_duplicate=False)


@pytest.mark.parametrize(
    ("outcome", "terminal_type"),
    [
        (Outcome.invalid_address("x"), "dead-lettered"),
        (Outcome.content_rejected("x"), "dead-lettered"),
        (Outcome.opted_out("x"), "suppressed"),
        (Outcome.policy("x"), "suppressed"),
    ],
)
def test_terminal_outcome_closes_delivery_even_after_lease_expiry(outcome, terminal_type):
    for earlier_events in ((), (make_lease_expired(),), (make_lease_expired(), RETRY_SCHEDULED)):
        scenario = build_scenario(make_intent(), make_started(), *earlier_events).run_command(report_result, outcome)
        scenario.assert_events("attempt-failed", terminal_type, cause=outcome.kind, may_have_arrived=False)


def test_dead_letter_lists_every_error():
    first_attempt = (make_started(), make_failed(), RETRY_SCHEDULED)
    second_attempt = (make_started(2), make_timed_out(2), RETRY_SCHEDULED)
    scenario = build_scenario(make_intent(), *first_attempt, *second_attempt, make_started(3))
    errors = ((1, "transient", "503"), (2, "uncertain", "timeout"), (3, "rate-limited", "429"))
    scenario.run_command(report_result, Outcome.rate_limited("429"), 3)
    scenario.assert_events(
        "attempt-failed", "dead-lettered", cause="attempts-exhausted", errors=errors, may_have_arrived=True
    )


def test_claim_at_expiry_time_expires_delivery():
    scenario = build_scenario(make_intent())
    scenario.advance_time(EXPIRY_MS - START_MS - 1).run_command(start_attempt).assert_events("attempt-started")
    scenario = build_scenario(make_intent())
    scenario.advance_time(EXPIRY_MS - START_MS).run_command(start_attempt)
    scenario.assert_events("expired", may_have_arrived=False)


def test_terminal_event_after_uncertain_attempt_sets_may_have_arrived():
    scenario = build_scenario(make_intent(), *UNCERTAIN_ATTEMPT)
    scenario.advance_time(24 * HOUR_MS).run_command(start_attempt).assert_events("expired", may_have_arrived=True)
    scenario = build_scenario(make_intent(), *UNCERTAIN_ATTEMPT)
    scenario.run_command(start_attempt, "manual").assert_events("suppressed", cause="manual", may_have_arrived=True)


def test_expired_lease_makes_attempt_uncertain():
    scenario = build_scenario(make_intent(), make_started())
    scenario.run_command(expire_lease).assert_events("attempt-uncertain", "retry-scheduled").assert_status("uncertain")


def test_late_failure_does_not_override_later_acceptance():
    scenario = build_scenario(make_intent(), make_started(), make_lease_expired(), RETRY_SCHEDULED, make_started(2))
    scenario.run_command(report_result, Outcome.accepted(), 2)
    scenario.run_command(report_result, Outcome.invalid_address("550"), 1).assert_events("attempt-failed", attempt=1)
    scenario.assert_status("sent-to-provider")


def test_late_acceptance_is_acknowledged_after_attempt_in_flight_ends():
    scenario = build_scenario(make_intent(), make_started(), make_lease_expired(), RETRY_SCHEDULED, make_started(2))
    scenario.run_command(report_result, Outcome.accepted(), 1).assert_events("sink-accepted")
    scenario.run_command(report_result, Outcome.transient("503"), 2).assert_events("attempt-failed", "acknowledged")


def test_resend_waits_for_lookup_delay():
    scenario = build_scenario(make_intent(), make_started(), settles_in_ms=MINUTE_MS)
    scenario.run_command(report_result, TIMEOUT).assert_events("attempt-uncertain")
    scenario.advance_time(MINUTE_MS - 1).run_command(decide_next_event).assert_events()
    scenario.advance_time(1).run_command(decide_next_event).assert_events("retry-scheduled")


def test_lookup_hit_prevents_resend():
    scenario = build_scenario(make_intent(), make_started(), looks_up=True)
    scenario.run_command(report_result, TIMEOUT).assert_events("attempt-uncertain")
    scenario.run_command(record_lookup, Outcome.accepted())
    scenario.assert_events("lookup-recorded", "sink-accepted", "acknowledged")


def test_lookup_miss_leaves_attempt_uncertain():
    scenario = build_scenario(make_intent(), make_started(), make_timed_out(), looks_up=True)
    scenario.run_command(record_lookup, None)
    scenario.assert_events("lookup-recorded", "retry-scheduled").assert_status("uncertain", may_have_arrived=True)
    scenario.advance_time(MINUTE_MS).run_command(start_attempt).assert_events("attempt-started", may_duplicate=True)


def test_failed_lookup_is_tried_five_times():
    scenario = build_scenario(make_intent(), make_started(), make_timed_out(), looks_up=True)
    for _ in range(4):
        scenario.run_command(record_lookup, Outcome.transient("503")).assert_events("lookup-recorded", result="failed")
        scenario.advance_time(MINUTE_MS)
    scenario.run_command(record_lookup, Outcome.transient("503")).assert_events("lookup-recorded", "retry-scheduled")


def run_timeouts_until_closed(scenario):
    while scenario.delivery.is_scheduled:
        scenario.run_command(start_attempt)
        scenario.run_command(report_result, TIMEOUT, len(scenario.delivery.attempts)).advance_time(MINUTE_MS)
    return [attempt.may_duplicate for attempt in scenario.delivery.attempts], scenario.delivery.cause


@pytest.mark.parametrize(
    ("budget", "capabilities", "expected_flags", "cause"),
    [
        (0, {}, [False], "uncertain"),
        (1, {}, [False, True], "uncertain"),
        (2, {}, [False, True, True], "uncertain"),
        (1, {"collapses": True}, [False, True], "uncertain"),
        (1, {"expects_repeats": True}, [False, True, True, True, True], "attempts-exhausted"),
        (0, {"expects_repeats": True}, [False], "uncertain"),
        (0, {"deduplicates_for_ms": HOUR_MS}, [False] * 5, "attempts-exhausted"),
        (1, {"deduplicates_for_ms": 90 * SECOND_MS}, [False, False, True], "uncertain"),
    ],
)
def test_uncertain_resends_are_flagged_and_limited_by_budget(budget, capabilities, expected_flags, cause):
    scenario = build_scenario(make_intent_with_profile(max_attempts=5, max_uncertain_resends=budget), **capabilities)
    assert run_timeouts_until_closed(scenario) == (expected_flags, cause)


def test_failed_resend_does_not_consume_budget():
    scenario = build_scenario(
        make_intent(), *UNCERTAIN_ATTEMPT, make_started(2, may_duplicate=True), make_failed(2), RETRY_SCHEDULED
    )
    scenario.run_command(start_attempt).assert_events("attempt-started", may_duplicate=True)


def test_resend_after_deduplication_window_without_budget_is_dead_lettered():
    scenario = build_scenario(
        make_intent_with_profile(max_uncertain_resends=0), *UNCERTAIN_ATTEMPT, deduplicates_for_ms=HOUR_MS
    )
    scenario.advance_time(HOUR_MS).run_command(start_attempt).assert_events("dead-lettered", cause="uncertain")


@pytest.mark.parametrize(
    ("outcome", "is_flagged"), [(Outcome.accepted(), True), (TIMEOUT, True), (Outcome.duplicate(), False)]
)
def test_resend_that_ends_after_deduplication_window_is_flagged(outcome, is_flagged):
    scenario = build_scenario(make_intent(), *UNCERTAIN_ATTEMPT, deduplicates_for_ms=HOUR_MS).advance_time(HOUR_MS - 1)
    scenario.run_command(start_attempt).assert_events("attempt-started", may_duplicate=False).advance_time(SECOND_MS)
    scenario.run_command(report_result, outcome, 2)
    assert scenario.delivery.may_be_duplicated is is_flagged


def test_late_acceptance_after_deduplication_window_is_flagged():
    scenario = build_scenario(
        make_intent(),
        make_started(),
        make_lease_expired(),
        RETRY_SCHEDULED,
        make_started(2),
        deduplicates_for_ms=HOUR_MS,
    )
    scenario.run_command(report_result, Outcome.accepted(), 2)
    scenario.assert_status("sent-to-provider", may_be_duplicated=False)
    scenario.advance_time(HOUR_MS).run_command(report_result, Outcome.accepted(), 1)
    scenario.assert_status("sent-to-provider", may_be_duplicated=True)


def test_duplicate_outcome_clears_may_be_duplicated():
    scenario = build_scenario(make_intent(), *UNCERTAIN_ATTEMPT)
    scenario.run_command(start_attempt).assert_status("sending", may_be_duplicated=True)
    scenario.run_command(report_result, Outcome.duplicate(), 2)
    scenario.assert_events("sink-accepted", "acknowledged", result="duplicate")
    scenario.assert_status("sent-to-provider", may_be_duplicated=False)


def test_duplicate_outcome_keeps_flag_of_earlier_uncertain_resend():
    second_attempt = (make_started(2, may_duplicate=True), make_timed_out(2), RETRY_SCHEDULED)
    scenario = build_scenario(
        make_intent(),
        *UNCERTAIN_ATTEMPT,
        *second_attempt,
        make_started(3, may_duplicate=True),
        make_accepted(3, duplicate=True),
    )
    scenario.assert_status("sent-to-provider", may_be_duplicated=True)


def test_manual_retry_of_uncertain_delivery_starts_flagged_attempt():
    scenario = build_scenario(
        make_intent_with_profile(max_uncertain_resends=0),
        make_started(),
        make_timed_out(),
        DEAD_LETTERED,
        make_retry_authorized(),
    )
    scenario.run_command(start_attempt).assert_events("attempt-started", attempt=2, may_duplicate=True)


def test_failure_after_cancellation_schedules_no_retry():
    scenario = build_scenario(make_intent(), make_started(), CANCELLED)
    scenario.run_command(report_result, Outcome.transient("503")).assert_events("attempt-failed")
    scenario.assert_status("cancelled", may_have_arrived=False, is_scheduled=False)


def test_late_acceptance_clears_party_at_fault():
    lapsed = ev.AttemptUncertain(attempt=1, review_at=START_MS, party="destination")
    scenario = build_scenario(make_intent(destination="d"), make_started(), lapsed)
    assert scenario.run_command(report_result, Outcome.accepted()).delivery.attempts[0].party is None


@pytest.mark.parametrize(
    ("remaining_seconds", "retry_after", "expected_delay_seconds"), [(40, None, 25), (20, None, None), (40, 26, None)]
)
def test_backoff_past_expiry_is_shortened_for_last_attempt(remaining_seconds, retry_after, expected_delay_seconds):
    profile = PROFILE._replace(max_attempts=9, cap_ms=HOUR_MS)
    failures = [*(make_started(number), make_failed(number), RETRY_SCHEDULED) for number in range(1, 5)]
    intent = make_intent(profile=profile, expires_at=START_MS + remaining_seconds * 1000)
    scenario = build_scenario(intent, *failures, make_started(5))
    scenario.run_command(report_result, Outcome.transient("503", retry_after=retry_after), 5)
    if expected_delay_seconds:
        scenario.assert_events("attempt-failed", "retry-scheduled", due_at=START_MS + expected_delay_seconds * 1000)
    else:
        scenario.assert_events("attempt-failed", "expired")
