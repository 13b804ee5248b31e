"""The operator and recipient forms of a history, and reads as of an earlier time."""

from datetime import timedelta

import pytest

from sendbook import Channel, InvalidInput, NotFound, Outcome
from tests.projections.samples import UrlChannel
from tests.support.mails import (
    TRANSIENT_FAILURE,
    UNCERTAIN_TIMEOUT,
    advance_and_drain,
    claim_and_report,
    list_keys,
    make_mail,
    send_and_drain,
)


def test_history_distinguishes_each_status_and_hides_internal_details_from_recipients(ledger, provider, clock):
    provider.script_outcomes("delayed", Outcome.channel_fault("http-401", "Bad token at smtp.internal"))
    provider.script_outcomes("failed", Outcome.content_rejected("spam", "Score 9"))
    provider.script_outcomes("uncertain", UNCERTAIN_TIMEOUT)
    ledger.suppress("suppressed@example.com", actor="ann", reason="Rude")
    attempted_keys = ("delayed", "uncertain", "sent-to-provider", "delivered", "failed", "suppressed")
    send_and_drain(ledger, *map(make_mail, attempted_keys), make_mail("expired", expires_at=clock.now))
    ledger.receipt(id="delivered", kind="delivered")
    ledger.send_many([make_mail("queued"), make_mail("cancelled")])
    ledger.cancel("cancelled", actor="ann", reason="Rude")
    deliveries = list(ledger.list())
    assert [delivery.status for delivery in deliveries] == list_keys(deliveries)
    recipient_histories = {delivery.key: ledger.history(delivery.key, for_recipient=True) for delivery in deliveries}
    assert len({tuple(line.text[:15] for line in lines) for lines in recipient_histories.values()}) == len(deliveries)
    assert "eliver" not in str(recipient_histories["sent-to-provider"])
    for internal_detail in ("401", "smtp.internal", "Score", "ann", "Rude", "example.com", "timeout"):
        assert internal_detail not in "".join(map(str, recipient_histories.values()))
        assert internal_detail in "".join(str(ledger.history(delivery.key)) for delivery in deliveries)


def test_status_and_history_as_of_return_the_earlier_state(ledger, provider, clock):
    provider.script_outcomes("a", TRANSIENT_FAILURE)
    send_and_drain(ledger, make_mail("a"))
    earlier = clock.now
    advance_and_drain(ledger, clock, "1m")
    assert ledger.status("a", as_of=earlier).status == "delayed"
    assert ledger.status("a", as_of=None).status == "sent-to-provider"
    assert ledger.history("a", as_of=earlier)[-1].type == "retry-scheduled"
    with pytest.raises(NotFound):
        ledger.status("a", as_of=earlier - timedelta(seconds=1))


@pytest.mark.parametrize(
    ("channel", "outcome", "expected_text"),
    [
        ("email", Outcome.channel_fault("401"), "failed because of our own credentials or settings"),
        ("email", Outcome.channel_fault("403", party="recipient"), "was refused, for this recipient only"),
        ("email", Outcome.transient("4.2.2", party="recipient"), "failed for now, for this recipient only"),
        ("email", Outcome.mailbox_full("5.2.2"), "was refused, as the mailbox is full"),
        (
            "email",
            Outcome("undeliverable", "21408", party="message"),
            "was refused, as the provider has no route for it",
        ),
        ("email", TRANSIENT_FAILURE, "failed for now"),
        # As in format 1, these two events have no party.
        ("hooks", Outcome.channel_fault("404"), "was refused by the receiver"),
        ("hooks", TRANSIENT_FAILURE, "failed for now, because of a fault at the receiver"),
        ("hooks", Outcome.channel_fault("key", party="channel"), "failed because of our own credentials or settings"),
    ],
)
def test_failure_is_attributed_to_its_party(open_ledger, channel, outcome, expected_text):
    ledger = open_ledger(channels={"email": Channel(), "hooks": UrlChannel()})
    ledger.send(make_mail("a", channel=channel))
    claim_and_report(ledger, outcome, channel)
    [text] = [line.text for line in ledger.history("a") if line.type == "attempt-failed"]
    assert text == f"Attempt 1 {expected_text} ({outcome.code})."


def test_recipient_is_not_told_that_a_policy_block_concerns_their_address(ledger, provider):
    provider.script_outcomes("a", Outcome.policy("5.7.1"))
    send_and_drain(ledger, make_mail("a"))
    assert ledger.history("a", for_recipient=True)[-1].text == "It was blocked. It was not sent."


@pytest.mark.parametrize("fallback", [False, True])
def test_recipient_history_of_several_recipients_needs_a_delivery_id(ledger, provider, fallback):
    provider.script_outcomes("k", Outcome.mailbox_full("5.2.2"))
    targets = [{"channel": "email", "to": to} for to in ("ann@example.com", "bob@example.com")]
    send_and_drain(ledger, {"key": "k", "targets": targets, "body": "x", "fallback": fallback})
    with pytest.raises(InvalidInput, match="pass the ID of one of its deliveries"):
        ledger.history("k", for_recipient=True)
    histories = {d.status: [line.text for line in ledger.history(d.id, for_recipient=True)] for d in ledger.list()}
    assert histories == {
        "failed": ["Queued.", "We stopped trying. It could not be sent, as the mailbox is full."],
        "sent-to-provider": ["Queued.", "Handed to the provider."],
    }


def test_recipient_history_of_one_person_accepts_the_key(open_ledger, provider):
    ledger = open_ledger(channels={name: provider.make_channel() for name in ("push", "sms")})
    provider.script_outcomes("chain", Outcome.invalid_address("gone"))
    chain_targets = [{"channel": "push", "to": "token"}, {"channel": "sms", "to": "+15005550006"}]
    same_targets = [{"channel": channel, "to": "ann"} for channel in ledger.channels]
    ledger.send(key="chain", targets=chain_targets, body="x", fallback=True)
    send_and_drain(ledger, {"key": "both", "targets": same_targets, "body": "x"})
    assert [line.text for line in ledger.history("chain", for_recipient=True)] == ["Queued.", "Handed to the provider."]
    assert len({line.id for line in ledger.history("both", for_recipient=True)}) == 2


def test_recipient_history_of_one_address_for_each_medium_follows_the_status(open_ledger, provider):
    ledger = open_ledger(channels={name: provider.make_channel() for name in ("email", "sms")})
    targets = [{"channel": "email", "to": "ann@example.com"}, {"channel": "sms", "to": "+15005550006"}]
    send_and_drain(ledger, {"key": "k", "targets": targets, "body": "x"})
    history = ledger.history("k", for_recipient=True)
    assert [(line.id, line.text) for line in history] == [
        (ledger.status("k").id, text) for text in ("Queued.", "Handed to the provider.")
    ]


def test_history_of_a_restored_delivery_claims_no_attempt(ledger):
    ledger.send(make_mail("a"))
    ledger.mark_restored()
    ledger.cancel("a", actor="ann")
    assert ledger.history("a")[-1].text == "Cancelled by ann. The original ledger may have sent it."
