from datetime import timedelta
from itertools import permutations

import pytest

from sendbook import InvalidInput, Outcome
from tests.support.ledgers import list_event_types
from tests.support.mails import (
    TRANSIENT_FAILURE,
    UNCERTAIN_TIMEOUT,
    advance_and_drain,
    claim_and_report,
    make_mail,
    send_and_drain,
)
from tests.support.waiting import run_concurrently

HARD_BOUNCE = {"kind": "bounced", "cause": "invalid-address"}


def test_accepted_message_is_delivered_only_after_receipt(ledger):
    send_and_drain(ledger, make_mail("a"))
    assert ledger.status("a").status == "sent-to-provider"
    assert ledger.receipt(id="a", kind="delivered").result == "recorded"
    assert ledger.receipt(id="a", kind="delivered").result == "duplicate"
    assert ledger.status("a").status == "delivered"


@pytest.mark.parametrize("id_field", ["id", "provider_id"])
def test_every_order_of_reply_and_receipts_gives_same_status_and_records_all(ledger, id_field):
    orders = list(permutations(["reply", "accepted", "delivered", "bounced"]))
    ledger.send_many(map(make_mail, range(len(orders))))
    claims = ledger.claim("email", 100)
    references = {c: {"id": c.message.id, "provider_id": f"p-{c.message.key}"} for c in claims}
    for step_index in (*range(4), *range(4)):
        steps = [(claim, order[step_index]) for claim, order in zip(claims, orders, strict=True)]
        ledger.report_many((c, Outcome.accepted(references[c]["provider_id"])) for c, step in steps if step == "reply")
        ledger.receipts([{id_field: references[c][id_field], "kind": step} for c, step in steps if step != "reply"])
    assert {(d.status, d.cause, d.attempts) for d in ledger.list()} == {("failed", "undeliverable", 1)}
    for claim in claims:
        assert list_event_types(ledger, claim.message.id).count("receipt-recorded") == 3
        assert ledger.history(claim.message.id, for_recipient=True)[-1].text == "It could not be delivered."
    assert list(ledger.unmatched_receipts()) == []
    assert (ledger.stats().total.delivered, ledger.stats().total.bounced) == (0, 24)


def test_concurrent_receipts_are_each_recorded_once(ledger):
    send_and_drain(ledger, make_mail("a"))
    kinds = ["accepted", "delivered", "bounced"] * 2
    results = run_concurrently(6, lambda index: ledger.receipt(id="a", kind=kinds[index]).result)
    assert sorted(results) == ["duplicate"] * 3 + ["recorded"] * 3
    assert ledger.status("a").status == "failed"


def test_receipt_before_reply_is_matched_by_worker(open_ledger):
    def send_message(message):
        assert ledger.receipt(channel="email", provider_id="p-1", kind="delivered").result == "unmatched"
        return "p-1"

    ledger = open_ledger(channels={"email": send_message})
    send_and_drain(ledger, make_mail("a"))
    assert ledger.status("a").status == "delivered"
    assert list(ledger.unmatched_receipts()) == []


def test_late_bounce_fails_delivered_message_and_complaint_does_not(ledger, clock):
    send_and_drain(ledger, make_mail("a"), make_mail("b"))
    ledger.receipts([{"id": key, "kind": "delivered"} for key in "ab"])
    clock.advance("9d")
    ledger.receipts([{"id": "a", **HARD_BOUNCE}, {"id": "b", "kind": "complained"}])
    assert [d.status for d in ledger.list()] == ["failed", "delivered"]
    assert [s.source for s in ledger.suppressions()] == ["complaint", "hard-bounce"]


def test_receipt_after_expiry_or_cancellation_updates_status_and_sends_nothing(ledger, provider, clock):
    provider.default = UNCERTAIN_TIMEOUT
    send_and_drain(ledger, make_mail("expired", expires_at=clock.now + timedelta(seconds=1)), make_mail("cancelled"))
    assert ledger.cancel("cancelled") == "may-still-arrive"
    for key in ("expired", "cancelled"):
        assert ledger.status(key).status == key
        ledger.receipt(id=key, kind="delivered")
        assert ledger.status(key).status == "delivered"
        assert key in list_event_types(ledger, key)
    advance_and_drain(ledger, clock, "1d")
    assert len(provider.messages) == 2


def test_receipt_stops_scheduled_retry(ledger, provider, clock):
    provider.script_outcomes("a", TRANSIENT_FAILURE)
    send_and_drain(ledger, make_mail("a"))
    ledger.receipt(id="a", kind="accepted")
    advance_and_drain(ledger, clock, "1h")
    assert (ledger.status("a").status, provider.keys) == ("sent-to-provider", ["a"])


def test_unmatched_bounce_is_stored_once_and_suppresses_nothing(ledger):
    receipt = {"id": "nothing", "to": "a@example.com", **HARD_BOUNCE}
    assert [result.result for result in ledger.receipts([receipt, receipt])] == ["unmatched", "duplicate"]
    [unmatched] = ledger.unmatched_receipts()
    assert (unmatched.id, unmatched.to, unmatched.kind) == ("nothing", "a@example.com", "bounced")
    assert list(ledger.unmatched_receipts(after=unmatched.position)) == list(ledger.suppressions()) == []


def test_malformed_receipt_is_stored_as_unreadable_and_others_in_batch_apply(ledger):
    send_and_drain(ledger, make_mail("a"), make_mail("b"))
    malformed = [{"id": None, "kind": None, "tenant": "acme"}, {"id": 10**5000}, "\0\ud83d", {"tenant": "\0"}]
    ledger.receipts(
        [{"id": "a", "kind": "delivered"}, *malformed, {"id": "b", "kind": "delivered", "detail": "\0\ud83d"}]
    )
    assert [d.status for d in ledger.list()] == ["delivered", "delivered"]
    expected = [("unreadable", tenant) for tenant in ("acme", None, None, None)]
    assert [(receipt.kind, receipt.tenant) for receipt in ledger.unmatched_receipts()] == expected
    with pytest.raises(InvalidInput, match="kind"):
        ledger.receipt(id="a", kind="teleported")
    with pytest.raises(InvalidInput, match="must be a list"):
        ledger.receipts({"id": "a", "kind": "delivered"})


def test_receipt_with_tenant_never_matches_other_tenant(ledger):
    delivery_id = ledger.send(make_mail("a", tenant="acme")).id
    ledger.receipt(tenant="rival", provider_id="p-1", kind="bounced")
    claim_and_report(ledger, Outcome.accepted("p-1"))
    references = [{"id": delivery_id}, {"id": f"{delivery_id[:-4]}0000"}, {"id": "a"}, {"provider_id": "p-1"}]
    results = ledger.receipts([{"tenant": "rival", **reference, **HARD_BOUNCE} for reference in references])
    assert {result.result for result in results} == {"unmatched"}
    ledger.work(drain=True)
    assert (ledger.status(delivery_id).status, list(ledger.suppressions())) == ("sent-to-provider", [])
    results = ledger.receipts([{"tenant": "acme", "kind": "delivered", **reference} for reference in references])
    assert {result.id for result in results} == {delivery_id}


def test_provider_id_matches_only_on_its_channel(ledger):
    ledger.send(make_mail("a"))
    claim_and_report(ledger, Outcome.accepted("1"))
    assert ledger.receipt(channel="sms", provider_id="1", kind="bounced").result == "unmatched"
    ledger.work(drain=True)
    assert ledger.status("a").status == "sent-to-provider"


def test_id_and_key_match_only_on_their_channel(ledger):
    id = ledger.send(make_mail("a")).id
    ledger.work(drain=True)
    for reference in ("a", id):
        assert ledger.receipt(channel="sms", id=reference, **HARD_BOUNCE).result == "unmatched"
    assert (ledger.status("a").status, list(ledger.suppressions())) == ("sent-to-provider", [])
    assert ledger.receipt(channel="email", id=id, kind="delivered").result == "recorded"


@pytest.mark.parametrize("kind", ["accepted", "delivered", "bounced", "complained"])
def test_receipt_does_not_match_unattempted_generation(ledger, provider, kind):
    id = ledger.send(make_mail("a")).id
    assert {ledger.receipt(id=reference, kind=kind).result for reference in ("a", id)} == {"unmatched"}
    ledger.work(drain=True)
    assert ledger.receipt(id=ledger.retry("a", new_copy=True).handoff_key, kind=kind).result == "unmatched"
    ledger.work(drain=True)
    assert provider.keys == ["a", "a"] and "receipt-recorded" not in list_event_types(ledger, "a")


def test_opt_out_applies_before_first_attempt(ledger, provider):
    ledger.send(make_mail("a"))
    assert ledger.receipt(id="a", kind="opted-out").result == "recorded"
    ledger.work(drain=True)
    assert (ledger.status("a").status, provider.keys) == ("suppressed", [])


def test_receipt_for_several_targets_applies_only_to_unique_match(ledger):
    targets = [{"channel": "email", "to": f"{user}@example.com"} for user in ("ann", "bob")]
    send_and_drain(ledger, {"key": "both", "body": "Hello", "targets": targets})
    assert ledger.receipt(id="both", **HARD_BOUNCE).result == "unmatched"
    ledger.receipt(id="both", to="BOB@example.com", **HARD_BOUNCE)
    assert [d.status for d in ledger.deliveries("both")] == ["sent-to-provider", "failed"]
    assert [s.to for s in ledger.suppressions()] == ["bob@example.com"]


def test_receipt_for_earlier_generation_does_not_suppress_corrected_address(ledger, provider):
    provider.script_outcomes("a", Outcome.accepted("p-1"), Outcome.accepted("p-2"))
    send_and_drain(ledger, make_mail("a"))
    retried = ledger.retry("a", to="right@example.com", new_copy=True)
    ledger.work(drain=True)
    ledger.receipts([{"id": retried.id, **HARD_BOUNCE}, {"provider_id": "p-1", **HARD_BOUNCE}])
    assert ledger.status("a").status == "sent-to-provider"
    assert [s.to for s in ledger.suppressions()] == ["a@example.com"]
    assert ledger.receipt(id=f"{retried.id}-3", kind="bounced").result == "unmatched"
    ledger.receipt(id=retried.id, provider_id="p-2", kind="delivered")
    assert ledger.status("a").status == "delivered"


@pytest.mark.parametrize("id_field", ["id", "key"])
@pytest.mark.parametrize(("to", "status"), [("right@example.com", "failed"), ("a@example.com", "sent-to-provider")])
def test_bounce_by_id_applies_to_generation_of_address_that_it_names(ledger, id_field, to, status):
    send_and_drain(ledger, make_mail("a"))
    retried = ledger.retry("a", to="right@example.com", new_copy=True)
    ledger.work(drain=True)
    ledger.receipt(id=retried.id if id_field == "id" else "a", to=to, **HARD_BOUNCE)
    assert (ledger.status("a").status, [s.to for s in ledger.suppressions()]) == (status, [to])


def test_bounce_suppresses_address_that_its_generation_was_sent_to(ledger, provider):
    send_and_drain(ledger, make_mail("a"))
    for to in ("second@example.com", "third@example.com"):
        ledger.retry("a", to=to, new_copy=True)
        ledger.work(drain=True)
    ledger.receipt(id=provider.messages[1].handoff_key, **HARD_BOUNCE)
    assert [s.to for s in ledger.suppressions()] == ["second@example.com"]


def test_full_mailbox_bounce_is_duplicate_of_its_format_1_reading(ledger):
    send_and_drain(ledger, make_mail("a"))
    bounces = [{"id": "a", "kind": "bounced", "cause": cause} for cause in ("undeliverable", "mailbox-full")]
    assert [result.result for result in ledger.receipts(bounces)] == ["recorded", "duplicate"]


@pytest.mark.parametrize("is_early", [False, True])
def test_provider_id_of_several_recipients_matches_only_with_address(ledger, is_early):
    ledger.send_many([make_mail("ann", tenant="a"), make_mail("bob", tenant="b")])
    receipts = [
        {"provider_id": "17", "to": "ann@example.com", "kind": "delivered"},
        {"provider_id": "17", **HARD_BOUNCE},
    ]
    if is_early:
        ledger.receipts(receipts)
    claim_and_report(ledger, Outcome.accepted("17"))
    if not is_early:
        ledger.receipts(receipts)
    ledger.work(drain=True)
    assert [d.status for d in ledger.list()] == ["delivered", "sent-to-provider"]
    assert ([r.kind for r in ledger.unmatched_receipts()], list(ledger.suppressions())) == (["bounced"], [])
