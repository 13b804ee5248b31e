"""What remains after an erasure: idempotency keys, references from other records, and data newer than the preview."""

import json
import sys

import pytest
import typer

from sendbook import Conflict, Outcome
from sendbook.cli import main
from sendbook.ledger.store.inbox import Inbox
from tests.support.mails import claim_and_report
from tests.support.raw_database import find_residual_data, insert_into_inbox

ANN, BOB = "ann@example.test", "bob@example.test"
SHARED = {"key": "k", "body": "Hello", "targets": [{"channel": "email", "to": to} for to in (ANN, BOB)]}


def send_email(ledger, key, to=ANN, **fields):
    return ledger.send(**{"key": key, "channel": "email", "to": to, "body": "Hello", **fields}).id


def assert_key_is_still_checked(ledger, notification):
    assert ledger.send(notification).duplicate
    for changes in ({"body": "Other content"}, {"targets": [{"channel": "email", "to": "cy@example.test"}]}):
        with pytest.raises(Conflict):
            ledger.send(notification | changes)


@pytest.mark.parametrize("addresses", [[ANN], [BOB], [ANN, BOB], [BOB, ANN]])
def test_reused_key_is_duplicate_or_conflict_after_partial_or_full_erasure(ledger, addresses):
    ledger.send(SHARED)
    for address in addresses:
        ledger.erase(address)
    ledger.rebuild()
    assert_key_is_still_checked(ledger, SHARED)


def test_reused_key_is_duplicate_or_conflict_after_retention(open_ledger, provider, clock):
    ledger = open_ledger({"retention": "1d"}, channels={"email": provider.make_channel()})
    notification = SHARED | {"targets": SHARED["targets"][:1]}
    ledger.send(notification)
    ledger.work(drain=True)
    clock.advance("2d")
    ledger.work(drain=True)
    assert ledger.status("k").erased
    assert_key_is_still_checked(ledger, notification)


@pytest.mark.parametrize("address", [ANN, "user-42"])
@pytest.mark.parametrize(("field", "tenant"), [("key", None), ("key", "acme"), ("ref", None)])
def test_other_delivery_whose_identifier_is_address_is_reported_and_erased_with_mentions(
    ledger, db, field, tenant, address
):
    send_email(ledger, "own", address)
    id = send_email(ledger, **{"key": "other", "to": BOB, "tenant": tenant, field: address})
    ledger.work(drain=True)
    for is_preview in (True, False):
        erasure = ledger.erase(address, preview=is_preview)
        assert (erasure.deliveries, erasure.still_named_in) == (1, [id])
    assert ledger.status(id).to == BOB
    erasure = ledger.erase(address, mentions=True)
    assert (erasure.to_others, erasure.still_named_in, find_residual_data(db, address)) == (1, [], [])
    assert ledger.erase(address).still_named_in == []


def test_address_inside_identifier_or_reason_is_searched_only_with_mentions_and_report_says_so(ledger, db, capsys):
    ids = [
        send_email(ledger, f"invite:{ANN.upper()}", BOB, tenant="acme"),
        send_email(ledger, "reason", BOB, tenant="acme"),
        send_email(ledger, "ordered", BOB, tenant="acme", ordering_key=ANN),
    ]
    ledger.cancel(ids[1], reason=f"Sent for {ANN} by mistake")
    send_email(ledger, f"welcome-mary-{ANN}", f"mary-{ANN}", tenant="acme")
    send_email(ledger, "other-tenant", BOB, tenant="zenith", ref=ANN)
    erasure = ledger.erase(ANN, tenant="acme")
    assert (erasure.still_named_in, erasure.mentions_searched) == ([], False)
    assert main(["erase", "--to", ANN, "--tenant", "acme", "--yes", "--db", db]) == 0
    assert "searched only for a key or ref that equals the address" in capsys.readouterr().out
    assert ledger.erase(ANN, tenant="acme", mentions=True).mentions_searched
    assert [delivery.id for delivery in ledger.list() if delivery.erased] == ids


@pytest.mark.parametrize(
    "fields", [{"id": ANN}, {"id": f"welcome:{ANN}"}, {"id": "x", "detail": f"<{ANN}> is unknown"}]
)
def test_unmatched_receipt_that_holds_address_is_erased(ledger, db, fields):
    ledger.receipt(kind="bounced", **fields)
    assert (ledger.erase(ANN).unmatched_receipts, find_residual_data(db, ANN)) == (1, [])


def test_pending_inbox_row_to_other_recipient_is_reported_and_deleted_with_mentions(open_ledger, db):
    unconfigured_ledger = open_ledger()
    insert_into_inbox(db, json.dumps({"key": "k", "channel": "email", "to": BOB, "ref": ANN, "body": "Hello"}))
    assert unconfigured_ledger.erase(ANN).inbox_rows_kept == 1
    assert (unconfigured_ledger.erase(ANN, mentions=True).inbox_rows, find_residual_data(db, ANN)) == (1, [])


def test_request_for_mistyped_address_neither_cancels_nor_exports_corrected_delivery(ledger, provider):
    id = send_email(ledger, "k", BOB)
    claim_and_report(ledger, Outcome.content_rejected("554"))
    ledger.retry("k", to=ANN, reason="Ann Lee phoned")
    [record] = ledger.person(BOB)
    assert record.delivery.to == BOB and "ann" not in record.model_dump_json().lower().replace("channel", "")
    assert "Ann Lee phoned" in next(ledger.person([ANN, BOB])).model_dump_json()
    erasure = ledger.erase(BOB)
    assert (erasure.deliveries, erasure.still_named_in) == (0, [id])
    ledger.work(drain=True)
    assert [message.to for message in provider.messages] == [ANN]


@pytest.mark.parametrize("mentions", [False, True])
def test_erasure_at_preview_position_keeps_and_counts_newer_data(ledger, db, mentions):
    send_email(ledger, "previewed")
    insert_into_inbox(db, json.dumps({"key": "pending", "channel": "email", "to": ANN, "body": "Hello"}))
    preview = ledger.erase(ANN, mentions=mentions, preview=True)
    send_email(ledger, "newer")
    send_email(ledger, "mention", BOB, body=f"About {ANN}")
    ledger.receipt(kind="bounced", to=ANN)
    erasure = ledger.erase(ANN, mentions=mentions, position=preview.position)
    assert (preview.deliveries, preview.inbox_rows, erasure.deliveries) == (1, 1, 2)
    assert (erasure.unmatched_receipts, erasure.recorded_after_preview) == (0, 2 + mentions)
    assert [delivery.key for delivery in ledger.list(status="queued")] == ["newer", "mention"]


def test_erasure_at_preview_position_keeps_send_that_commits_while_inbox_is_drained(ledger, db, monkeypatch):
    insert_into_inbox(db, json.dumps({"key": "pending", "channel": "email", "to": ANN, "body": "Hello"}))
    preview, reject_rows = ledger.erase(ANN, preview=True), Inbox.reject_rows

    def send_before_rejecting(inbox, reasons):
        send_email(ledger, "concurrent")
        reject_rows(inbox, reasons)

    monkeypatch.setattr(Inbox, "reject_rows", send_before_rejecting)
    erasure = ledger.erase(ANN, position=preview.position)
    assert (erasure.deliveries, erasure.recorded_after_preview) == (1, 1)
    assert [delivery.key for delivery in ledger.list(status="queued")] == ["concurrent"]


def test_erasure_at_preview_position_keeps_sibling_that_was_still_open(ledger):
    ledger.send(SHARED | {"ref": ANN})
    preview = ledger.erase(ANN, preview=True)
    ledger.work(drain=True)
    erasure = ledger.erase(ANN, position=preview.position)
    assert (erasure.deliveries, erasure.still_named_in) == (1, preview.still_named_in)


def test_erase_command_erases_only_confirmed_deliveries_and_fails_if_newer_ones_exist(ledger, db, monkeypatch, capsys):
    send_email(ledger, "previewed")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(typer, "confirm", lambda *arguments, **options: send_email(ledger, "newer"))
    assert main(["erase", "--to", ANN, "--db", db]) == 1
    assert "Not erased: 1 delivery or receipt recorded after the preview" in capsys.readouterr().err
    assert [delivery.erased for delivery in ledger.list()] == [True, False]
