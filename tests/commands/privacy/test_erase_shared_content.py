"""Erasure of a data subject from content that is shared with other recipients."""

import json

import pytest

from sendbook import Outcome
from sendbook.ledger.domain.data_subject import DataSubject
from tests.support.raw_database import find_residual_data, insert_into_inbox

ANN, BOB, CY = "ann@example.test", "bob@example.test", "cy@example.test"


def make_notification(*addresses, **fields):
    return {
        "key": "k",
        "body": "shared-body",
        "targets": [{"channel": "email", "to": to} for to in addresses],
        **fields,
    }


@pytest.mark.parametrize(("first", "last"), [(ANN, BOB), (BOB, ANN)])
def test_shared_message_is_sent_to_other_targets_and_erased_with_last_one(ledger, provider, db, first, last):
    ledger.send(make_notification(ANN, BOB))
    assert ledger.erase(first).shared_messages_kept == 1
    ledger.work(drain=True)
    assert [(m.to, m.body) for m in provider.messages] == [(last, "shared-body")]
    assert (find_residual_data(db, first, last), ledger.verify().ok) == ([last], True)
    assert ledger.erase(last).shared_messages_kept == 0
    assert (find_residual_data(db, last, "shared-body"), ledger.verify().ok) == ([], True)


def test_erased_unused_fallback_target_is_skipped(ledger, provider):
    provider.script_outcomes("k", Outcome.content_rejected("554"))
    ledger.send(make_notification(BOB, ANN, CY, fallback=True))
    ledger.erase(ANN)
    ledger.work(drain=True)
    assert [message.to for message in provider.messages] == [BOB, CY]


@pytest.mark.parametrize("is_sent", [False, True])
def test_unused_fallback_targets_are_erased_with_their_primary_target(ledger, provider, db, is_sent):
    ledger.send(make_notification(ANN, "+15550100000", fallback=True))
    if is_sent:
        ledger.work(drain=True)
    assert ledger.erase(ANN).to_others == 1
    ledger.receipt(kind="bounced", id="k")
    ledger.work(drain=True)
    assert (len(provider.messages), find_residual_data(db, "+15550100000", "shared-body")) == (is_sent, [])


@pytest.mark.parametrize("mention_fields", [{"key": f"welcome-{ANN}"}, {"ref": ANN}, {"html": f"Cc:\n{ANN}"}])
def test_sibling_that_mentions_subject_is_erased_if_closed_and_reported_if_open(ledger, provider, db, mention_fields):
    ledger.send(make_notification(ANN, BOB, CY, **mention_fields))
    ledger.report_many((claim, Outcome.accepted()) for claim in ledger.claim("email", 2))
    [open_delivery] = ledger.list(status="queued")
    erasure = ledger.erase(ANN)
    assert (erasure.deliveries, erasure.still_named_in) == (2, [open_delivery.id])
    ledger.work(drain=True)
    assert [message.to for message in provider.messages] == [CY]
    assert (ledger.erase(ANN, mentions=True).deliveries, find_residual_data(db, ANN)) == (1, [])


def test_address_that_contains_erased_address_is_not_erased(ledger):
    longer_address = f"mary-{ANN}"
    ledger.send(make_notification(ANN, longer_address, body=f"Dear {longer_address}"))
    ledger.receipt(kind="bounced", to=longer_address, detail=f"550 {longer_address} is unknown")
    ledger.work(drain=True)
    erasure = ledger.erase(ANN, mentions=True)
    assert (erasure.deliveries, erasure.unmatched_receipts) == (1, 0)


def test_other_notifications_that_mention_subject_are_erased_only_with_mentions(ledger, db):
    ledger.send(key="signup", channel="email", to=BOB, data={"email": ANN})
    assert (ledger.erase(ANN).deliveries, find_residual_data(db, ANN)) == (0, [ANN])
    assert (ledger.erase(ANN, mentions=True).to_others, find_residual_data(db, ANN)) == (1, [])


def test_pending_inbox_row_is_still_sent_to_other_targets(open_ledger, provider, db):
    unconfigured_ledger = open_ledger()
    insert_into_inbox(db, json.dumps(make_notification(ANN, BOB)))
    assert (unconfigured_ledger.erase(ANN).inbox_rows, find_residual_data(db, ANN)) == (1, [])
    open_ledger(channels={"email": provider.make_channel()}).work(drain=True)
    assert [message.to for message in provider.messages] == [BOB]


@pytest.mark.parametrize(
    ("address", "text", "expected"),
    [
        (ANN, "550 <ANN@example.test>: unknown", True),
        (ANN, f"Write to {ANN}.", True),
        (ANN, f"jo{ANN} mary.{ANN} {ANN}.org {ANN}ing", False),
        ("+15550100000", "sms-to+15550100000", True),
        ("+15550100000", "+155501000001", False),
        ("https://a.test/hook", "https://a.test/hook/2 https://a.test/hooks", False),
        ("42", "order 42", False),
    ],
)
def test_mention_requires_complete_address(address, text, expected):
    assert DataSubject([address], None).is_mentioned_in(text) is expected
