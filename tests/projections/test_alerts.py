"""Alert conditions, and the findings of `doctor`."""

from datetime import timedelta

import psycopg
import pytest

from sendbook import Channel, Ledger, Outcome
from sendbook.diagnostics import find_old_snapshots
from tests.projections.samples import UrlChannel, fail_due_deliveries, make_webhooks
from tests.support.internals import get_store
from tests.support.mails import (
    CONTENT_REJECTED,
    TRANSIENT_FAILURE,
    advance_and_drain,
    claim_and_report,
    make_mail,
    make_mails,
    send_and_drain,
)
from tests.support.waiting import run_concurrently


def list_alerts(ledger):
    return [(alert.kind, alert.channel) for alert in ledger.alerts()]


def list_problems(ledger):
    diagnosis = ledger.doctor()
    problems = [(finding.check, finding.subject) for finding in diagnosis.findings if finding.severity == "problem"]
    assert diagnosis.ok == (not problems)
    return problems


@pytest.fixture
def open_alerting_ledger(open_ledger, provider, sink):
    """Alerts are sent to `sink`. No worker serves the channel "manual": the test claims and reports its attempts."""
    config = {"alerts": {"channel": "ops"}, "channels": {"ops": {"type": "webhook", "url": sink.url}}}
    return lambda: open_ledger(
        config, channels={"email": provider.make_channel(), "manual": Channel(breaker={"failures": 0})}
    )


def list_sent_alerts(sink):
    return [(request.json()["alert"], request.json()["state"]) for request in sink.requests]


def simulate_attempts(ledger, clock, success_count, failure_count, outcome=CONTENT_REJECTED):
    """Move to a new alert window and record attempts in it. Each failure has `outcome`."""
    clock.advance("10m")
    ledger.send_many(make_mails(success_count + failure_count, f"{clock.now:%H%M}-", channel="manual"))
    if failure_count:
        claim_and_report(ledger, outcome, "manual", failure_count)
    claim_and_report(ledger, Outcome.accepted(), "manual")
    ledger.work(drain=True)


def test_outcome_shift_on_one_channel_sends_one_alert_per_episode(open_alerting_ledger, sink, clock):
    ledger = open_alerting_ledger()
    windows = [(40, 0, False), *[(10, 30, True)] * 4, (40, 0, False), (1000, 0, False), (5, 35, True)]
    for success_count, failure_count, expects_alert in windows:
        simulate_attempts(ledger, clock, success_count, failure_count)
        send_and_drain(ledger, *make_mails(20, f"healthy{clock.now:%H%M}-"))
        assert list_problems(ledger) == list_alerts(ledger) == [("outcome-shift", "manual")] * expects_alert
    assert list_sent_alerts(sink) == [("outcome-shift", state) for state in ("raised", "cleared", "raised")]
    assert ledger.alerts()[0].since == clock.now
    assert "88% of 40 attempts in the last 5m were content-rejected" in sink.requests[-1].json()["text"]


def test_outcome_shift_is_measured_against_the_channel_baseline(open_alerting_ledger, clock):
    ledger = open_alerting_ledger()
    for _ in range(3):
        simulate_attempts(ledger, clock, 85, 15)
    simulate_attempts(ledger, clock, 12, 8)
    assert list_alerts(ledger) == []
    simulate_attempts(ledger, clock, 40, 0)
    ledger.receipts({"id": f"{clock.now:%H%M}-{number}", "kind": "bounced"} for number in range(12))
    assert ["were bounced" in alert.text for alert in ledger.alerts()] == [True]


def test_retry_cohort_alert_clears_when_the_cohort_drains(open_alerting_ledger, sink, clock):
    ledger = open_alerting_ledger()
    simulate_attempts(ledger, clock, 270, 30, Outcome.rate_limited("http-429", retry_after=3600))
    advance_and_drain(ledger, clock, "59m")
    assert list_alerts(ledger) == [("retry-cohort", "manual")]
    clock.advance("1m")
    claim_and_report(ledger, Outcome.accepted(), "manual")
    ledger.work(drain=True)
    assert list_sent_alerts(sink) == [("retry-cohort", "raised"), ("retry-cohort", "cleared")]


def test_queue_lag_alert_is_sent_once_by_concurrent_workers_and_not_while_paused(open_alerting_ledger, sink, clock):
    workers = [open_alerting_ledger() for _ in range(3)]
    workers[0].send(make_mail("a", channel="manual"))
    clock.advance("11m")
    run_concurrently(3, lambda number: workers[number].work(drain=True))
    workers[0].work(drain=True)
    assert list_sent_alerts(sink) == [("ageing-queue", "raised")]
    workers[0].pause("manual")
    assert list_alerts(workers[0]) == [("no-worker", "manual")]


def test_idle_ledger_raises_no_alert_and_queries_append_no_events(ledger, provider, clock):
    assert list_problems(ledger) == []
    provider.script_outcomes("m0", TRANSIENT_FAILURE)
    ledger.send_many([*make_mails(30), make_mail("backdated", send_at=clock.now - timedelta(1))])
    for duration in ("2h", "2h", "30d"):
        advance_and_drain(ledger, clock, duration)
    ledger.suppress("a@example.com")
    clock.advance("1d")
    entries = list(ledger.events())
    assert list_problems(ledger) == list_alerts(ledger) == []
    assert list(ledger.events()) == entries
    assert not [entry for entry in entries if entry.type.startswith("alert")]


def test_alert_with_unknown_channel_is_recorded_and_doctor_reports_the_setting(open_ledger, clock):
    ledger = open_ledger({"alerts": {"channel": "emial"}}, channels={"email": Channel()})
    assert list_problems(ledger) == [("alert-settings", None)]
    ledger.send(make_mail("a"))
    advance_and_drain(ledger, clock, "11m")
    assert {alert.kind: alert.since for alert in ledger.alerts()} == {"ageing-queue": clock.now, "no-worker": None}


def test_doctor_reports_due_deliveries_without_a_live_worker(open_ledger, clock):
    ledger = open_ledger(channels={"email": Channel(), "sms": Channel()})
    ledger.send(make_mail("a"))
    assert list_problems(ledger) == [("no-worker", None)]
    ledger.claim("sms")
    assert list_problems(ledger) == [("unserved-channel", "email")]
    ledger.send(make_mail("b"))
    ledger.claim("email")
    ledger.claim("sms")
    assert list_problems(ledger) == []
    clock.advance("1m")
    assert list_problems(ledger) == [("no-worker", None)]


def test_doctor_reports_stalled_and_failed_views(ledger, clock):
    send_and_drain(ledger, make_mail("a"))
    execute_write = get_store(ledger).database.execute_write
    execute_write(
        "INSERT INTO sendbook_views (name, position, error) VALUES ('behind', 1, NULL), ('halted', 2, 'KeyError')"
    )
    clock.advance("2m")
    assert list_problems(ledger) == [("failed-view", "halted")]
    ledger.claim("email")
    assert list_problems(ledger) == [("stalled-view", "behind"), ("failed-view", "halted")]
    execute_write("DROP TABLE sendbook_totals")
    assert ("failed-view", None) in list_problems(ledger)


def test_doctor_reports_the_session_whose_snapshot_blocks_vacuum(postgres_dsn):
    with Ledger(postgres_dsn, channels={"email": Channel()}) as ledger, psycopg.connect(postgres_dsn) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute("SELECT 1")
        ledger.send(make_mail("a"))
        assert ("old-snapshot", None) not in list_problems(ledger)
        [finding] = find_old_snapshots(get_store(ledger), older_than_seconds=0)
        assert f"process ID {connection.info.backend_pid} " in finding.text
        connection.rollback()
        assert list(find_old_snapshots(get_store(ledger), older_than_seconds=0)) == []


@pytest.mark.parametrize(
    ("channel", "outcome"),
    [
        ("email", Outcome.mailbox_full("5.2.2")),
        ("email", Outcome.transient("4.2.2", party="recipient")),
        ("email", TRANSIENT_FAILURE),
        ("hooks", TRANSIENT_FAILURE),
        ("hooks", Outcome.channel_fault("http-404")),
    ],
)
def test_failures_of_one_party_are_a_notice_and_of_many_an_alert(open_ledger, channel, outcome):
    no_breaker = {"failures": 0}
    ledger = open_ledger(channels={"email": Channel(breaker=no_breaker), "hooks": UrlChannel(breaker=no_breaker)})
    ledger.send_many(make_mails(25, "healthy", channel=channel))
    fail_due_deliveries(ledger, Outcome.accepted(), channel)
    ledger.send_many(
        [*make_mails(100, "one", channel=channel, to="a@example.com"), make_mail("other", channel=channel)]
    )
    fail_due_deliveries(ledger, outcome, channel)
    assert list_alerts(ledger) == []
    assert [(finding.check, finding.severity) for finding in ledger.doctor().findings] == [
        ("isolated-failures", "notice")
    ]
    assert "confined to particular recipients or destinations" in ledger.doctor().findings[0].text
    ledger.send_many(make_mails(40, "many", channel=channel))
    fail_due_deliveries(ledger, outcome, channel)
    [text] = [alert.text for alert in ledger.alerts() if alert.kind == "outcome-shift"]
    party = ledger.status("many0").party
    assert text.endswith(f"The failures concern several {party}s." if party else "before.")


def test_channel_failure_is_alerted_and_named_beside_a_failing_recipient(open_ledger):
    ledger = open_ledger(channels={"email": Channel(breaker={"failures": 0})})
    ledger.send_many(make_mails(100, "full", to="a@example.com"))
    fail_due_deliveries(ledger, Outcome.mailbox_full("5.2.2"), "email")
    ledger.send_many(make_mails(25, "refused", to="b@example.com"))
    fail_due_deliveries(ledger, Outcome.channel_fault("http-401"), "email")
    assert list_alerts(ledger) == [("outcome-shift", "email"), ("retry-cohort", "email")]
    assert "were channel-fault" in ledger.alerts()[0].text


def test_bounces_of_one_recipient_raise_no_alert(ledger):
    send_and_drain(ledger, *make_mails(40, to="a@example.com"))
    ledger.receipts({"id": f"m{number}", "kind": "bounced", "cause": "mailbox-full"} for number in range(40))
    assert list_alerts(ledger) == []


def test_destination_behind_its_breaker_raises_no_queue_alert(open_ledger, clock):
    ledger = open_ledger(channels={"hooks": UrlChannel(breaker={"failures": 2})})
    ledger.send_many(make_webhooks(2, "https://customer.example/", "first"))
    fail_due_deliveries(ledger, TRANSIENT_FAILURE)
    ledger.send_many(make_webhooks(100, "https://customer.example/", "held"))
    for _ in range(4):
        clock.advance("5m")
        fail_due_deliveries(ledger, TRANSIENT_FAILURE)
    assert list_alerts(ledger) == []


def test_destinations_of_one_tenant_raise_no_alert_while_another_tenant_succeeds(open_ledger):
    ledger = open_ledger(channels={"hooks": UrlChannel(breaker={"failures": 0})})
    ledger.send_many(make_mails(40, channel="hooks", tenant="acme"))
    fail_due_deliveries(ledger, TRANSIENT_FAILURE)
    assert list_alerts(ledger) == [("outcome-shift", "hooks"), ("retry-cohort", "hooks")]
    ledger.send(make_mail("healthy", channel="hooks", tenant="rival"))
    claim_and_report(ledger, Outcome.accepted(), "hooks")
    assert list_alerts(ledger) == []


def test_probe_of_a_failing_destination_is_not_queue_lag(open_ledger, clock):
    ledger = open_ledger(channels={"hooks": UrlChannel(breaker={"failures": 1})})
    ledger.send_many([webhook for host in "ab" for webhook in make_webhooks(30, f"https://{host}.example/", host)])
    fail_due_deliveries(ledger, TRANSIENT_FAILURE)
    clock.advance("30m")
    assert len(ledger.claim("hooks", 1)) == 1  # The other destination's probe is ready, and waits for a slot.
    assert (ledger.stats().total.queue_lag_ms, list_alerts(ledger)) == (0, [])
    ledger.send_many(make_webhooks(1, "https://healthy.example/", "healthy"))
    clock.advance("11m")
    assert ledger.stats().total.queue_lag_ms == 11 * 60_000


def test_pace_of_a_bulk_retry_is_not_queue_lag(open_ledger, clock):
    ledger = open_ledger(channels={"email": Channel()})
    ledger.send_many(make_mails(5))
    claim_and_report(ledger, CONTENT_REJECTED)
    ledger.pause("email")
    ledger.retry_all(status="failed", per_second=1)
    clock.advance("1h")
    ledger.resume("email")
    assert len(ledger.claim("email")) == 1
    assert (ledger.stats().total.queue_lag_ms, list_alerts(ledger)) == (0, [])
    clock.advance("11m")
    assert ("ageing-queue", "email") in list_alerts(ledger)


def test_failing_fixed_url_is_an_alert_however_few_recipients_it_has(open_alerting_ledger, clock):
    ledger = open_alerting_ledger()
    ledger.send_many([make_mail(f"m{number}", channel="manual", to="ann@example.com") for number in range(40)])
    claim_and_report(ledger, Outcome.transient("http-503", party="destination"), "manual")
    assert list_alerts(ledger) == [("outcome-shift", "manual"), ("retry-cohort", "manual")]
    assert not [alert.text for alert in ledger.alerts() if "several" in alert.text]


def test_alert_notifications_that_a_pause_held_arrive_in_order(open_ledger, provider, clock):
    ledger = open_ledger(
        {"alerts": {"channel": "email", "to": "oncall@example.com"}}, channels={"email": provider.make_channel()}
    )
    ledger.pause("*")
    ledger.send(make_mail("code", expires_at=clock.now + timedelta(minutes=1)))
    advance_and_drain(ledger, clock, "2m")
    raised_key, cleared_key = (f"sendbook-alert:expired-while-paused:email:{version}" for version in (1, 2))
    assert ledger.status(raised_key).waiting_for == "pause"
    provider.script_outcomes(raised_key, TRANSIENT_FAILURE)
    ledger.resume("*")
    ledger.work(drain=True)
    assert ledger.status(cleared_key).waiting_for == "earlier-message"
    advance_and_drain(ledger, clock, "10m")
    assert {ledger.status(key).status for key in (raised_key, cleared_key)} == {"sent-to-provider"}
