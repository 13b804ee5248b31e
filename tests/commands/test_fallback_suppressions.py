"""Which suppressions end a fallback chain, and which only skip their step."""

import pytest

from tests.support.invariants import assert_ledger_consistent
from tests.support.ledgers import FakeProvider
from tests.support.mails import send_and_drain

PHONE = "+14155550100"
SKIPPED_STEP = [("suppressed", "manual"), ("sent-to-provider", None)]
CHAIN_ENDED = ("cancelled", "chain-ended")


@pytest.mark.parametrize(
    ("suppressions", "expected"),
    [
        ([{"channel": "sms"}], SKIPPED_STEP),
        ([{"medium": "sms"}], SKIPPED_STEP),
        ([{"channel": "sms"}, {"source": "hard-bounce"}], SKIPPED_STEP),
        ([{}], [("suppressed", "manual"), CHAIN_ENDED]),
        ([{"channel": "sms"}, {}], [("suppressed", "manual"), CHAIN_ENDED]),
        ([{"channel": "sms", "source": "opted-out"}], [("suppressed", "opted-out"), CHAIN_ENDED]),
        ([{"medium": "sms", "source": "complaint"}], [("suppressed", "complaint"), CHAIN_ENDED]),
    ],
)
def test_operator_suppression_of_channel_or_medium_skips_only_its_step(open_ledger, suppressions, expected):
    provider = FakeProvider()
    ledger = open_ledger(channels={"sms": provider.make_channel(medium="sms"), "push": provider.make_channel()})
    for options in suppressions:
        ledger.suppress(PHONE, **options)
    targets = [{"channel": "sms", "to": PHONE}, {"channel": "push", "to": "token"}]
    send_and_drain(ledger, {"key": "a", "body": "123456", "targets": targets, "fallback": True})
    assert [(delivery.status, delivery.cause) for delivery in ledger.deliveries("a")] == expected
    assert_ledger_consistent(ledger)
