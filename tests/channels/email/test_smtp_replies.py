"""The outcome, and the party at fault, for each kind of SMTP error reply."""

import pytest

from sendbook.channels.email.smtp_replies import Stage, classify_error_reply, classify_missing_reply
from sendbook.ledger.domain.outcome import resolve_party

CONNECT, MAIL, RCPT, DOT = Stage.CONNECT, Stage.SENDER, Stage.RECIPIENT, Stage.FINAL_DOT
REPLIES_BY_RESULT = {
    ("transient", "recipient"): [
        (RCPT, "452 4.2.2 Mailbox full"),
        (RCPT, "421 4.2.2 Over quota"),
        (RCPT, "450 4.2.0 <ana@example.test>: Recipient address rejected: Greylisted"),
        (RCPT, "450 4.7.1 Client host rejected: your IP is greylisted"),
        (RCPT, "450 4.1.2 <ana@example.test>: Recipient address rejected: Domain not found"),
        (RCPT, "451 Try again later"),
        (RCPT, "552 Too many recipients"),
        (DOT, "452 4.2.2 The recipient's inbox is out of storage space"),
        (DOT, "451 4.7.1 Greylisting in action"),
    ],
    ("transient", "channel"): [
        (CONNECT, "421 Too busy"),
        (MAIL, "452 4.2.2 Over quota"),
        (RCPT, "421 Shutting down"),
        (RCPT, "452 4.3.1 Insufficient system storage"),
        (RCPT, "452 Requested action not taken: insufficient system storage"),
        (RCPT, "454 4.7.1 <ana@example.test>: Relay access denied"),
        (RCPT, "450 4.1.8 <shop@example.test>: Sender address rejected: Domain not found"),
        (DOT, "432 4.3.2 Concurrent connections limit exceeded"),
    ],
    ("transient", None): [(DOT, "451 4.3.0 Error: queue file write error")],
    ("rate-limited", "recipient"): [(RCPT, "550 5.2.1 The user is receiving mail at a rate that prevents delivery")],
    ("rate-limited", "channel"): [
        (MAIL, "550 5.4.5 Daily user sending limit exceeded"),
        (DOT, "550 5.4.5 Daily quota exceeded"),
        (DOT, "554 5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException.MapiException"),
        (RCPT, "554 5.7.1 <shop@example.test>: Sender address rejected: Quota exceeded"),
        (RCPT, "550 Hourly quota exceeded"),
        (RCPT, "550 Domain example.test has exceeded the max emails per hour (100/100 (100%)) allowed"),
        (DOT, "550 5.7.1 Outgoing mail limit reached"),
        (DOT, "454 Throttling failure: Maximum sending rate exceeded."),
    ],
    ("mailbox-full", "recipient"): [
        (RCPT, "552 5.2.2 Mailbox full"),
        (RCPT, "552 5.2.2 The mailbox has exceeded its daily quota"),
        (RCPT, "550 Mailbox quota exceeded, returning the message to the sender"),
        (RCPT, "552 Requested mail action aborted: exceeded storage allocation"),
        (DOT, "554 5.2.2 STOREDRV.Deliver.Exception:QuotaExceededException; mailbox full"),
    ],
    ("channel-fault", "channel"): [
        (RCPT, "554 5.7.1 Service unavailable; Client host [192.0.2.1] blocked using zen.spamhaus.org"),
        (RCPT, "554 5.7.1 <ana@example.test>: Recipient address rejected: 192.0.2.1 is listed at bl.example.test"),
        (RCPT, "550 5.7.1 IP address blacklisted by recipient"),
        (RCPT, "554 5.7.1 Client host blocked using bl.example.test; see the full details there"),
        (RCPT, "550 5.7.606 Access denied, banned sending IP [192.0.2.1]"),
        (RCPT, "550 5.1.1 Rejected as spam"),
        (RCPT, "553 5.1.3 http://www.spamhaus.org/query/bl?ip=192.0.2.1"),
        (RCPT, "554 5.7.1 Access denied"),
        (RCPT, "554 No"),
        (RCPT, "550 5.7.1 Authentication required"),
        (DOT, "554 5.7.1 Service unavailable"),
        (DOT, "554 5.7.1 Your host is block-listed for sending spam"),
        (DOT, "550 5.7.1 Suspicious due to the very low reputation of the sending domain"),
        (DOT, "554 5.2.0 STOREDRV.Submission.Exception:SendAsDeniedException.MapiExceptionSendAsDenied"),
        (DOT, "554 5.2.2 STOREDRV.Submission.Exception:QuotaExceededException; mailbox full"),
        (DOT, "554 Message rejected: Email address is not verified."),
    ],
    ("undeliverable", "recipient"): [
        (RCPT, "554 5.7.1 <ana@example.test>: Recipient address rejected: Access denied"),
        (RCPT, "550 5.7.1 RESOLVER.RST.AuthRequired; authentication required"),
        (DOT, "554 5.7.1 The address is on the suppression list"),
    ],
    ("invalid-address", "recipient"): [
        (RCPT, "550 5.1.1 User is not listed in the directory"),
        (RCPT, "550 5.1.1 User is no longer listed in the directory"),
        (RCPT, "550 5.1.1 Recipient not verified"),
        (RCPT, "550 5.1.1 <greylisted@example.test>: User unknown"),
    ],
    ("policy", "message"): [
        (DOT, "550 5.7.1 Message content rejected"),
        (DOT, "550 5.7.1 Message contains a blacklisted URL"),
    ],
    ("content-rejected", "message"): [
        (DOT, "552 Message size exceeds the storage limit"),
        (DOT, "554 Transaction failed: Duplicate header 'DKIM-Signature'."),
    ],
}


@pytest.mark.parametrize(
    ("stage", "reply", "expected"),
    [(stage, reply, result) for result, replies in REPLIES_BY_RESULT.items() for stage, reply in replies],
)
def test_reply_determines_the_outcome_and_the_party(stage, reply, expected):
    outcome = classify_error_reply(stage, int(reply[:3]), reply[4:])
    assert (outcome.kind, resolve_party(outcome.kind, outcome.party, has_destination=False)) == expected


@pytest.mark.parametrize(("stage", "party"), [(CONNECT, "channel"), (MAIL, "channel"), (RCPT, None), (DOT, None)])
def test_missing_reply_concerns_the_channel_only_before_the_recipient_is_known(stage, party):
    assert classify_missing_reply(stage, "timeout", "No reply.").party == party
