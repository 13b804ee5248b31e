"""Notifications for the channel "email", and helpers that send them."""

from sendbook import Outcome

TRANSIENT_FAILURE = Outcome.transient("http-503")
UNCERTAIN_TIMEOUT = Outcome.uncertain("timeout")
CONTENT_REJECTED = Outcome.content_rejected("spam")


def make_mail(key, **fields):
    return {"key": str(key), "channel": "email", "to": f"{key}@example.com", "body": "Hello", **fields}


def make_mails(count, prefix="m", **fields):
    return [make_mail(f"{prefix}{number}", **fields) for number in range(count)]


def send_and_drain(ledger, *notifications):
    ledger.send_many(notifications)
    ledger.work(drain=True)


def advance_and_drain(ledger, clock, duration):
    clock.advance(duration)
    ledger.work(drain=True)


def list_keys(deliveries):
    return [delivery.key for delivery in deliveries]


def claim_and_report(ledger, outcome, channel="email", limit=1000):
    """Claim the due deliveries as an external sender does, report `outcome` for each, and return their messages."""
    claims = ledger.claim(channel, limit)
    ledger.report_many((claim, outcome) for claim in claims)
    return [claim.message for claim in claims]
