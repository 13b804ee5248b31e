"""One-click unsubscribe links."""

import pytest

from sendbook import Ledger, NotFound
from tests.support.mails import make_mail, send_and_drain

ANN = "ann@example.com"


def test_unsubscribe_link_opts_out_of_its_category(open_email, provider):
    ledger = open_email({"public_url": "https://example.com"})
    send_and_drain(ledger, make_mail("first", to=ANN, category="news"))
    token = provider.messages[0].unsubscribe_url.rpartition("/")[2]
    ledger.unsubscribe(token)
    ledger.unsubscribe(token)
    send_and_drain(ledger, make_mail("second", to=ANN, category="news"), make_mail("reset", to=ANN))
    assert (provider.keys, len(list(ledger.suppressions()))) == (["first", "reset"], 1)


def test_unsubscribe_link_covers_every_channel_of_its_tenant_only(open_ledger, provider):
    channels = {"email": provider.make_channel(medium="email"), "digest": provider.make_channel()}
    ledger = open_ledger({"public_url": "https://example.com"}, channels=channels)
    send_and_drain(ledger, make_mail("first", to=ANN, category="news", tenant="acme"))
    ledger.unsubscribe(provider.messages[0].unsubscribe_url.rpartition("/")[2])
    ledger.receipt(kind="opted-in", channel="email", to=ANN)
    send_and_drain(
        ledger,
        *(make_mail(channel, channel=channel, to=ANN, category="news", tenant="acme") for channel in channels),
        make_mail("rival", to=ANN, category="news", tenant="rival"),
    )
    assert provider.keys == ["first", "rival"]


@pytest.fixture
def lost_token(ledger, provider, tmp_path):
    """The token of a delivery that `ledger` lacks, as after a restore from an earlier backup."""
    ledger.copy(tmp_path / "newer.db")
    with Ledger(tmp_path / "newer.db", {"public_url": "https://example.com"}, channels=ledger.channels) as newer_ledger:
        newer_ledger.resume("*")
        send_and_drain(newer_ledger, make_mail("first", to=ANN, category="news", tenant="acme"))
    return provider.messages[0].unsubscribe_url.rpartition("/")[2]


def test_unsubscribe_link_keeps_its_scope_on_backup_that_predates_its_delivery(ledger, provider, lost_token):
    ledger.unsubscribe(lost_token)
    send_and_drain(
        ledger,
        make_mail("second", to=ANN, category="news", tenant="acme"),
        make_mail("reset", to=ANN, tenant="acme"),
        make_mail("rival", to=ANN, category="news", tenant="rival"),
    )
    assert (ledger.status("second").cause, sorted(provider.keys)) == ("opted-out", ["first", "reset", "rival"])


def test_format_1_token_without_its_delivery_covers_all_messages(ledger, lost_token):
    ledger.unsubscribe(lost_token.partition(".")[0])
    assert [(s.all_tenants, s.category) for s in ledger.suppressions(ANN)] == [(True, None)]


def test_format_1_token_takes_its_scope_from_its_delivery(open_email, provider):
    ledger = open_email({"public_url": "https://example.com"})
    send_and_drain(ledger, make_mail("first", to=ANN, category="news", tenant="acme"))
    ledger.unsubscribe(provider.messages[0].unsubscribe_url.rpartition("/")[2].partition(".")[0])
    assert [(s.tenant, s.category) for s in ledger.suppressions(ANN)] == [("acme", "news")]


def test_token_with_any_altered_character_is_rejected(ledger, lost_token):
    for index, char in enumerate(lost_token):
        with pytest.raises(NotFound):
            ledger.unsubscribe(lost_token[:index] + "AB"[char == "A"] + lost_token[index + 1 :])
    assert list(ledger.suppressions()) == []
