"""Properties of the parsers for durations, rate limits, Retry-After headers, addresses and config."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sendbook import Channel, ConfigError
from sendbook.channels.http_response import parse_retry_after
from sendbook.config import build_channel_policies, load_config
from sendbook.ledger.domain.addresses import normalize_address
from sendbook.ledger.domain.times import format_duration, parse_duration

TIMEDELTA_UNITS = {"ms": "milliseconds", "s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


@given(
    st.dictionaries(st.sampled_from(list(TIMEDELTA_UNITS)), st.integers(0, 9999), min_size=1),
    st.sampled_from(["", " "]),
)
def test_duration_is_sum_of_its_components(amount_by_unit, separator):
    text = separator.join(f"{amount}{unit}" for unit, amount in amount_by_unit.items())
    assert parse_duration(text) == timedelta(
        **{TIMEDELTA_UNITS[unit]: amount for unit, amount in amount_by_unit.items()}
    )


@given(st.integers(0, 10**12))
def test_formatted_duration_round_trips_within_rounding_error(duration_ms):
    parsed_ms = parse_duration(format_duration(duration_ms)) / timedelta(milliseconds=1)
    assert parsed_ms == pytest.approx(duration_ms, rel=0.051)


@given(st.integers(1, 10**6), st.integers(1, 999), st.sampled_from(list(TIMEDELTA_UNITS)))
def test_rate_limit_is_count_divided_by_period(count, unit_count, unit):
    period_seconds = timedelta(**{TIMEDELTA_UNITS[unit]: unit_count}).total_seconds()
    assert Channel(rate_limit=f"{count}/{unit_count}{unit}").rate_limit == pytest.approx(count / period_seconds)


@given(st.integers(1, 1000), st.integers(1, 10**7), st.integers(0, 10**7))
def test_retry_settings_reach_retry_profile_unchanged(attempts, base_ms, cap_margin_ms):
    retry = {"max_attempts": attempts, "base": f"{base_ms}ms", "cap": f"{base_ms + cap_margin_ms}ms"}
    policies = build_channel_policies(*load_config({"channels": {"hooks": {"type": "webhook", "retry": retry}}}, {}))
    profile = policies["hooks"].retry
    assert (profile.max_attempts, profile.base_ms, profile.cap_ms) == (attempts, base_ms, base_ms + cap_margin_ms)


@given(st.integers(1, 10**12), st.integers(60, 10**9))
def test_retry_after_is_parsed_as_seconds_or_http_date(seconds, future_seconds):
    assert parse_retry_after(f" {seconds} ") == seconds
    started_at = datetime.now(UTC)
    date = started_at.replace(microsecond=0) + timedelta(seconds=future_seconds)
    delay_seconds = parse_retry_after(format_datetime(date, usegmt=True))
    min_delay = date - datetime.now(UTC) - timedelta(seconds=1)
    assert min_delay <= timedelta(seconds=delay_seconds) <= date - started_at


@given(st.from_regex(r"[a-z][a-z0-9+]{0,8}", fullmatch=True), st.sampled_from(["example.test", "bücher.test"]))
def test_email_address_variants_normalize_to_same_address(mailbox, domain):
    address = f"{mailbox}@{domain}"
    idna_address = f"{mailbox}@{domain.encode('idna').decode()}"
    variants = (address.upper(), f'"Ana <x@y.test>" <{address}>', f"mailto:{address}", f" {address}. ", idna_address)
    assert set(map(normalize_address, variants)) == {address}


@pytest.mark.parametrize("opening_token", ["(", "a:"])
def test_deeply_nested_address_is_normalized(opening_token):
    assert normalize_address(opening_token * 2000 + "<a@example.test>") == "a@example.test"


def test_address_with_invalid_punycode_is_unchanged():
    address = f"a@xn--{'9' * 200}a.test"
    assert normalize_address(address) == address


@pytest.mark.parametrize("table", [1, {}, {"type": "webhook", "url": "env:SENDBOOK_NOT_SET"}])
def test_config_error_is_one_line_when_channel_name_contains_newline(table):
    with pytest.raises(ConfigError) as raised:
        load_config({"channels": {"a\nb": table}}, {})
    assert str(raised.value).isprintable()
