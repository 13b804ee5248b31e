"""Every command normalizes an address to the same recipient as `send` does."""

from itertools import product

import pytest

from sendbook import Channel, InvalidInput, Outcome
from sendbook.channels import Smtp, Twilio, Webhook
from sendbook.commands.drain_inbox import to_inbox_values
from tests.support.internals import get_store, prepare_intent
from tests.support.mails import claim_and_report, list_keys, make_mail

NATIONAL, INTERNATIONAL = "020 7946 0958", "+442079460958"
COMMANDS = ("suppress", "unsuppress", "erase", "person")


def make_sms_channel(region=None):
    return Twilio(account_sid="AC" + "0" * 32, auth_token="token", sender="+14155550199", default_region=region)


@pytest.mark.parametrize(
    ("channel", "raw_address"),
    [
        (make_sms_channel("GB"), NATIONAL),
        (make_sms_channel("AU"), "0011 44 20 7946 0958"),
        (make_sms_channel(), "\u202a+44 020\u20117946\u20110958\u202c"),
        (Smtp(host="localhost", sender="shop@example.com"), "ana@\uff45xample\u3002com"),
    ],
    ids=["national", "dialled from abroad", "pasted from an address book", "full-width domain"],
)
def test_address_that_channel_normalizes_finds_recipient_in_every_command(open_ledger, channel, raw_address):
    ledger = open_ledger(channels={"email": channel})
    ledger.send(make_mail("a", to=raw_address))
    stored_address = ledger.status("a").to
    assert stored_address != raw_address and list_keys(ledger.list(to=raw_address)) == ["a"]

    assert [ledger.suppress(raw_address), ledger.suppress(stored_address)] == ["suppressed", "already-suppressed"]
    assert [s.to for s in ledger.suppressions(raw_address)] == [stored_address]
    assert (ledger.claim("email"), ledger.status("a").status) == ([], "suppressed")
    assert [record.type for record in ledger.person(raw_address)] == ["delivery", "suppression"]
    assert ledger.unsuppress(raw_address) == "lifted"
    assert ledger.retry_all(to=raw_address, status="suppressed").results == {"retrying": 1}
    assert (ledger.erase(raw_address).deliveries, ledger.status("a").to) == (1, None)

    ledger.receipt(kind="opted-out", to=raw_address)
    assert [s.source for s in ledger.suppressions(stored_address)] == ["opted-out"]


def test_suppression_applies_to_normalizing_and_non_normalizing_channels(open_ledger):
    ledger = open_ledger(channels={"sms": make_sms_channel("GB"), "voice": Channel()})
    ledger.send_many(make_mail(name, channel=name, to=NATIONAL) for name in ledger.channels)
    ledger.suppress(NATIONAL)
    assert ledger.claim("sms") == ledger.claim("voice") == []
    assert ledger.erase(NATIONAL).deliveries == 2
    assert (ledger.unsuppress(NATIONAL), list(ledger.suppressions())) == ("lifted", [])


def test_number_that_two_channels_normalize_differently_is_rejected_as_ambiguous(open_ledger):
    ledger = open_ledger(channels={"uk": make_sms_channel("GB"), "de": make_sms_channel("DE")})
    ledger.send_many(make_mail(name, channel=name, to=NATIONAL) for name in ledger.channels)
    for command in COMMANDS:
        with pytest.raises(InvalidInput, match=r'"\+442079460958" or "\+492079460958"'):
            getattr(ledger, command)(NATIONAL)
    assert list_keys(ledger.list(to=NATIONAL)) == ["uk", "de"]
    ledger.suppress(NATIONAL, channel="uk")
    [suppression] = ledger.suppressions(INTERNATIONAL)
    assert ledger.unsuppress(NATIONAL, cursor=suppression.cursor) == "lifted"


def test_national_number_without_its_channel_is_rejected_unless_stored_verbatim(open_ledger):
    sender = open_ledger(channels={"sms": make_sms_channel("GB"), "email": Channel()})
    sender.send_many([make_mail("a", channel="sms", to=NATIONAL), make_mail("b", to="12345678")])
    claim_and_report(sender, Outcome.accepted())
    ledger = open_ledger()
    for command in COMMANDS:
        with pytest.raises(InvalidInput, match="country code"):
            getattr(ledger, command)(NATIONAL)
    assert [ledger.erase(to).deliveries for to in (INTERNATIONAL, "12345678", "12345678")] == [1, 1, 0]


def test_erase_finds_rejected_inbox_row_by_normalized_number(open_ledger):
    ledger = open_ledger(channels={"email": make_sms_channel("GB")})
    ledger.send(make_mail("a", to="+12025550143"))
    row = to_inbox_values(prepare_intent(ledger, make_mail("a", to=NATIONAL)))
    get_store(ledger).database.execute_write("INSERT INTO sendbook_inbox (notification, routing) VALUES ($1, $2)", *row)
    assert (ledger.erase(INTERNATIONAL).inbox_rows, list(ledger.set_aside())) == (1, [])


def test_receipt_selects_target_by_unnormalized_number(open_ledger):
    ledger = open_ledger(channels={"email": make_sms_channel("GB")})
    ledger.send(key="a", body="Hello", targets=[{"channel": "email", "to": to} for to in ("+12025550143", NATIONAL)])
    claim_and_report(ledger, Outcome.accepted())
    ledger.receipt(id="a", to=NATIONAL, kind="delivered")
    assert [delivery.status for delivery in ledger.deliveries("a")] == ["sent-to-provider", "delivered"]


@pytest.mark.parametrize("other_channel", [Webhook(url="https://crm.example.test/in"), Channel()], ids=["url", "any"])
def test_national_number_is_rejected_beside_channel_that_accepts_any_text(open_ledger, other_channel):
    ledger = open_ledger(channels={"sms": make_sms_channel(), "crm": other_channel})
    for command in COMMANDS:
        with pytest.raises(InvalidInput, match=r"country code\.$"):
            getattr(ledger, command)(NATIONAL)
    assert ledger.suppress("12345678", channel="crm") == "suppressed"


def test_national_number_is_rejected_with_its_near_match_of_same_tenant(ledger):
    ledger.send(make_mail("a", to=INTERNATIONAL, tenant="acme"))
    for command in COMMANDS:
        with pytest.raises(InvalidInput, match=r'Did you mean "\+442079460958"'):
            getattr(ledger, command)(NATIONAL)
    assert ledger.suppress(NATIONAL, tenant="rival") == "suppressed"


def test_malformed_address_is_rejected_with_its_near_match(ledger):
    addresses = ["nick @example.com", "nick@ example.com", "nick@example.com,", '"nick@example.com"']
    addresses += ["<nick@example.com", "nick@example.com (Nick)", "\u200bnick@example.com"]
    addresses += ["'nick@example.com'", "\u201cnick@example.com\u201d", "nick@example,com"]
    for command, address in product(COMMANDS, addresses):
        with pytest.raises(InvalidInput, match=r'Did you mean "nick@example\.com"'):
            getattr(ledger, command)(address)


def test_number_with_pasted_punctuation_is_rejected_with_its_near_match(ledger):
    addresses = ["+1\u00a0202\u00a0555\u00a00143", "+1 202\u2011555\u20110143", "sms:+1 202 555 0143"]
    for command, address in product(COMMANDS, addresses):
        with pytest.raises(InvalidInput, match=r'Did you mean "\+1 202[ -]555[ -]0143"'):
            getattr(ledger, command)(address)


def test_several_addresses_in_one_are_rejected(ledger):
    ledger.send(make_mail("bob"))
    addresses = ["ann@example.com, bob@example.com", "ann@example.com bob@example.com", "+14155550100; +14155550101"]
    addresses += ["Ann <ann@example.com>, Bob <bob@example.com>", "https://a.example.test/ https://b.example.test/"]
    for command, address in product(COMMANDS, addresses):
        with pytest.raises(InvalidInput, match="contains 2 addresses"):
            getattr(ledger, command)(address)
    assert list(ledger.suppressions()) == []


def test_unusual_address_is_accepted_if_well_formed_or_stored_verbatim(ledger):
    ledger.send(make_mail("a", to="nick @example.com"))
    addresses = ["nick @example.com", '"Doe, Ann" <ann@example.com>', '"j doe"@example.com', "o'neil@example.com"]
    addresses += [
        "@ann:matrix.example",
        "@ann@social.example",
        "Team @ Acme",
        "https://u:p@example.com/a,b",
        "+1 415 555 0100",
    ]
    assert {ledger.suppress(address) for address in addresses} == {"suppressed"}


@pytest.mark.parametrize("kind", ["opted-out", "opted-in"])
def test_unmatched_consent_receipt_with_national_number_that_no_channel_reads_is_rejected(open_ledger, kind):
    ledger = open_ledger(channels={"sms": make_sms_channel()})
    ledger.send(key="k", channel="sms", to=INTERNATIONAL, body="b")
    receipt = {"kind": kind, "channel": "sms", "to": NATIONAL}
    for reference in ({}, {"id": "unknown"}):
        with pytest.raises(InvalidInput, match=f'national phone number.*Did you mean "\\{INTERNATIONAL}"'):
            ledger.receipt(receipt | reference)
    assert not any(result.suppresses for result in ledger.receipts([receipt, receipt | {"provider_id": "early"}]))
    assert [(item.kind, item.applied) for item in ledger.unmatched_receipts()] == [("unreadable", False), (kind, False)]
    assert list(ledger.suppressions()) == []
    assert ledger.receipt(receipt | {"id": "k"}).result == "recorded"
    assert [entry.to for entry in ledger.suppressions()] == ([INTERNATIONAL] if kind == "opted-out" else [])
