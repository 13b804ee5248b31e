import time
from datetime import datetime
from math import inf, nan
from zoneinfo import ZoneInfo

import pytest

from sendbook import InvalidInput, Outcome, Retry
from sendbook.channels.http_response import parse_retry_after
from tests.ledger.domain.builders import (
    HOUR_MS,
    MINUTE_MS,
    PROFILE,
    SECOND_MS,
    START_MS,
    build_scenario,
    make_intent,
    make_started,
    report_result,
)

BACKOFF_MS = 5 * SECOND_MS


@pytest.mark.parametrize("failure_count", [47, 1025, 10**6])
def test_backoff_stays_within_cap_for_large_failure_counts(failure_count):
    profile = PROFILE._replace(cap_ms=HOUR_MS)
    assert [profile.compute_backoff_ms(failure_count, jitter) for jitter in (0, 1)] == [HOUR_MS // 2, HOUR_MS]


def test_backoff_doubles_up_to_cap():
    assert [PROFILE.compute_backoff_ms(failure_count, 1) // SECOND_MS for failure_count in range(1, 6)] == [
        10,
        20,
        40,
        60,
        60,
    ]


def test_default_retry_schedule_exceeds_one_day_and_ends_before_expiry():
    profile = Retry().to_profile()
    min_total_ms, max_total_ms = (
        sum(profile.compute_backoff_ms(failure_count, jitter) for failure_count in range(1, profile.max_attempts))
        for jitter in (0, 1)
    )
    assert 24 * HOUR_MS < min_total_ms < max_total_ms < profile.expire_after_ms


@pytest.mark.parametrize(
    ("header", "expected_delay_ms"),
    [
        *((invalid, BACKOFF_MS) for invalid in ("-1", "nan", "inf", "9" * 5000, "", "Sun, 06 Nov 1994 08:49:37 GMT")),
        ("0.5", BACKOFF_MS),
        ("120", 2 * MINUTE_MS),
        ("9999999999", HOUR_MS),
        ("Fri, 31 Dec 9999 23:59:59 GMT", HOUR_MS),
        ("120, 600", BACKOFF_MS),
    ],
    ids=lambda value: str(value)[:30],
)
def test_retry_after_header_is_ignored_if_invalid_and_clamped_if_valid(header, expected_delay_ms):
    outcome = Outcome.rate_limited("429", retry_after=parse_retry_after(header))
    scenario = build_scenario(make_intent(), make_started())
    scenario.run_command(report_result, outcome)
    scenario.assert_events("attempt-failed", "retry-scheduled", due_at=START_MS + expected_delay_ms)


@pytest.mark.parametrize("retry_after", [nan, inf, -1, 0, "soon"])
def test_invalid_retry_after_from_channel_is_ignored(retry_after):
    scenario = build_scenario(make_intent(), make_started())
    scenario.run_command(report_result, Outcome.rate_limited("429", retry_after=retry_after))
    scenario.assert_events("attempt-failed", "retry-scheduled", due_at=START_MS + BACKOFF_MS)


def test_retry_after_beyond_expiry_expires_delivery():
    scenario = build_scenario(make_intent(expires_at=START_MS + MINUTE_MS), make_started())
    scenario.run_command(report_result, Outcome.rate_limited("429", retry_after=60))
    scenario.assert_events("attempt-failed", "expired")


@pytest.fixture(params=["UTC", "Pacific/Chatham"])
def mismatched_time_zones(request):
    """Set different time zones for the process and for its PostgreSQL sessions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        patch.setenv("PGTZ", "America/St_Johns")
        time.tzset()
        yield
    time.tzset()


def test_two_hours_across_end_of_daylight_saving_time_are_7200_seconds(
    mismatched_time_zones, open_ledger, clock, provider
):
    send_at = datetime(2026, 10, 25, 1, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    clock.now = datetime.fromisoformat("2026-10-24T12:00Z")
    ledger = open_ledger(channels={"email": provider.make_channel(retry=Retry(expire_after="2h"))})
    ledger.send(key="k", channel="email", body="b", send_at=send_at)
    assert ledger.status("k").expires_at.isoformat() == "2026-10-25T01:30:00+00:00"
    assert ledger.status("k").expires_at.timestamp() - send_at.timestamp() == 7200


@pytest.mark.parametrize("field", ["send_at", "expires_at"])
def test_naive_datetime_is_rejected(ledger, field):
    with pytest.raises(InvalidInput, match=f"{field}: needs a time zone"):
        ledger.send(key="k", channel="email", body="b", **{field: "2027-06-01T09:00:00"})
