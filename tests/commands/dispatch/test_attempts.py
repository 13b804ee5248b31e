"""Attempt identity, attempt records, outcome classification, backoff and expiry."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from sendbook import Conflict, InvalidInput, Outcome, Retry
from tests.support.ledgers import drain_with_retries, list_event_types
from tests.support.mails import (
    TRANSIENT_FAILURE,
    UNCERTAIN_TIMEOUT,
    advance_and_drain,
    claim_and_report,
    make_mail,
    make_mails,
    send_and_drain,
)


def test_id_and_handoff_key_are_stable_across_attempts(ledger, provider, clock):
    provider.script_outcomes("a", TRANSIENT_FAILURE, UNCERTAIN_TIMEOUT)
    sent = ledger.send(make_mail("a"))
    drain_with_retries(ledger, clock, rounds=2)
    assert [(m.id, m.handoff_key, m.attempt) for m in provider.messages] == [(sent.id, sent.id, n) for n in (1, 2, 3)]


def test_repeated_key_is_recorded_and_sends_nothing(ledger, provider):
    send_and_drain(ledger, make_mail("a"), make_mail("a"))
    assert ledger.send(make_mail("a")).duplicate
    with pytest.raises(Conflict):
        ledger.send(make_mail("a", body="Other"))
    ledger.work(drain=True)
    assert provider.keys == ["a"]
    assert list_event_types(ledger, "a")[-2:] == ["duplicate-ignored", "conflict-refused"]


def test_attempt_records_times_provider_id_outcome_and_sanitized_code(ledger, clock):
    scheduled_at = clock.now
    ledger.send(make_mail("a"))
    clock.advance("2s")
    [claim] = ledger.claim("email")
    clock.advance("3s")
    ledger.report(claim, Outcome("transient", "503 \x00down\ud83d", "for a@example.com", "request-1"))
    [attempt] = ledger.status("a").attempt_log
    times = (attempt.scheduled_at, attempt.started_at, attempt.ended_at)
    assert times == tuple(scheduled_at + timedelta(seconds=seconds) for seconds in (0, 2, 5))
    assert (attempt.provider_id, attempt.outcome, attempt.code) == ("request-1", "transient", "503-down-")
    assert "example.com" not in str([entry.data for entry in ledger.events()])


def test_only_transient_outcomes_are_retried(ledger, provider, clock):
    expected = {
        "transient": ("sent-to-provider", None, 2),
        "rate_limited": ("sent-to-provider", None, 2),
        "channel_fault": ("sent-to-provider", None, 2),
        "invalid_address": ("failed", "invalid-address", 1),
        "content_rejected": ("failed", "content-rejected", 1),
        "opted_out": ("suppressed", "opted-out", 1),
        "policy": ("suppressed", "policy", 1),
    }
    for kind in expected:
        provider.script_outcomes(kind, getattr(Outcome, kind)("code"))
    ledger.send_many(map(make_mail, expected))
    drain_with_retries(ledger, clock, rounds=2)
    assert {d.key: (d.status, d.cause, d.attempts) for d in ledger.list()} == expected


def test_backoff_doubles_to_cap_with_jitter_and_stops_at_max_attempts(open_email, clock):
    ledger = open_email(retry=Retry(max_attempts=5, base="10s", cap="40s"), breaker={"failures": 0})
    ledger.send_many(make_mails(20))
    for max_delay_seconds in (10, 20, 40, 40):
        claim_and_report(ledger, TRANSIENT_FAILURE)
        delays = {(d.waiting_until - clock.now).total_seconds() for d in ledger.list()}
        assert max_delay_seconds / 2 <= min(delays) < max(delays) <= max_delay_seconds
        assert ledger.claim("email") == []
        clock.advance(f"{max_delay_seconds}s")
    claim_and_report(ledger, TRANSIENT_FAILURE)
    assert {(d.status, d.cause, d.attempts) for d in ledger.list()} == {("failed", "attempts-exhausted", 5)}
    assert ledger.history("m0")[-1].text.count("http-503") == 5


@pytest.mark.parametrize("failure_count", [47, 1025, 10**6])
def test_backoff_stays_within_cap_for_any_failure_count(failure_count):
    profile = Retry(cap="1h").to_profile()
    assert [profile.compute_backoff_ms(failure_count, jitter) for jitter in (0, 1)] == [1_800_000, 3_600_000]


def test_retry_after_is_honoured_up_to_its_bound_and_ignored_if_invalid(ledger, provider, clock):
    backoff_range = (2.5, 5)
    delay_ranges = {
        120: (120, 120),
        9999999999: (3600, 3600),
        10**5000: (3600, 3600),
        0.5: backoff_range,
        -1: backoff_range,
    }
    delay_ranges |= {float("nan"): backoff_range, float("inf"): backoff_range, "soon": backoff_range}
    for index, retry_after in enumerate(delay_ranges):
        provider.script_outcomes(f"m{index}", Outcome.rate_limited("http-429", retry_after=retry_after))
    send_and_drain(ledger, *make_mails(len(delay_ranges)))
    for delivery, (min_seconds, max_seconds) in zip(ledger.list(), delay_ranges.values(), strict=True):
        assert min_seconds <= (delivery.waiting_until - clock.now).total_seconds() <= max_seconds


def test_retry_after_never_schedules_past_expiry(ledger, provider, clock):
    provider.script_outcomes("a", Outcome.rate_limited("http-429", retry_after=600))
    send_and_drain(ledger, make_mail("a", expires_at=clock.now + timedelta(minutes=5)))
    assert ledger.status("a").status == "expired"
    advance_and_drain(ledger, clock, "1h")
    assert provider.keys == ["a"]


def test_expired_delivery_is_never_sent(ledger, provider, clock):
    ledger.send_many(
        [make_mail("stale", expires_at=clock.now), make_mail("old"), make_mail("due", send_at=clock.now + timedelta(2))]
    )
    advance_and_drain(ledger, clock, "3d")
    assert provider.keys == ["due"]
    assert [d.status for d in ledger.list()] == ["expired", "expired", "sent-to-provider"]


def test_expiry_is_exact_across_daylight_saving_change_in_any_time_zone(open_email, clock, monkeypatch):
    monkeypatch.setenv("PGTZ", "Asia/Kathmandu")
    ledger = open_email(retry=Retry(expire_after="2h"))
    start = datetime(2027, 10, 31, 1, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    ledger.send(make_mail("a", send_at=start))
    assert ledger.status("a").expires_at.timestamp() - start.timestamp() == 7200
    assert (ledger.status("a").waiting_for, ledger.status("a").waiting_until) == ("send-at", start)
    with pytest.raises(InvalidInput, match="send_at: needs a time zone"):
        ledger.send(make_mail("b", send_at=start.replace(tzinfo=None)))


def test_crash_after_acceptance_is_resolved_by_lookup_without_resend(open_email, provider, clock):
    ledger = open_email(lookup_function=lambda message: "provider-1")
    ledger.send(make_mail("a"))
    ledger.claim("email")
    advance_and_drain(ledger, clock, "1m")
    delivery = ledger.status("a")
    assert (delivery.status, delivery.attempts, delivery.provider_id) == ("sent-to-provider", 1, "provider-1")
    assert provider.messages == []
    assert "lookup-recorded" in list_event_types(ledger, "a")


def test_crash_without_lookup_reuses_handoff_key_and_sets_may_be_duplicated(ledger, provider, clock):
    ledger.send(make_mail("a"))
    [claim] = ledger.claim("email")
    advance_and_drain(ledger, clock, "1m")
    assert [message.handoff_key for message in provider.messages] == [claim.message.handoff_key]
    assert ledger.status("a").may_be_duplicated


def test_uncertain_attempt_waits_for_receipt_before_resend(open_email, provider, clock):
    ledger = open_email(confirms=True, settles_in="2m")
    provider.default = UNCERTAIN_TIMEOUT
    send_and_drain(ledger, make_mail("confirmed"), make_mail("unconfirmed"))
    advance_and_drain(ledger, clock, "1m")
    assert [(d.status, d.waiting_for) for d in ledger.list()] == [("uncertain", "evidence")] * 2
    ledger.receipt(id="confirmed", kind="delivered")
    drain_with_retries(ledger, clock, rounds=4, step="10m")
    assert [(d.status, d.cause, d.attempts, d.may_be_duplicated) for d in ledger.list()] == [
        ("delivered", None, 1, False),
        ("failed", "uncertain", 2, True),
    ]
    assert ledger.status("unconfirmed").may_have_arrived


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"retry": Retry(max_uncertain_resends=0)}, ("failed", 1, False)),
        ({"deduplicates_for": "1d"}, ("sent-to-provider", 4, False)),
        ({"expects_repeats": True}, ("sent-to-provider", 4, True)),
    ],
)
def test_resends_after_uncertain_attempt_follow_channel_capabilities(open_email, provider, clock, settings, expected):
    ledger = open_email(**settings)
    provider.script_outcomes("a", UNCERTAIN_TIMEOUT, UNCERTAIN_TIMEOUT, UNCERTAIN_TIMEOUT)
    ledger.send(make_mail("a"))
    drain_with_retries(ledger, clock, rounds=3, step="10m")
    delivery = ledger.status("a")
    assert (delivery.status, delivery.attempts, delivery.may_be_duplicated) == expected
