"""Cancellation of open deliveries and of dead letters."""

import pytest

from sendbook import Outcome
from tests.support.mails import (
    TRANSIENT_FAILURE,
    UNCERTAIN_TIMEOUT,
    advance_and_drain,
    claim_and_report,
    list_keys,
    make_mail,
    send_and_drain,
)
from tests.support.waiting import run_concurrently


def test_cancel_returns_stopped_may_still_arrive_or_too_late(ledger, provider, clock):
    provider.script_outcomes("backoff", TRANSIENT_FAILURE)
    provider.script_outcomes("uncertain", UNCERTAIN_TIMEOUT)
    send_and_drain(ledger, make_mail("backoff"), make_mail("uncertain"), make_mail("accepted"))
    ledger.send_many([make_mail("sending"), make_mail("queued")])
    [claim] = ledger.claim("email")
    expected = {"queued": "stopped", "backoff": "stopped", "accepted": "too-late"}
    expected |= {"sending": "may-still-arrive", "uncertain": "may-still-arrive"}
    assert {key: ledger.cancel(key, actor="ann", reason="Wrong order") for key in expected} == expected
    ledger.report(claim, TRANSIENT_FAILURE)
    advance_and_drain(ledger, clock, "1h")
    assert len(provider.messages) == 3
    assert list_keys(ledger.list(status="cancelled")) == ["backoff", "uncertain", "sending", "queued"]
    assert list_keys(d for d in ledger.list(status="cancelled") if d.may_have_arrived) == ["uncertain"]
    expected_text = 'by ann. An attempt was already handed off, and may still arrive. Reason: "Wrong order"'
    assert expected_text in str(ledger.history("sending"))


def test_cancel_concurrent_with_claim_returns_correct_result(ledger):
    for key in map(str, range(25)):
        ledger.send(make_mail(key))
        claims, result = run_concurrently(2, lambda n, key=key: ledger.cancel(key) if n else ledger.claim("email"))
        assert result == ("may-still-arrive" if claims else "stopped")


def test_cancel_of_dead_letter_does_not_end_fallback_chain(ledger):
    targets = [{"channel": "email", "to": name} for name in ("first", "second", "third")]
    ledger.send(key="k", targets=targets, fallback=True, body="x")
    ledger.report(ledger.claim("email")[0], Outcome.content_rejected("400"))
    assert ledger.cancel_all().results == {"stopped": 1}

    ledger.report(ledger.claim("email")[0], Outcome.content_rejected("400"))

    assert [claim.message.to for claim in ledger.claim("email")] == ["third"]


def test_cancel_of_bounce_removes_dead_letter_and_preserves_cause_and_suppression(ledger):
    send_and_drain(ledger, make_mail("a"), make_mail("b"))
    ledger.receipts([{"id": "a", "kind": "bounced", "cause": "invalid-address"}, {"id": "b", "kind": "bounced"}])
    assert [ledger.cancel("a") for _ in range(2)] == ["stopped", "stopped"]
    assert ledger.cancel_all().results == {"stopped": 1}
    ledger.receipt(id="a", kind="delivered")
    assert [(d.status, d.cause) for d in ledger.list()] == [
        ("cancelled", "invalid-address"),
        ("cancelled", "undeliverable"),
    ]
    assert (ledger.dead_letters(), ledger.stats().total.statuses["failed"]) == ([], 0)
    assert [s.to for s in ledger.suppressions()] == ["a@example.com"]

    handoff_key = ledger.retry("b").handoff_key
    ledger.work(drain=True)
    ledger.receipt(id=handoff_key, kind="bounced")
    assert (ledger.dead_letters(), ledger.verify().problems) == ([("email", "undeliverable", 1)], [])


@pytest.mark.parametrize(("cancelled_first", "expected_targets"), [(False, ["third"]), (True, [])])
def test_cancel_of_bounce_neither_ends_nor_reopens_fallback_chain(ledger, cancelled_first, expected_targets):
    targets = [{"channel": "email", "to": name} for name in ("first", "second", "third")]
    ledger.send(key="k", targets=targets, fallback=True, body="x")
    [claim] = ledger.claim("email")
    if cancelled_first:
        ledger.cancel(claim.message.id)
    ledger.report(claim, Outcome.accepted())
    ledger.receipt(id=claim.message.id, kind="bounced")
    assert ledger.cancel_all().results == {"stopped": 1}

    assert len(claim_and_report(ledger, Outcome.content_rejected("400"))) == len(expected_targets)
    assert [claim.message.to for claim in ledger.claim("email")] == expected_targets
