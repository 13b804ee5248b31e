"""One party's failure on a built-in channel, recorded in a ledger, affects no other party."""

import pytest

from sendbook.channels import Webhook
from sendbook.testing import ScriptedSink
from tests.channels.stubs.fcm import FcmStub, build_fcm_error
from tests.channels.stubs.provider import read_receipts
from tests.channels.stubs.resend import ResendStub
from tests.channels.stubs.ses import SesStub
from tests.channels.stubs.smtp import SmtpStub

MAIL = {"subject": "Hello", "body": "Hello"}
BREAKER = {"failures": 3}
BLOCK_LIST_REPLY = "554 5.7.1 Client host [192.0.2.1] blocked using bl.example.test"
LOOPBACK = ["127.0.0.1/32"]


def send_and_drain(ledger, key, **fields):
    ledger.send(key=key, **fields)
    ledger.work(drain=True)
    return ledger.status(key)


def test_full_mailboxes_do_not_open_the_breaker(open_ledger):
    with SmtpStub(breaker=BREAKER) as server:
        ledger = open_ledger(channels={"email": server.channel})
        server.script("RCPT", *["452 4.2.2 Mailbox full"] * 6)
        ledger.send_many(
            {"key": f"full-{index}", "channel": "email", "to": f"full-{index}@example.test", **MAIL}
            for index in range(6)
        )
        ledger.work(drain=True)
        assert send_and_drain(ledger, "reset", channel="email", to=server.to, **MAIL).status == "sent-to-provider"


@pytest.mark.parametrize(
    ("reply", "outcome", "party"),
    [
        ("552 5.2.2 Mailbox full", "mailbox-full", "recipient"),
        (BLOCK_LIST_REPLY, "channel-fault", "channel"),
    ],
)
def test_rejection_without_proof_of_a_dead_address_suppresses_nothing(open_ledger, reply, outcome, party):
    with SmtpStub() as server:
        ledger = open_ledger(channels={"email": server.channel})
        server.script("RCPT", reply)
        first, second = (send_and_drain(ledger, key, channel="email", to=server.to, **MAIL) for key in "ab")
    assert (first.attempt_log[0].outcome, first.attempt_log[0].party) == (outcome, party)
    assert first.status != "suppressed" and second.status == "sent-to-provider"


@pytest.mark.parametrize(
    ("command", "reply", "domain_count", "expected_holds"),
    [
        ("RCPT", BLOCK_LIST_REPLY, 2, []),
        ("RCPT", "550 5.7.1 Access denied", 1, []),
        ("DOT", "550 5.7.26 Unauthenticated email is not accepted", 1, []),
        ("DOT", "451 4.7.0 Deferred due to unexpected volume", 1, []),
        ("RCPT", BLOCK_LIST_REPLY, 3, ["breaker"]),
        ("RCPT", "530 5.7.0 Authentication required", 1, ["breaker"]),
        ("MAIL", BLOCK_LIST_REPLY, 1, ["breaker"]),
    ],
)
def test_replies_that_may_come_from_a_recipients_server_count_once_for_each_domain(
    open_ledger, command, reply, domain_count, expected_holds
):
    with SmtpStub(breaker=BREAKER) as server:
        ledger = open_ledger(channels={"email": server.channel})
        server.script(command, *[reply] * 6)
        addresses = [f"user-{index}@domain-{index % domain_count}.example.test" for index in range(6)]
        ledger.send_many({"key": to, "channel": "email", "to": to, **MAIL} for to in addresses)
        ledger.work(drain=True)
        assert [hold.kind for hold in ledger.holds()] == expected_holds


@pytest.mark.parametrize(("code", "expected_holds"), [("THIRD_PARTY_AUTH_ERROR", []), ("UNAVAILABLE", ["breaker"])])
def test_invalid_apns_credentials_do_not_hold_android_devices(open_ledger, code, expected_holds):
    with FcmStub(breaker=BREAKER) as stub:
        ledger = open_ledger(channels={"push": stub.channel})
        stub.sink.script(*[build_fcm_error(503 if expected_holds else 401, code)] * 6)
        ledger.send_many({"key": f"k{index}", "channel": "push", "to": f"token-{index}", **MAIL} for index in range(6))
        ledger.work(drain=True)
        assert [hold.kind for hold in ledger.holds()] == expected_holds


def test_failing_url_does_not_hold_another_url_on_its_host(open_ledger):
    with ScriptedSink(default=lambda request: 404 if request.path == "/a" else 200) as sink:
        ledger = open_ledger(channels={"hooks": Webhook(allow_networks=LOOPBACK, breaker=BREAKER)})
        ledger.send_many(
            {"key": f"a-{index}", "channel": "hooks", "to": f"{sink.url}/a", "body": "{}"} for index in range(6)
        )
        ledger.work(drain=True)
        assert [hold.kind for hold in ledger.holds()] == ["breaker"]
        assert send_and_drain(ledger, "b", channel="hooks", to=f"{sink.url}/b", body="{}").status == "sent-to-provider"


def test_url_that_is_gone_gets_no_message_of_another_category(open_ledger):
    with ScriptedSink(410) as sink:
        ledger = open_ledger(channels={"hooks": Webhook(allow_networks=LOOPBACK)})
        statuses = [
            send_and_drain(ledger, category, channel="hooks", to=sink.url, category=category, body="{}").status
            for category in ("orders", "invoices")
        ]
    assert (statuses, len(sink.requests)) == (["suppressed"] * 2, 1)


def build_ses_soft_bounce(handoff_key, diagnostic):
    bounce = {"bounceType": "Transient", "bounceSubType": "General"}
    bounce["bouncedRecipients"] = [{"emailAddress": SesStub.to, "diagnosticCode": diagnostic}]
    mail = {"messageId": "ses-1", "tags": {"sendbook_id": [handoff_key]}}
    return {"eventType": "Bounce", "mail": mail, "bounce": bounce}


def build_resend_soft_bounce(handoff_key, diagnostic):
    bounce = {"type": "Transient", "subType": "General", "diagnosticCode": [diagnostic]}
    return {
        "type": "email.bounced",
        "data": {"email_id": "re-1", "tags": {"sendbook_id": handoff_key}, "bounce": bounce},
    }


@pytest.mark.parametrize(
    ("stub_class", "build_bounce"), [(SesStub, build_ses_soft_bounce), (ResendStub, build_resend_soft_bounce)]
)
@pytest.mark.parametrize(("diagnostic", "fallback_count"), [(None, 0), ("smtp; 554 4.4.7 Message expired", 1)])
def test_soft_bounce_starts_the_fallback_and_an_auto_reply_does_not(
    open_ledger, provider, stub_class, build_bounce, diagnostic, fallback_count
):
    with stub_class() as stub:
        ledger = open_ledger(channels={"email": stub.channel, "sms": provider.make_channel()})
        targets = [{"channel": "email", "to": stub.to}, {"channel": "sms", "to": "+12025550143"}]
        send_and_drain(ledger, "k", targets=targets, fallback=True, **MAIL)
        [handoff_key] = stub.accepted_keys
        callbacks = (
            stub.build_delivery_callback(handoff_key),
            stub.build_callback(build_bounce(handoff_key, diagnostic)),
        )
        for callback in callbacks:
            [receipt] = read_receipts(stub, callback)
            ledger.receipt(**{**receipt.model_dump(), "channel": "email"})
        ledger.work(drain=True)
    assert ledger.status(handoff_key).status == ("failed" if diagnostic else "delivered")
    assert len(provider.messages) == fallback_count
