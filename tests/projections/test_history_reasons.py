"""A history line gives the reason that the ledger knows, and no other."""

from datetime import timedelta

import pytest

from sendbook import Outcome
from tests.support.ledgers import drain_with_retries
from tests.support.mails import TRANSIENT_FAILURE, UNCERTAIN_TIMEOUT, advance_and_drain, make_mail

TARGETS = [{"channel": "push", "to": "device"}, {"channel": "sms", "to": "+12025550143"}]


def test_expiry_after_an_attempt_says_that_no_further_attempt_could_start(ledger, provider, clock):
    provider.default = TRANSIENT_FAILURE
    ledger.send(make_mail("attempted", expires_at=clock.now + timedelta(milliseconds=1)))
    ledger.send(make_mail("unattempted", expires_at=clock.now))
    ledger.work(drain=True)
    advance_and_drain(ledger, clock, "1m")
    assert ledger.history("attempted")[-1].text == "Expired: no further attempt could start before its time ran out."
    assert ledger.history("unattempted")[-1].text == "Expired: no attempt could start before its time ran out."


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (UNCERTAIN_TIMEOUT, "target 1 may have arrived and fallback_if_uncertain is not set"),
        (Outcome.opted_out("stop"), "target 1 was suppressed (the recipient has opted out)"),
        (None, "target 1 was cancelled"),
    ],
)
def test_untried_fallback_target_names_what_ended_the_chain(open_ledger, provider, clock, outcome, expected):
    ledger = open_ledger(channels={"push": provider.make_channel(), "sms": provider.make_channel()})
    ledger.send(key="code", targets=TARGETS, fallback=True, body="123456")
    first, second = ledger.deliveries("code")
    if outcome:
        provider.default = outcome
        drain_with_retries(ledger, clock, step="1m")
    else:
        ledger.cancel(first.id)
    assert ledger.history(second.id)[-1].text == f"Not tried, as {expected}."
    assert ledger.history("code")[-1].text == f"Target 2: Not tried, as {expected}."
