"""The statistics of a period, by tenant and channel."""

import json
from collections import Counter
from datetime import timedelta

import pytest

from sendbook import Channel, Conflict, InvalidInput, Outcome, Retry
from sendbook.cli import main
from sendbook.projections.engine import runner
from tests.projections.samples import UrlChannel, release_claim
from tests.support.mails import (
    CONTENT_REJECTED,
    TRANSIENT_FAILURE,
    UNCERTAIN_TIMEOUT,
    advance_and_drain,
    claim_and_report,
    make_mail,
    make_mails,
    send_and_drain,
)


@pytest.fixture
def populated_ledger(open_ledger, provider, clock):
    """The tenant "acme" has one email with each kind of outcome. The attempts of the other tenants succeed."""
    channel = provider.make_channel(retry=Retry(max_attempts=2))
    ledger = open_ledger(channels={"email": channel, "sms": channel})
    scripts = {
        "recovered": [TRANSIENT_FAILURE],
        "uncertain": [UNCERTAIN_TIMEOUT],
        "exhausted": [TRANSIENT_FAILURE, TRANSIENT_FAILURE],
        "rejected": [CONTENT_REJECTED],
    }
    provider.scripts = {**scripts, "refused": [Outcome.opted_out("stop")]}
    ledger.send_many(make_mail(key, tenant="acme") for key in ("quick", "quick", "slow", "bounced", *provider.scripts))
    expired_mail = make_mail("expired", tenant="acme", expires_at=clock.now)
    ledger.send_many([expired_mail, *make_mails(3, channel="sms"), make_mail("x", tenant="rival")])
    with pytest.raises(Conflict):
        ledger.send(make_mail("quick", tenant="acme", body="Other"))
    advance_and_drain(ledger, clock, "2s")
    ledger.receipt(id="quick", tenant="acme", kind="delivered")
    advance_and_drain(ledger, clock, "58s")
    ledger.receipts({"id": "slow", "tenant": "acme", "kind": "delivered", "event_id": event_id} for event_id in "12")
    ledger.receipt(id="bounced", tenant="acme", kind="bounced", cause="policy")
    ledger.send(make_mail("waiting", tenant="rival", channel="sms"))
    clock.advance("30s")
    return ledger


def test_stats_report_every_documented_measure(populated_ledger):
    stats = populated_ledger.stats(tenant="acme").total
    assert (stats.recorded, stats.attempts, stats.sent, stats.delivered, stats.failed) == (9, 11, 5, 2, 3)
    assert (stats.first_attempt_success, stats.retry_recovery) == (3 / 8, 2 / 3)
    assert stats.terminal == dict.fromkeys(
        ("failed:attempts-exhausted", "failed:content-rejected", "bounced:policy", "suppressed:opted-out", "expired"), 1
    )
    assert stats.outcomes == {"accepted": 5, "transient": 3, "uncertain": 1, "content-rejected": 1, "opted-out": 1}
    assert (stats.expired, stats.duplicates, stats.conflicts, stats.uncertain, stats.risky_resends) == (1,) * 5
    assert (stats.latency_p50_ms, stats.latency_p95_ms) == (2000, 60_000)
    assert 53_000 <= stats.longest_wait_ms <= 55_500
    assert populated_ledger.stats(channel="sms").total.mean_wait_ms == 2000


def test_tenant_stats_include_only_that_tenant(populated_ledger):
    for tenant, expected_lag_ms in (("acme", 0), ("rival", 30_000), ("nobody", 0), (None, 30_000)):
        stats, deliveries = populated_ledger.stats(tenant=tenant), list(populated_ledger.list(tenant=tenant))
        assert stats.total.recorded == sum(point.recorded for point in stats.series) == len(deliveries)
        assert Counter(stats.total.statuses) == Counter(delivery.status for delivery in deliveries)
        assert stats.channels.keys() == {delivery.channel for delivery in deliveries}
        assert stats.total.queue_lag_ms == expected_lag_ms
    assert populated_ledger.stats(tenant="rival", channel="email").total.queue_lag_ms == 0


def test_stats_do_not_depend_on_batch_boundaries(populated_ledger, monkeypatch):
    populated_ledger.retry_all()
    populated_ledger.work(drain=True)
    expected = [populated_ledger.stats(), populated_ledger.stats(tenant="acme")]
    for batch_size in (1, 7, 4000):
        monkeypatch.setattr(runner, "EVENT_BATCH_SIZE", batch_size)
        populated_ledger.rebuild("figures")
        assert [populated_ledger.stats(), populated_ledger.stats(tenant="acme")] == expected


def test_period_counts_each_minute_once_for_any_step(ledger, clock):
    start = clock.now
    for number in range(20):
        ledger.send(make_mail(number, tenant="acme"))
        clock.advance("17m")
    period = {"since": start + timedelta(minutes=17), "until": start + timedelta(minutes=17 * 15)}
    for options in ({}, {"step": "1h"}, {"step": "7m"}, {"step": "1d"}, {"tenant": "acme", "step": "1h"}):
        stats = ledger.stats(**period, **options)
        assert stats.total.recorded == sum(point.recorded for point in stats.series) == 14
    assert [ledger.stats(window=window).total.recorded for window in ("1m", "35m", "36500d")] == [0, 2, 20]
    tomorrow = clock.now + timedelta(1)
    for invalid_options in ({"since": tomorrow}, {"window": "1h", **period}, {"window": "9d", "step": "1m"}):
        with pytest.raises(InvalidInput):
            ledger.stats(**invalid_options)


def test_queue_lag_measures_only_due_deliveries(ledger, clock):
    ledger.send(make_mail("retried"))
    claim_and_report(ledger, Outcome.transient("busy", retry_after=60))
    ledger.send(make_mail("tomorrow", send_at=clock.now + timedelta(1)))
    ledger.send(make_mail("backdated", send_at=clock.now - timedelta(1)))
    clock.advance("10s")
    assert ledger.stats().total.queue_lag_ms == 10_000
    claim_and_report(ledger, Outcome.accepted())
    assert (ledger.stats().total.queue_lag_ms, ledger.stats().total.longest_wait_ms) == (0, 10_000)
    clock.advance("80s")
    assert ledger.stats().total.queue_lag_ms == 30_000


def test_tenant_queue_lag_is_found_behind_the_backlog_of_another_tenant(ledger, clock):
    ledger.send_many(make_mails(600, tenant="big"))
    clock.advance("1m")
    ledger.send(make_mail("a", tenant="small"))
    clock.advance("1m")
    assert [ledger.stats(tenant=tenant).total.queue_lag_ms for tenant in ("big", "small")] == [120_000, 60_000]


def test_stats_command_prints_stats_and_doctor_exits_1_on_a_problem(db, open_live, provider, capsys):
    ledger = open_live(channels={"email": provider.make_channel(), "sms": provider.make_channel()})
    send_and_drain(ledger, make_mail("a"), make_mail("b", channel="sms"))
    assert (main(["stats", "--db", db]), main(["doctor", "--db", db])) == (0, 0)
    assert "First-attempt success  100.0%" in capsys.readouterr().out
    assert main(["stats", "--db", db, "--json", "--window", "1h", "--channel", "sms"]) == 0
    assert json.loads(capsys.readouterr().out)["total"]["sent"] == 1
    ledger.send(make_mail("c"))
    assert main(["doctor", "--db", db, "--json"]) == 1
    assert [finding["check"] for finding in json.loads(capsys.readouterr().out)["findings"]] == ["no-worker"]


def test_failures_are_counted_by_party(open_ledger):
    ledger = open_ledger(channels={"email": Channel(), "hooks": UrlChannel()})
    outcomes = (Outcome.channel_fault("401"), Outcome.mailbox_full("5.2.2"), CONTENT_REJECTED, TRANSIENT_FAILURE)
    for index, outcome in enumerate(outcomes):
        for channel in ledger.channels:
            ledger.send(make_mail(f"{channel}{index}", channel=channel))
            claim_and_report(ledger, outcome, channel)
    assert {name: stats.failures_by_party for name, stats in ledger.stats().channels.items()} == {
        "email": {"channel": 1, "recipient": 1, "message": 1, "unknown": 1},
        "hooks": {"destination": 2, "recipient": 1, "message": 1},
    }


def test_delivery_under_a_pause_counts_as_delayed(ledger):
    ledger.send_many(make_mails(5))
    for command, status in ((ledger.pause, "delayed"), (ledger.resume, "queued")):
        command("email")
        assert +Counter(ledger.stats().total.statuses) == {status: 5}
        assert len(list(ledger.list(status=status))) == 5


def test_late_receipt_replaces_the_dead_letter_in_its_own_period(open_email, provider, clock):
    ledger = open_email(retry=Retry(max_attempts=1))
    provider.script_outcomes("a", UNCERTAIN_TIMEOUT)
    send_and_drain(ledger, make_mail("a"))
    advance_and_drain(ledger, clock, "10m")
    assert ledger.stats().total.failed == 1
    clock.advance("3h")
    ledger.receipt(id="a", kind="delivered")
    for window in ("24h", "5m"):
        total = ledger.stats(window=window).total
        assert (total.sent, total.delivered, total.failed, total.terminal, total.retry_recovery) == (1, 1, 0, {}, None)


def test_manual_retry_is_a_recovery_and_a_new_copy_is_not(open_email, provider):
    ledger = open_email(retry=Retry(max_attempts=1))
    provider.script_outcomes("failed", TRANSIENT_FAILURE)
    send_and_drain(ledger, make_mail("copied"), make_mail("failed"))
    ledger.retry("copied", new_copy=True)
    ledger.work(drain=True)
    assert (ledger.stats().total.sent, ledger.stats().total.retry_recovery) == (2, 0)
    ledger.retry("failed")
    ledger.work(drain=True)
    total = ledger.stats().total
    assert (total.sent, total.failed, total.retry_recovery) == (3, 1, 1)


def test_released_attempt_is_not_counted(ledger, clock):
    clock.advance("59s")
    ledger.send(make_mail("a"))
    [claim] = ledger.claim("email")
    clock.advance("2s")
    release_claim(ledger, claim)
    assert ledger.history("a")[-1].text == "Attempt 1 was released before anything was sent, and does not count."
    claim_and_report(ledger, Outcome.accepted())
    stats = ledger.stats(window="5m")
    assert [point.attempts for point in stats.series[-2:]] == [0, 1]
    assert (stats.total.first_attempt_success, stats.total.retry_recovery, stats.total.mean_wait_ms) == (1, None, 2000)
