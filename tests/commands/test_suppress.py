"""Suppressions and the allow-list."""

import asyncio
from urllib.parse import urlencode

import pytest
from twilio.request_validator import RequestValidator

from sendbook import Outcome
from sendbook.channels.base import ReceiptRequest
from sendbook.channels.sms.twilio import Twilio
from sendbook.testing import SinkReply
from tests.support.mails import TRANSIENT_FAILURE, advance_and_drain, list_keys, make_mail, send_and_drain

ANN = "ann@example.com"


def test_opt_out_suppresses_scheduled_retry_in_its_category_only(ledger, provider, clock):
    provider.script_outcomes("news", TRANSIENT_FAILURE)
    send_and_drain(ledger, make_mail("news", to=ANN, category="news"))
    ledger.suppress(ANN, category="news", source="opted-out")
    ledger.send(make_mail("reset", to=ANN, category="security"))
    advance_and_drain(ledger, clock, "1m")
    assert [(d.status, d.cause) for d in ledger.list()] == [("suppressed", "opted-out"), ("sent-to-provider", None)]


def test_hard_bounce_suppresses_all_categories_of_its_tenant_only(ledger, provider, clock):
    send_and_drain(ledger, make_mail("news", to=ANN, category="news", tenant="acme"))
    assert ledger.receipt(id="news", tenant="acme", kind="bounced", cause="invalid-address").suppresses
    send_and_drain(
        ledger,
        make_mail("reset", to=ANN, category="security", tenant="acme"),
        make_mail("other", to=ANN, tenant="rival"),
    )
    assert provider.keys == ["news", "other"]
    [suppression] = ledger.suppressions(ANN)
    assert (suppression.tenant, suppression.category, suppression.source) == ("acme", None, "hard-bounce")
    assert suppression.at == clock.now
    assert list(ledger.suppressions(tenant="rival")) == []


def test_all_tenants_suppression_applies_to_each_tenant(ledger, provider):
    ledger.suppress(ANN, all_tenants=True)
    send_and_drain(ledger, make_mail("a", to=ANN), make_mail("b", to=ANN, tenant="acme"))
    assert provider.keys == []


def test_suppression_matches_normalized_address(ledger, provider):
    equivalent_addresses = {
        "Zoë <ZOË@Bücher.test>": "zoe\u0308@xn--bcher-kva.test",
        "+44 (0)20 7946-0000": "00442079460000",
        "https://Example.com:443/hook": "https://example.com/hook",
    }
    for address in equivalent_addresses:
        ledger.suppress(address)
    ledger.suppress("DeviceToken")
    addresses = [*equivalent_addresses.values(), "devicetoken"]
    send_and_drain(ledger, *(make_mail(index, to=to) for index, to in enumerate(addresses)))
    assert [message.to for message in provider.messages] == ["devicetoken"]


def test_unsuppress_is_audited_and_older_receipt_does_not_undo_it(ledger, provider, clock):
    send_and_drain(ledger, make_mail("a", to=ANN))
    bounce = {"id": "a", "kind": "bounced", "cause": "invalid-address", "occurred_at": clock.now}
    ledger.receipt(bounce)
    clock.advance("1h")
    assert ledger.unsuppress(ANN, category="news") == "not-suppressed"
    assert ledger.unsuppress(ANN, actor="bob", reason="Mailbox restored") == "lifted"
    lifted = list(ledger.events())[-1]
    assert (lifted.type, lifted.data["actor"], lifted.at) == ("suppression-lifted", "bob", clock.now)
    ledger.receipt({**bounce, "event_id": "again"})
    send_and_drain(ledger, make_mail("b", to=ANN))
    assert provider.keys == ["a", "b"]


def test_channel_faults_and_rejected_content_suppress_nothing(open_email, provider):
    ledger = open_email(retry={"max_attempts": 1})
    outcomes = [Outcome.channel_fault("http-401"), Outcome.content_rejected("too-big"), Outcome.policy("region")]
    outcomes.append(Outcome.invalid_address("doubtful", blocks_address=False))
    for index, outcome in enumerate(outcomes):
        provider.script_outcomes(str(index), outcome)
    send_and_drain(ledger, *map(make_mail, range(4)), make_mail("full"))
    ledger.receipt(id="full", kind="bounced", cause="undeliverable")
    assert list(ledger.suppressions()) == []


@pytest.mark.parametrize("stop_source", ["response", "status callback", "inbound message"])
def test_twilio_stop_suppresses_all_categories(open_ledger, sink, stop_source):
    number, url = "+14155550100", "https://example.com/receipts/email"
    twilio = Twilio(
        account_sid="AC" + "0" * 32, auth_token="token", sender="+14155550199", base_url=sink.url, receipt_url=url
    )
    ledger = open_ledger(channels={"email": twilio})
    sink.default = (
        SinkReply(400, body='{"code": 21610}') if stop_source == "response" else SinkReply(201, body='{"sid": "SM1"}')
    )
    send_and_drain(ledger, make_mail("offer", to=number, category="offers", tenant="acme"))
    form = {
        "status callback": {"MessageSid": "SM1", "MessageStatus": "failed", "ErrorCode": "21610"},
        "inbound message": {"MessageSid": "SM2", "SmsStatus": "received", "From": number, "Body": "Stop"},
    }.get(stop_source)
    if form:
        headers = {"x-twilio-signature": RequestValidator("token").compute_signature(url, form)}
        ledger.receipts(asyncio.run(twilio.read_receipts(ReceiptRequest(urlencode(form).encode(), headers))))
    send_and_drain(ledger, make_mail("code", to=number, category="security", tenant="acme"))
    assert (ledger.status("code").cause, len(sink.requests)) == ("opted-out", 1)


def test_allow_list_suppresses_unlisted_addresses(open_email, provider):
    ledger = open_email({"allow_only": ["*@staff.test", "Ann@example.com"]})
    addresses = ["bob@STAFF.test", ANN, "bob@example.com", "bob@staff.test.example.com"]
    send_and_drain(ledger, *(make_mail(to, to=to) for to in addresses))
    assert provider.keys == addresses[:2]
    assert list_keys(ledger.list(status="suppressed", cause="not-on-allow-list")) == addresses[2:]


def test_allow_list_rejects_text_that_only_ends_with_allowed_address(open_email, provider):
    ledger = open_email({"allow_only": ["*@staff.test"]})
    send_and_drain(
        ledger,
        make_mail("a", to="ann@example.com, bob@staff.test"),
        make_mail("b", to="https://example.com/?@staff.test"),
    )
    assert provider.keys == []
