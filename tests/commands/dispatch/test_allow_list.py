"""The allow-list, for deliveries to a channel's own receiver."""

import pytest

from tests.support.invariants import make_webhook, make_webhook_config
from tests.support.mails import make_mail, send_and_drain


@pytest.mark.parametrize("to", [None, "customer-7"])
@pytest.mark.parametrize(
    ("allow_only", "is_sent"),
    [([], False), (["*@example.com", "channel:other"], False), (["channel:hooks"], True), (["channel:*"], True)],
)
def test_fixed_url_is_sent_to_only_if_its_channel_is_listed(open_ledger, sink, to, allow_only, is_sent):
    ledger = open_ledger(make_webhook_config(sink) | {"allow_only": allow_only})
    send_and_drain(ledger, make_webhook("a", to=to))
    assert (len(sink.requests), ledger.status("a").cause) == ((1, None) if is_sent else (0, "not-on-allow-list"))


def test_channel_entry_allows_no_address(open_email):
    ledger = open_email({"allow_only": ["channel:email"]})
    send_and_drain(ledger, make_mail("a"))
    assert ledger.status("a").cause == "not-on-allow-list"
