"""Which failures open and close which breaker."""

import pytest

from sendbook import Channel, Outcome
from tests.commands.dispatch.helpers import UrlChannel, list_breakers, list_claimed_keys, make_hook, make_hooks
from tests.support.invariants import make_webhook, make_webhook_config
from tests.support.mails import TRANSIENT_FAILURE, claim_and_report, make_mail, make_mails, send_and_drain

MAILBOX_BUSY = Outcome.transient("smtp-452", party="recipient")
CHANNEL_OUTAGE = Outcome.transient("proxy-down", party="channel")


@pytest.fixture
def ledger(open_ledger):
    return open_ledger(channels={"email": Channel(), "hooks": UrlChannel()})


@pytest.mark.parametrize("party", ["recipient", "message"])
def test_failures_of_recipients_and_messages_open_no_breaker(ledger, party):
    ledger.send_many([*make_mails(40), *make_hooks(40, "a.test/")])
    for channel in ("email", "hooks"):
        assert len(claim_and_report(ledger, Outcome.transient("busy", party=party), channel)) == 40
    assert list_breakers(ledger) == []


@pytest.mark.parametrize("outcome", [TRANSIENT_FAILURE, CHANNEL_OUTAGE], ids=["unknown", "channel"])
def test_channel_breaker_counts_distinct_recipients(ledger, outcome):
    ledger.send_many(
        make_mail(number, to=("full@example.com", "Full@Example.com")[number % 2]) for number in range(100)
    )
    ledger.send_many(make_mails(18))
    claim_and_report(ledger, outcome)
    assert list_breakers(ledger) == []
    ledger.send(make_mail("twentieth"))
    claim_and_report(ledger, outcome)
    assert [(hold.channel, hold.destination) for hold in list_breakers(ledger)] == [("email", None)]


def test_fixed_url_breaker_counts_deliveries_with_one_label(open_ledger, sink):
    sink.default = 503
    ledger = open_ledger(make_webhook_config(sink, breaker={"failures": 20}))
    send_and_drain(ledger, *(make_webhook(number, to="customer-7") for number in range(20)))
    assert [(hold.channel, hold.destination) for hold in list_breakers(ledger)] == [("hooks", None)]


def test_lapsed_leases_open_no_breaker(ledger, clock):
    ledger.send_many(make_mails(30))
    ledger.claim("email", 30)
    clock.advance("1m")
    assert ledger.claim("email", 30)
    assert list_breakers(ledger) == []


def test_failing_path_holds_neither_another_path_nor_another_tenant(open_ledger, sink):
    sink.default = lambda request: 404 if request.path == "/gone" else 200
    ledger = open_ledger({"channels": {"hooks": {"type": "webhook", "allow_networks": ["127.0.0.1/32"]}}})
    send_and_drain(ledger, *(make_webhook(number, to=f"{sink.url}/gone", tenant="a") for number in range(200)))
    assert (len(sink.requests), [hold.tenant for hold in list_breakers(ledger)]) == (20, ["a"])
    send_and_drain(ledger, *(make_webhook(tenant, to=f"{sink.url}/ok", tenant=tenant) for tenant in "ab"))
    assert len(sink.accepted) == 2


@pytest.mark.parametrize(
    "hooks",
    [make_hooks(40, "a.test/"), [make_hook(number, f"{number}.test/", tenant="a") for number in range(40)]],
    ids=["one-destination", "one-tenant"],
)
def test_one_customer_cannot_open_the_channel_breaker(ledger, hooks):
    ledger.send_many(hooks)
    claim_and_report(ledger, CHANNEL_OUTAGE, "hooks")
    assert list_breakers(ledger) == []


def test_channel_breaker_holds_deliveries_with_destinations(ledger, clock):
    ledger.send_many(make_hook(number, f"{number}.test/", tenant="ab"[number % 2]) for number in range(20))
    claim_and_report(ledger, CHANNEL_OUTAGE, "hooks")
    ledger.send_many(make_hooks(3, "new.test/", tenant="c"))
    assert ledger.claim("hooks", 10) == []
    assert ledger.status("new.test/#0", tenant="c").waiting_for == "breaker"
    clock.advance("1s")
    # The probe's own destination is down, which says nothing against the channel.
    assert len(claim_and_report(ledger, TRANSIENT_FAILURE, "hooks")) == 1
    assert list_breakers(ledger) == []


@pytest.mark.parametrize(
    ("outcome", "is_closed"),
    [(MAILBOX_BUSY, True), (Outcome.rate_limited("device", party="recipient"), True), (TRANSIENT_FAILURE, False)],
)
def test_probe_fails_only_if_it_blames_the_channel(ledger, clock, outcome, is_closed):
    ledger.send_many(make_mails(30))
    claim_and_report(ledger, TRANSIENT_FAILURE, limit=20)
    clock.advance("1s")
    assert len(claim_and_report(ledger, outcome)) == 1
    assert (list_breakers(ledger) == []) == is_closed


@pytest.mark.parametrize("channel", ["email", "hooks"])
def test_probe_prefers_an_unfailed_delivery_and_then_the_highest_priority(ledger, clock, channel):
    def make_message(key, priority):
        return make_mail(key, priority=priority) if channel == "email" else make_hook(key, "a.test/", priority=priority)

    ledger.send_many(make_message(number, 9) for number in range(20))
    claim_and_report(ledger, TRANSIENT_FAILURE, channel)
    ledger.send_many([make_message("low", 0), make_message("high", 5), make_message("highest", 9)])
    assert ledger.claim(channel, 10) == []
    probed_keys = []
    for _ in range(4):
        clock.advance("1m")
        [probe] = ledger.claim(channel, 10)
        ledger.report(probe, TRANSIENT_FAILURE)
        probed_keys += list_claimed_keys([probe])
    assert probed_keys[:3] == ["highest", "high", "low"]
    assert probed_keys[3].isdigit()


@pytest.mark.parametrize("priority", [0, -1])
def test_backlog_of_one_failing_recipient_does_not_take_every_probe(ledger, open_ledger, clock, priority):
    ledger.send_many(make_mails(20, "outage", priority=-2))
    claim_and_report(ledger, TRANSIENT_FAILURE)
    backlog = make_mails(100, to="full@example.com")
    ledger.send_many([*backlog[:50], make_mail("reset", priority=priority), *backlog[50:]])
    probed_keys = []
    for sender in (ledger, open_ledger(channels={"email": Channel()})):
        clock.advance("30s")
        probed_keys += [message.key for message in claim_and_report(sender, TRANSIENT_FAILURE)]
    assert probed_keys == ["m0", "reset"]
