"""Breakers, rate limits, expiry and alerts together, during and after a provider outage."""

from collections import Counter
from datetime import timedelta

import pytest

from sendbook import Outcome
from sendbook.channels import FunctionChannel
from tests.support.ledgers import FakeProvider
from tests.support.mails import TRANSIENT_FAILURE, UNCERTAIN_TIMEOUT, advance_and_drain, make_mail, make_mails

STEP_MS = 80


@pytest.mark.parametrize("mail_count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_two_hour_outage_uses_few_attempts_and_loses_no_deliveries(open_ledger, clock, mail_count):
    per_second, code_count = mail_count // 4, mail_count // 10
    durable_count, step_minutes = mail_count - code_count, 5 if mail_count < 10_000 else 1
    started_at, attempts, accepted, sms_provider = clock.now, [], [], FakeProvider()

    async def send_email(message):
        attempts.append(message.key)
        if clock.now < started_at + timedelta(hours=2):
            return UNCERTAIN_TIMEOUT if len(attempts) % 3 == 0 else TRANSIENT_FAILURE
        accepted.append((message.key, clock.now))
        return Outcome.accepted()

    channel = FunctionChannel(
        function=send_email, rate_limit=per_second, expects_repeats=True, breaker={"failures": 10}
    )
    config = {"alerts": {"channel": "sms", "min_attempts": 10}}
    ledger = open_ledger(config, channels={"email": channel, "sms": sms_provider.make_channel()})
    expiring_mails = make_mails(code_count, "code", expires_at=clock.now + timedelta(minutes=10))
    ledger.send_many([*make_mails(durable_count), *expiring_mails])

    for minute in range(0, 120, step_minutes):
        ledger.send(make_mail(f"text{minute}", channel="sms"))
        ledger.work(drain=True)
        assert ledger.status(f"text{minute}").status == "sent-to-provider"
        clock.advance(f"{step_minutes}m")
    # The attempts in flight when the breaker opened, and then one probe per step.
    assert len(attempts) <= 2 * channel.concurrency + 120 // step_minutes
    assert ledger.status(f"m{durable_count - 1}").waiting_for == "breaker"
    assert Counter(d.key[:4] for d in ledger.list(status="expired")) == {"code": code_count}
    assert not ledger.doctor().ok

    while len(accepted) < durable_count:
        assert clock.now < started_at + timedelta(hours=2, seconds=30)
        advance_and_drain(ledger, clock, f"{STEP_MS}ms")
    assert sorted(key for key, _ in accepted) == sorted(row["key"] for row in make_mails(durable_count))
    assert len(accepted) / (accepted[-1][1] - accepted[0][1]).total_seconds() == pytest.approx(per_second, rel=0.1)

    advance_and_drain(ledger, clock, "10m")
    assert ledger.doctor().ok
    assert ledger.dead_letters() == []
    alert_counts = Counter(message.subject for message in sms_provider.messages if message.kind == "sendbook-alert")
    assert set(alert_counts.values()) == {1}
    assert {
        f"Sendbook alert {state}: {kind} on email"
        for state in ("raised", "cleared")
        for kind in ("outcome-shift", "ageing-queue")
    } <= set(alert_counts)
