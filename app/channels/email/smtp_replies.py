"""Map an SMTP reply, and the stage at which it arrived, to an outcome."""

import re
from enum import Enum, auto

from sendbook.channels.email.status_codes import (
    STATUS_CODE_PATTERN,
    FailureCategory,
    classify_failure,
    has_content_keyword,
    has_recipient_keyword,
)
from sendbook.ledger.domain.outcome import Outcome, Party

_LEADING_STATUS = re.compile(rf"#?({STATUS_CODE_PATTERN})")
_QUEUE_ID = re.compile(r"(?:queued as |\bid=)([A-Za-z0-9-]{1,64})(?!\S)")
_AUTHENTICATION_CODES = {530, 534, 535, 538}
_BAD_COMMAND_CODES = {500, 502, 503, 504, 555}
_UNKNOWN_MAILBOX_CODES = {501, 550, 551, 553, 556}
_STORAGE_EXCEEDED_CODE = 552
SERVICE_CLOSING_CODE = 421
_QUOTA_RETRY_AFTER_SECONDS = 3600
_CHANNEL_CATEGORIES = (FailureCategory.SENDER, FailureCategory.SERVER)
_RECIPIENT_CATEGORIES = (
    FailureCategory.MAILBOX_FULL,
    FailureCategory.RECIPIENT_THROTTLE,
    FailureCategory.RECIPIENT_POLICY,
)


class Stage(Enum):
    CONNECT = auto()
    SENDER = auto()
    RECIPIENT = auto()
    CONTENT = auto()
    FINAL_DOT = auto()


# At these stages the server does not know the recipient yet.
_SESSION_STAGES = (Stage.CONNECT, Stage.SENDER)


def build_accepted_outcome(text: str) -> Outcome:
    queue_id = _QUEUE_ID.search(text)
    return Outcome.accepted(queue_id[1] if queue_id else None)


def classify_missing_reply(stage: Stage, code: str, detail: str) -> Outcome:
    """Return uncertain after the final dot, at which the server may have accepted the mail, and transient before."""
    if stage is Stage.FINAL_DOT:
        return Outcome.uncertain(code, f"The whole mail was sent, and then: {detail}")
    return Outcome.transient(code, detail, party="channel" if stage in _SESSION_STAGES else None)


def classify_error_reply(stage: Stage, reply_code: int, text: str) -> Outcome:
    status = match[1] if (match := _LEADING_STATUS.match(text)) else None
    code, detail = f"smtp-{status or reply_code}", f"{reply_code} {text}"
    if not 400 <= reply_code < 600:
        return classify_missing_reply(stage, "smtp-bad-reply", detail)
    category = classify_failure(status, text)
    if category is FailureCategory.SENDING_QUOTA:
        retry_after = _QUOTA_RETRY_AFTER_SECONDS if reply_code >= 500 else None
        return Outcome.rate_limited(code, detail, retry_after=retry_after, party="channel")
    if reply_code < 500:
        return Outcome.transient(code, detail, party=_get_deferral_party(stage, reply_code, category))
    is_too_large = reply_code == _STORAGE_EXCEEDED_CODE and not status
    if stage is Stage.SENDER and (category is FailureCategory.CONTENT or is_too_large):
        return Outcome.content_rejected(code, detail)  # MAIL FROM declares the size.
    if stage in _SESSION_STAGES or category in _CHANNEL_CATEGORIES or reply_code in _AUTHENTICATION_CODES:
        return Outcome.channel_fault(code, detail)
    match category:
        case FailureCategory.ADDRESS:
            return Outcome.invalid_address(code, detail)
        case FailureCategory.MAILBOX_FULL:
            return Outcome.mailbox_full(code, detail)
        case FailureCategory.RECIPIENT_THROTTLE:
            return Outcome.rate_limited(code, detail, party="recipient")
        case FailureCategory.RECIPIENT_POLICY:
            return Outcome.undeliverable(code, detail)
        case FailureCategory.POLICY if stage is Stage.FINAL_DOT and has_content_keyword(text):
            return Outcome.policy(code, detail)
        case FailureCategory.POLICY:
            return _classify_unexplained_rejection(code, detail)
    if category is FailureCategory.CONTENT or stage is not Stage.RECIPIENT:
        return Outcome.content_rejected(code, detail)
    if reply_code == _STORAGE_EXCEEDED_CODE:
        return Outcome.transient(code, detail, party="recipient")  # RFC 5321, 4.5.3.1.10: read it as 452.
    if reply_code in _BAD_COMMAND_CODES:
        return Outcome.channel_fault(code, detail)
    if reply_code in _UNKNOWN_MAILBOX_CODES:
        return Outcome.invalid_address(code, detail, blocks_address=False)
    return _classify_unexplained_rejection(code, detail)


def get_breaker_key(stage: Stage, reply_code: int, recipient: str) -> str | None:
    """Return the domain of `recipient` if the error reply may be that domain's own, which the relay passed on.

    One domain that blocks the sender must not open the breaker for all others.
    """
    return None if stage in _SESSION_STAGES or reply_code in _AUTHENTICATION_CODES else recipient.rpartition("@")[2]


def _get_deferral_party(stage: Stage, reply_code: int, category: FailureCategory) -> Party | None:
    """Return the party that a 4xx reply concerns, or None if the reply does not show it."""
    if stage in _SESSION_STAGES:
        return "channel"
    if category in _RECIPIENT_CATEGORIES:
        return "recipient"
    if category in _CHANNEL_CATEGORIES or reply_code == SERVICE_CLOSING_CODE:
        return "channel"
    return "recipient" if stage is Stage.RECIPIENT else None


def _classify_unexplained_rejection(code: str, detail: str) -> Outcome:
    """A rejection that is not about the content concerns the sender, unless it names the recipient."""
    return Outcome.undeliverable(code, detail) if has_recipient_keyword(detail) else Outcome.channel_fault(code, detail)
