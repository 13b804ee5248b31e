"""Every command in every state. The expectations come from the requirements, and not from the transition table."""

import pytest

from sendbook import IllegalTransition, Outcome, Status
from sendbook.ledger.domain import attempts, interventions, lifecycle
from sendbook.ledger.domain import events as ev
from tests.ledger.domain.builders import (
    ACKNOWLEDGED,
    CANCELLED,
    DEAD_LETTERED,
    EXPIRY_MS,
    HOUR_MS,
    PROFILE,
    RETRY_SCHEDULED,
    START_MS,
    build_scenario,
    cancel_delivery,
    expire_lease,
    make_accepted,
    make_failed,
    make_intent,
    make_lease_expired,
    make_receipt,
    make_retry_authorized,
    make_started,
    receive_receipt,
    record_lookup,
    report_result,
    retry_delivery,
    start_attempt,
)

STANDBY = make_intent(index=1, targets=2, fallback="if-not-arrived")
FIRST_STEP = make_intent(targets=2, fallback="if-not-arrived")
TIMED_OUT = ev.Expired(cause="timed-out")
RELEASED = ev.AttemptReleased(attempt=1)
SENDING = (make_intent(), make_started())
SENT = (*SENDING, make_accepted(), ACKNOWLEDGED)
DEAD_LETTER = (*SENDING, make_failed(outcome="content-rejected"), DEAD_LETTERED)
ACCEPTED_BY_RECEIPT = ev.SinkAccepted(source="receipt")

# The expected status and the past events of each state.
STATES = {
    "queued": ("queued", make_intent()),
    "not-due": ("queued", make_intent(send_at=START_MS + HOUR_MS)),
    "standby": ("delayed", STANDBY),
    "skipped": ("cancelled", STANDBY, ev.Cancelled(actor="sendbook", cause="not-needed")),
    "timed-out": ("expired", FIRST_STEP, TIMED_OUT),
    "released": ("queued", *SENDING, RELEASED),
    "sending": ("sending", *SENDING),
    "confirmed-in-flight": ("delivered", *SENDING, make_receipt("delivered"), ACCEPTED_BY_RECEIPT),
    "cancelled-in-flight": ("cancelled", *SENDING, CANCELLED),
    "backing-off": ("delayed", *SENDING, make_failed(), RETRY_SCHEDULED),
    "lease-expired": ("uncertain", *SENDING, make_lease_expired()),
    "resend-due": ("uncertain", *SENDING, make_lease_expired(), RETRY_SCHEDULED),
    "sent": ("sent-to-provider", *SENT),
    "delivered": ("delivered", *SENT, make_receipt("delivered")),
    "bounced": ("failed", *SENT, make_receipt("bounced")),
    "dead-letter": ("failed", *DEAD_LETTER),
    "retried": ("queued", *DEAD_LETTER, make_retry_authorized()),
    "expired": ("expired", make_intent(), ev.Expired()),
    "suppressed": ("suppressed", make_intent(), ev.Suppressed(cause="manual")),
    "cancelled": ("cancelled", make_intent(), CANCELLED),
    "erased": ("failed", *DEAD_LETTER, ev.ContentErased(actor="ana")),
}
NEVER_ATTEMPTED = "queued not-due released standby skipped timed-out expired suppressed cancelled"
RESULT_REPORTED = "backing-off sent delivered bounced dead-letter retried erased"
REJECTED = "rejected"

# Each command maps a result, written "new event types > new status", to the states in which it is expected.
COMMANDS = {
    "claim": (
        start_attempt,
        {
            "attempt-started > sending": "queued released backing-off resend-due retried",
            REJECTED: (
                "not-due standby skipped sending confirmed-in-flight cancelled-in-flight lease-expired sent "
                "delivered bounced dead-letter timed-out expired suppressed cancelled erased"
            ),
        },
    ),
    "report acceptance": (
        lambda scenario: report_result(scenario, Outcome.accepted()),
        {
            "sink-accepted acknowledged > sent-to-provider": "sending lease-expired resend-due",
            "sink-accepted acknowledged > delivered": "confirmed-in-flight",
            "sink-accepted > sent-to-provider": "cancelled-in-flight",
            "": RESULT_REPORTED,
            REJECTED: NEVER_ATTEMPTED,
        },
    ),
    "report a transient failure": (
        lambda scenario: report_result(scenario, Outcome.transient("503")),
        {
            "attempt-failed retry-scheduled > delayed": "sending lease-expired",
            "attempt-failed > delayed": "resend-due",
            "attempt-failed acknowledged > delivered": "confirmed-in-flight",
            "attempt-failed > cancelled": "cancelled-in-flight",
            "": RESULT_REPORTED,
            REJECTED: NEVER_ATTEMPTED,
        },
    ),
    "report a rejection": (
        lambda scenario: report_result(scenario, Outcome.content_rejected("422")),
        {
            "attempt-failed dead-lettered > failed": "sending lease-expired resend-due",
            "attempt-failed acknowledged > delivered": "confirmed-in-flight",
            "attempt-failed > cancelled": "cancelled-in-flight",
            "": RESULT_REPORTED,
            REJECTED: NEVER_ATTEMPTED,
        },
    ),
    "report an opt-out": (
        lambda scenario: report_result(scenario, Outcome.opted_out("410")),
        {
            "attempt-failed suppressed > suppressed": "sending lease-expired resend-due",
            "attempt-failed acknowledged > delivered": "confirmed-in-flight",
            "attempt-failed > cancelled": "cancelled-in-flight",
            "": RESULT_REPORTED,
            REJECTED: NEVER_ATTEMPTED,
        },
    ),
    "report a timeout": (
        lambda scenario: report_result(scenario, Outcome.uncertain("timeout")),
        {
            "attempt-uncertain retry-scheduled > uncertain": "sending lease-expired",
            "attempt-uncertain > uncertain": "resend-due",
            "attempt-uncertain acknowledged > delivered": "confirmed-in-flight",
            "attempt-uncertain > cancelled": "cancelled-in-flight",
            "": RESULT_REPORTED,
            REJECTED: NEVER_ATTEMPTED,
        },
    ),
    "expire the lease": (
        expire_lease,
        {
            "attempt-uncertain retry-scheduled > uncertain": "sending",
            "attempt-uncertain acknowledged > delivered": "confirmed-in-flight",
            "attempt-uncertain > cancelled": "cancelled-in-flight",
            REJECTED: f"{NEVER_ATTEMPTED} {RESULT_REPORTED} lease-expired resend-due",
        },
    ),
    "release the claim": (
        lambda scenario: scenario.apply_events(attempts.release_attempt(scenario.delivery, 1, 0)),
        {
            "attempt-released > queued": "sending",
            "attempt-released > delivered": "confirmed-in-flight",
            "attempt-released > cancelled": "cancelled-in-flight",
            "": f"{NEVER_ATTEMPTED} {RESULT_REPORTED} lease-expired resend-due",
        },
    ),
    "mark as restored": (
        lambda scenario: scenario.apply_events(interventions.mark_restored(scenario.delivery, "ana", 0)),
        {
            "delivery-restored > queued": "queued not-due released retried",
            "delivery-restored > delayed": "standby backing-off",
            "delivery-restored > sending": "sending",
            "delivery-restored > uncertain": "lease-expired resend-due",
            "delivery-restored > delivered": "confirmed-in-flight",
            "delivery-restored > cancelled": "skipped cancelled-in-flight",
            "delivery-restored > expired": "timed-out",
            "": "sent delivered bounced dead-letter expired suppressed cancelled erased",
        },
    ),
    "record a lookup hit": (
        lambda scenario: record_lookup(scenario, Outcome.accepted()),
        {
            "lookup-recorded sink-accepted acknowledged > sent-to-provider": (
                "backing-off lease-expired resend-due retried"
            ),
            "lookup-recorded sink-accepted > sent-to-provider": "sending cancelled-in-flight sent dead-letter erased",
            "lookup-recorded sink-accepted > delivered": "confirmed-in-flight delivered",
            "lookup-recorded sink-accepted > failed": "bounced",
            REJECTED: NEVER_ATTEMPTED,
        },
    ),
    "receive a delivery receipt": (
        lambda scenario: receive_receipt(scenario, make_receipt("delivered")),
        {
            "receipt-recorded sink-accepted acknowledged > delivered": "backing-off lease-expired resend-due retried",
            "receipt-recorded sink-accepted > delivered": "sending cancelled-in-flight dead-letter erased",
            "": NEVER_ATTEMPTED,
            "receipt-recorded > delivered": "confirmed-in-flight sent delivered",
            "receipt-recorded > failed": "bounced",
        },
    ),
    "receive a bounce": (
        lambda scenario: receive_receipt(scenario, make_receipt("bounced")),
        {
            "receipt-recorded sink-accepted acknowledged > failed": "backing-off lease-expired resend-due retried",
            "receipt-recorded sink-accepted > failed": "sending cancelled-in-flight dead-letter erased",
            "": NEVER_ATTEMPTED,
            "receipt-recorded > failed": "confirmed-in-flight sent delivered bounced",
        },
    ),
    "cancel": (
        cancel_delivery,
        {
            "cancelled > cancelled": (
                "queued not-due standby skipped sending backing-off lease-expired resend-due dead-letter bounced "
                "retried erased released timed-out"
            ),
            "": "confirmed-in-flight cancelled-in-flight sent delivered expired suppressed cancelled",
        },
    ),
    "retry": (
        retry_delivery,
        {
            "retry-authorized > queued": "skipped timed-out bounced dead-letter expired suppressed cancelled",
            REJECTED: (
                "queued not-due standby sending confirmed-in-flight cancelled-in-flight backing-off lease-expired "
                "resend-due released sent delivered retried erased"
            ),
        },
    ),
    "send a new copy": (
        lambda scenario: retry_delivery(scenario, new_copy=True),
        {
            "retry-authorized > queued": (
                "skipped timed-out sent delivered bounced dead-letter expired suppressed cancelled"
            ),
            REJECTED: (
                "queued not-due standby sending confirmed-in-flight cancelled-in-flight backing-off lease-expired "
                "resend-due released retried erased"
            ),
        },
    ),
    "start the fallback": (
        lambda scenario: scenario.apply_events(ev.FallbackStarted(expires_at=EXPIRY_MS)),
        {
            "fallback-started > queued": "standby skipped timed-out",
            REJECTED: (
                f"{RESULT_REPORTED} queued not-due sending confirmed-in-flight cancelled-in-flight lease-expired "
                "resend-due released expired suppressed cancelled"
            ),
        },
    ),
    "erase": (
        lambda scenario: scenario.apply_events(ev.ContentErased(actor="ana")),
        {
            "content-erased > cancelled": "skipped cancelled-in-flight cancelled",
            "content-erased > failed": "bounced dead-letter erased",
            "content-erased > sent-to-provider": "sent",
            "content-erased > delivered": "delivered",
            "content-erased > expired": "timed-out expired",
            "content-erased > suppressed": "suppressed",
            REJECTED: (
                "queued not-due released standby sending confirmed-in-flight backing-off lease-expired resend-due "
                "retried"
            ),
        },
    ),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_command_gives_expected_result_in_every_state(name):
    command, expectations = COMMANDS[name]
    expected = {state: result for result, states in expectations.items() for state in states.split()}
    assert {state: describe_command_result(command, *STATES[state]) for state in STATES} == expected


def describe_command_result(command, status_before, *events):
    scenario = build_scenario(*events).assert_status(status_before)
    try:
        scenario.run_command(command)
    except IllegalTransition:
        scenario.assert_events().assert_status(status_before)
        return REJECTED
    types = " ".join(event.type for event in scenario.new_events)
    return f"{types} > {scenario.delivery.status}" if types or scenario.delivery.status != status_before else ""


def test_states_cover_every_status_and_phase():
    deliveries = [build_scenario(*events).delivery for _, *events in STATES.values()]
    assert {delivery.status for delivery in deliveries} == set(Status)
    assert {delivery.phase for delivery in deliveries} == set(lifecycle.TRANSITIONS) - {lifecycle.NEW}


@pytest.mark.parametrize(
    ("past_events", "event"),
    [
        ((), make_started()),
        ((), make_receipt("delivered")),
        ((make_intent(),), make_intent()),
        ((make_intent(),), make_started(2)),
        ((make_intent(),), ACKNOWLEDGED),
        (SENDING, make_started(2)),
        (SENDING, ev.Expired()),
        ((*SENDING, make_failed()), ev.RetryScheduled(due_at=EXPIRY_MS)),
        ((*SENDING, make_failed()), make_accepted()),
        (
            (make_intent(profile=PROFILE._replace(max_attempts=1)), make_started(), make_failed(), RETRY_SCHEDULED),
            make_started(2),
        ),
        (SENT, CANCELLED),
        ((*SENDING, RELEASED), RELEASED),
        ((*SENDING, make_lease_expired()), RELEASED),
        ((make_intent(),), TIMED_OUT),
        ((FIRST_STEP, make_started(), make_lease_expired()), TIMED_OUT),
        ((make_intent(),), ev.StepExtended(step_deadline=START_MS + 2 * HOUR_MS)),
        (SENT, make_retry_authorized()),
        (DEAD_LETTER, RETRY_SCHEDULED),
    ],
)
def test_aggregate_rejects_illegal_event(past_events, event):
    build_scenario(*past_events).assert_rejected(lambda scenario: scenario.apply_events(event), match="delivery")
