"""A ledger with channels of several media, and a probe that shows which of them reach an address."""

from itertools import count

from sendbook import Channel, Outcome
from sendbook.channels import Webhook
from tests.support.mails import claim_and_report, make_mail

ANN = "ann@example.com"
CHANNELS = {
    "email": Channel(medium="email"),
    "bulk": Channel(medium="email"),
    "sms": Channel(medium="sms", suppression_group="shop"),
    "sms-eu": Channel(medium="sms", suppression_group="shop"),
    "codes": Channel(medium="sms"),
    "chat": Channel(),
    "crm": Webhook(url="https://crm.example.test/in"),
}
_key_numbers = count()


def send_accepted(ledger, key, channel, provider_id=None, **fields):
    ledger.send(make_mail(key, channel=channel, to=ANN, **fields))
    claim_and_report(ledger, Outcome.accepted(provider_id), channel)


def find_blocked_channels(ledger, **fields):
    """Send to ANN on every channel, and return the names of those on which she is suppressed."""
    ledger.send_many(
        make_mail(f"probe-{next(_key_numbers)}", channel=name, to=ANN, **fields) for name in ledger.channels
    )
    return {name for name in ledger.channels if not claim_and_report(ledger, Outcome.accepted(), name)}
