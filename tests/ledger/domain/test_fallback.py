import pytest

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.fallback import advance_chain
from tests.ledger.domain.builders import (
    ACKNOWLEDGED,
    CANCELLED,
    DEAD_LETTERED,
    EXPIRY_MS,
    HOUR_MS,
    START_MS,
    build_scenario,
    make_accepted,
    make_failed,
    make_intent,
    make_lease_expired,
    make_receipt,
    make_retry_authorized,
    make_started,
    make_timed_out,
)

SENT = (make_started(), make_accepted(), ACKNOWLEDGED)
REJECTED = (make_started(), make_failed(), DEAD_LETTERED)
UNCERTAIN = (make_started(), make_timed_out(), DEAD_LETTERED)
SKIPPED = (ev.Cancelled(actor="sendbook", cause="not-needed"),)
TIMED_OUT, OPENED = ev.Expired(cause="timed-out"), ev.FallbackStarted(expires_at=EXPIRY_MS)
NEXT_TARGET_OPENED = [(1, "fallback-started")]
CHAIN_ENDED = [(1, "chain-ended"), (2, "chain-ended")]


def build_chain(*histories, fallback="if-not-arrived", **fields):
    return [
        build_scenario(make_intent(index=index, targets=len(histories), fallback=fallback, **fields), *history).delivery
        for index, history in enumerate(histories)
    ]


def get_chain_events(*histories, **options):
    """Return the target index, and the cause or type, of each event that `advance_chain` returns."""
    events = advance_chain(build_chain(*histories, **options), START_MS)
    return [(delivery.intent.index, getattr(event, "cause", event.type)) for delivery, event in events]


@pytest.mark.parametrize(
    ("first_history", "expected"),
    [
        ((), []),
        ((make_started(), CANCELLED), []),
        (SENT, [(1, "not-needed"), (2, "not-needed")]),
        (REJECTED, NEXT_TARGET_OPENED),
        ((ev.Expired(),), NEXT_TARGET_OPENED),
        ((*SENT, make_receipt("bounced")), NEXT_TARGET_OPENED),
        *(
            ((ev.Suppressed(cause=cause),), NEXT_TARGET_OPENED)
            for cause in ("hard-bounce", "policy", "not-on-allow-list")
        ),
        *(
            ((ev.Suppressed(cause=cause),), CHAIN_ENDED)
            for cause in ("opted-out", "complaint", "manual", "from-the-crm")
        ),
        ((*REJECTED, make_receipt("opted-out")), CHAIN_ENDED),
        ((CANCELLED,), CHAIN_ENDED),
        (UNCERTAIN, CHAIN_ENDED),
    ],
)
def test_next_target_opens_only_without_arrival_or_refusal(first_history, expected):
    assert get_chain_events(first_history, (), ()) == expected


def test_even_if_uncertain_opens_next_target_after_uncertain_attempt():
    assert get_chain_events(UNCERTAIN, (), fallback="even-if-uncertain") == NEXT_TARGET_OPENED


def test_late_bounce_opens_skipped_target():
    assert get_chain_events((*SENT, make_receipt("bounced")), SKIPPED) == NEXT_TARGET_OPENED


def test_target_cancelled_on_standby_is_skipped():
    assert get_chain_events(REJECTED, (CANCELLED,), ()) == [(2, "fallback-started")]


def test_retried_target_cancelled_in_flight_is_not_skipped():
    second_history = (*SKIPPED, make_retry_authorized(), make_started(), CANCELLED, make_timed_out())
    assert get_chain_events((*SENT, make_receipt("bounced")), second_history, SKIPPED) == []


@pytest.mark.parametrize("fixed_expiry", [False, True])
def test_fallback_never_extends_expiry(fixed_expiry):
    [(_, event)] = advance_chain(build_chain(REJECTED, (), fixed_expiry=fixed_expiry), START_MS + HOUR_MS)
    assert event.expires_at == EXPIRY_MS


def test_chain_without_recorded_deadline_has_default_budget_in_every_step_but_last():
    chain = build_chain((), (OPENED,), (OPENED,))
    assert [step.deadline_at for step in chain] == [START_MS + HOUR_MS, START_MS + HOUR_MS, EXPIRY_MS]


def test_retry_that_was_scheduled_past_budget_is_not_overdue_before_it_is_due():
    due_at = START_MS + 2 * HOUR_MS
    first, _ = build_chain((make_started(), make_failed(), ev.RetryScheduled(due_at=due_at)), ())
    assert first.deadline_at == due_at


@pytest.mark.parametrize("step_count", [2, 3, 10])
def test_timed_out_steps_alternate_until_expiry_with_bounded_event_count(step_count):
    chain = build_chain(*[()] * step_count)
    step, opened_indexes = chain[0], [0]
    while now_ms := step.fallback_at:
        step.apply_event(TIMED_OUT, now_ms, 0)
        [(step, event)] = advance_chain(chain, now_ms)
        step.apply_event(event, now_ms, len(opened_indexes))
        opened_indexes.append(step.intent.index)
    assert opened_indexes == [number % step_count for number in range(len(opened_indexes))]
    assert len(opened_indexes) <= 15 * step_count
    assert EXPIRY_MS - step.due_at < 5000 * step_count


def test_step_does_not_time_out_before_another_is_due():
    retry_at = START_MS + 5 * HOUR_MS
    first = (make_started(), make_failed(outcome="transient"), ev.Expired(cause="timed-out", retry_at=retry_at))
    [(_, event)] = advance_chain(build_chain(first, ()), START_MS)
    assert event.step_deadline == retry_at


def test_step_that_is_due_resumes_before_one_in_backoff():
    timed_out = ev.Expired(cause="timed-out", retry_at=START_MS + HOUR_MS)
    first = (make_started(), make_failed(outcome="transient"), timed_out)
    assert get_chain_events(first, (OPENED, TIMED_OUT), (OPENED, *REJECTED)) == [(1, "fallback-started")]


def test_refusal_ends_later_steps_and_resumes_earlier_one():
    refused = (OPENED, ev.Suppressed(cause="opted-out"))
    assert get_chain_events((TIMED_OUT,), refused, ()) == [(2, "chain-ended"), (0, "fallback-started")]


def test_timed_out_step_does_not_resume_after_late_terminal_result():
    first = (make_started(), make_lease_expired(), TIMED_OUT, make_failed(outcome="invalid-address"))
    assert get_chain_events(first, (OPENED, *REJECTED), fallback="even-if-uncertain") == []


def test_discarding_timed_out_step_does_not_end_chain():
    assert get_chain_events((TIMED_OUT, CANCELLED), (OPENED, *REJECTED), ()) == [(2, "fallback-started")]
