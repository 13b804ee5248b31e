"""Bounded fuzzing of the parsers: corrupted input is either parsed, or rejected with a one-line error."""

import io
import json
import tomllib
from datetime import timedelta
from functools import partial
from math import isfinite

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sendbook import Channel, ConfigError, InvalidInput, Ledger, Retry, check_proof, keygen
from sendbook.channels.bounces import read_bounces
from sendbook.channels.email import postmark, resend, ses
from sendbook.channels.http_response import parse_retry_after
from sendbook.channels.provider_events import read_json_events
from sendbook.channels.sms import twilio_callbacks
from sendbook.config import build_channel_policies, load_config
from sendbook.importing import validate_file
from sendbook.ledger.domain.addresses import normalize_address
from sendbook.ledger.domain.times import parse_duration
from tests.channels.email.test_bounces import make_dsn, make_report
from tests.channels.stubs.provider import HANDOFF_KEY

EDGE_CASE_STRINGS = [
    *'",;:=[]{}()<>\\\r\n\0\t-.e@',
    *("\r\n", "null", "true", "nan", "inf", "1e999", "9" * 5000, "[" * 2000, "(" * 2000, "\\ud83d", "\u2028", "\ufeff"),
    *("env:", "=?utf-8?b?", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"),
]
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from([*EDGE_CASE_STRINGS, "\ud83d"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)

SAMPLE_CONFIG = """public_url = "https://example.test"
allow_only = ["*@example.test"]
retention = "30d"
[worker]
lease = "30s"
[channels.orders]
type = "webhook"
url = "https://example.test/hooks"
timeout = "15s"
rate_limit = "600/m"
retry = { max_attempts = 3, base = "5s", cap = "4h" }
[channels.email]
type = "postmark"
token = "t"
sender = "Shop <shop@example.test>"
"""
SAMPLE_ROW = {"key": "a", "channel": "sms", "to": "+15550100", "data": {"n": [1]}, "send_at": "2027-01-31T09:00:00Z"}
SAMPLE_CSV = 'Orders\r\n\r\nKey;Channel;Body;Priority;Data\r\na;sms;"two\nlines";5;"{""n"": 1}"\r\n'
TIMESTAMP = "2027-01-02T09:00:00Z"
PROVIDER_EVENTS = {
    "postmark": (
        partial(postmark.parse_receipts, "outbound"),
        {"RecordType": "Bounce", "Type": "HardBounce", "MessageID": "p", "Email": "a@example.test"}
        | {"Details": "550 5.1.1 unknown", "BouncedAt": TIMESTAMP, "Metadata": {"sendbook_id": HANDOFF_KEY}},
    ),
    "resend": (
        partial(resend.parse_receipts, "r"),
        {"type": "email.bounced", "created_at": TIMESTAMP}
        | {"data": {"email_id": "p", "to": ["a@example.test"], "bounce": {"type": "Permanent", "message": "no"}}},
    ),
    "ses": (
        partial(ses.parse_receipts, "r"),
        {
            "eventType": "Bounce",
            "mail": {"messageId": "p", "tags": {"sendbook_id": [HANDOFF_KEY]}, "timestamp": TIMESTAMP},
        }
        | {"bounce": {"bounceType": "Permanent", "bouncedRecipients": [{"emailAddress": "a@example.test"}]}},
    ),
    "twilio": (
        partial(twilio_callbacks.parse_receipts, HANDOFF_KEY),
        {"MessageSid": "p", "MessageStatus": "undelivered", "ErrorCode": "30005", "To": "+15550100"},
    ),
}
SAMPLE_RECEIPT = {
    "kind": "bounced",
    "id": "k",
    "to": "a@example.test",
    "code": "550",
    "detail": "no",
    "occurred_at": TIMESTAMP,
}


@st.composite
def corrupt_bytes(draw, *samples):
    """Draw one of `samples` as bytes, with up to three spans deleted, replaced or copied."""
    data = draw(st.sampled_from(samples))
    data = data.encode() if isinstance(data, str) else data
    for _ in range(draw(st.integers(1, 3))):
        offset, copy_offset = draw(st.integers(0, len(data))), draw(st.integers(0, len(data)))
        copied_span = data[copy_offset : copy_offset + 20]
        insertions = st.sampled_from(EDGE_CASE_STRINGS).map(str.encode) | st.binary(max_size=4) | st.just(copied_span)
        data = data[:offset] + draw(insertions) + data[offset + draw(st.integers(0, 8)) :]
    return data


@st.composite
def corrupt_structure(draw, value):
    """Draw a copy of the JSON `value` in which one member, at any depth, is deleted or replaced."""
    if not (value and isinstance(value, dict | list)) or draw(st.integers(0, 7)) == 7:
        return draw(JSON_VALUES)
    corrupted = value.copy()
    member_key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 7)) == 7:
        del corrupted[member_key]
    else:
        corrupted[member_key] = draw(corrupt_structure(value[member_key]))
    return corrupted


def corrupt_json(value):
    return corrupt_bytes(json.dumps(value)) | corrupt_structure(value).map(json.dumps).map(str.encode)


def decode_lossily(data):
    return data.decode(errors="replace")


@pytest.fixture(params=[25, pytest.param(500, marks=pytest.mark.slow)])
def run_fuzzer(request):
    """Return a function that calls `check_input` on generated inputs.

    It may raise `allowed_errors`, whose message must be one short, printable line.
    """

    def run_examples(strategy, check_input, allowed_errors=()):
        @settings(max_examples=request.param)
        @given(strategy)
        def check_example(example):
            try:
                check_input(example)
            except allowed_errors as error:
                assert str(error).isprintable() and 0 < len(str(error)) < 1000

        check_example()

    return run_examples


@pytest.fixture
def receipt_ledger(tmp_path):
    """A ledger with one claimed delivery, "k", for checking that any parsed receipt can be stored."""
    with Ledger(tmp_path / "sendbook.db", channels={"email": Channel()}) as ledger:
        ledger.send(key="k", channel="email", to="a@example.test", body="hello")
        ledger.claim("email")
        yield ledger


def test_corrupted_address_normalization_ignores_surrounding_spaces(run_fuzzer):
    def check_input(data):
        assert normalize_address(f" {decode_lossily(data)} ") == normalize_address(decode_lossily(data))

    samples = (
        "Ana <a@xn--bcher-kva.test>",
        "https://[::1]:443/a?b",
        '{"endpoint": "https://a.test"}',
        "+44 (0)20 7946",
    )
    run_fuzzer(corrupt_bytes(*samples), check_input)


def test_corrupted_duration_is_in_range_or_rejected(run_fuzzer):
    def check_input(data):
        assert timedelta(0) <= parse_duration(decode_lossily(data)) <= timedelta(days=36_500)

    run_fuzzer(corrupt_bytes("1h30m", "1.5d", "250ms"), check_input, ValueError)


def test_corrupted_retry_after_is_ignored_or_clamped(run_fuzzer):
    profile = Retry().to_profile()

    def check_input(data):
        if (seconds := parse_retry_after(decode_lossily(data))) is not None:
            assert isfinite(seconds) and 0 < profile.clamp_retry_after_ms(seconds) <= profile.max_retry_after_ms

    run_fuzzer(
        corrupt_bytes("120", "0.5", "Fri, 31 Dec 9999 23:59:59 GMT", "Sunday, 06-Nov-64 08:49:37 +0100"), check_input
    )


def test_corrupted_config_file_is_usable_or_rejected(run_fuzzer, tmp_path):
    def check_input(data):
        (tmp_path / "sendbook.toml").write_bytes(data)
        for policy in build_channel_policies(*load_config(tmp_path / "sendbook.toml", {})).values():
            assert policy.retry.compute_backoff_ms(1, 0) > 0

    check_input(SAMPLE_CONFIG.encode())
    run_fuzzer(corrupt_bytes(SAMPLE_CONFIG), check_input, ConfigError)


def test_config_with_wrong_value_types_is_usable_or_rejected(run_fuzzer):
    def check_input(table):
        config, channels = load_config(table, {})
        assert build_channel_policies(config, channels).keys() == config.channels.keys()

    run_fuzzer(
        corrupt_structure(tomllib.loads(SAMPLE_CONFIG)).filter(lambda table: isinstance(table, dict)),
        check_input,
        ConfigError,
    )


def test_corrupted_import_file_is_parsed_or_rejected(run_fuzzer):
    def check_input(data):
        with validate_file(io.BytesIO(data)) as file:
            assert len(list(file)) == file.row_count

    for sample in (SAMPLE_CSV, json.dumps([SAMPLE_ROW])):
        check_input(sample.encode())
    run_fuzzer(
        corrupt_bytes(SAMPLE_CSV, f"{json.dumps(SAMPLE_ROW)}\n" * 2) | corrupt_json([SAMPLE_ROW]),
        check_input,
        InvalidInput,
    )


def test_corrupted_receipt_does_not_affect_valid_receipt_in_same_batch(run_fuzzer, receipt_ledger):
    def check_input(fields):
        valid_result, _ = receipt_ledger.receipts([{"kind": "delayed", "id": "k"}, fields])
        assert valid_result.id == receipt_ledger.status("k").id

    run_fuzzer(corrupt_structure(SAMPLE_RECEIPT), check_input)


@pytest.mark.parametrize("provider", PROVIDER_EVENTS)
def test_receipts_from_corrupted_provider_event_can_be_stored(run_fuzzer, receipt_ledger, provider):
    parse_event, event = PROVIDER_EVENTS[provider]

    def check_input(body):
        receipts = read_json_events(body, parse_event)
        assert len(receipt_ledger.receipts(receipts)) == len(receipts)

    assert [receipt.kind for receipt in read_json_events(json.dumps(event), parse_event)] == ["bounced"]
    run_fuzzer(corrupt_json(event), check_input)


def test_receipts_from_corrupted_bounce_mail_can_be_stored(run_fuzzer, receipt_ledger):
    def check_input(mail):
        receipts = [report.receipt for report in read_bounces(io.BytesIO(mail)) if report.receipt]
        assert len(receipt_ledger.receipts(receipts)) == len(receipts)

    run_fuzzer(corrupt_bytes(make_dsn(), make_report("Feedback-Type: abuse\n", "feedback-report")), check_input)


def test_corrupted_proof_never_verifies_altered_events(run_fuzzer, receipt_ledger, tmp_path):
    public_key = keygen(tmp_path / "sendbook.key")
    receipt_ledger.cancel("k", reason="a test")
    proof = json.loads(receipt_ledger.prove("k", content=True, key=tmp_path / "sendbook.key").model_dump_json())
    check_proof(json.dumps(proof), public_key)

    def check_input(data):
        (tmp_path / "proof.json").write_bytes(data)
        check_proof(tmp_path / "proof.json", public_key)
        # A proof that still verifies may omit content or trailing events, as its statement says.
        verified_events = json.loads(data.decode("utf-8-sig"))["events"]
        for event, original in zip(verified_events, proof["events"], strict=False):
            assert event | {"content": event.get("content") or original["content"]} == original

    run_fuzzer(corrupt_json(proof), check_input, InvalidInput)
