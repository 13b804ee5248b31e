"""Email through Resend's API, which deduplicates on an idempotency key for 24 hours."""

import json
import re
from base64 import b64encode
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any, override

from pydantic import SecretStr

from sendbook.channels.base import ReceiptRequest, UnverifiedReceipt, set_default_party
from sendbook.channels.email.addresses import Mailbox
from sendbook.channels.email.base import MailChannel, get_content_type
from sendbook.channels.email.status_codes import STATUS_CODE_PATTERN
from sendbook.channels.http import BaseUrl, HttpChannel, HttpResponse
from sendbook.channels.provider_events import (
    HANDOFF_KEY_TAG,
    INCONCLUSIVE_BOUNCE_CODE,
    get_ses_bounce_cause,
    is_inconclusive_bounce,
    parse_event_time,
    read_json_events,
)
from sendbook.channels.signing import SigningSecret, verify_signature
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind, clean_code, clean_text
from sendbook.ledger.domain.receipt import BounceCause, Receipt, ReceiptKind
from sendbook.ledger.domain.retry import Promises
from sendbook.ledger.domain.times import to_ms

_IDEMPOTENCY_KEY_TTL = timedelta(hours=24)
_QUOTA_RETRY_AFTER_SECONDS = 3600
_OUTCOME_KINDS_BY_ERROR = frozendict(
    {
        "invalid_idempotency_key": OutcomeKind.CHANNEL_FAULT,
        "invalid_from_address": OutcomeKind.CHANNEL_FAULT,
    }
)
_INVALID_FIELD_MESSAGE = re.compile(r"Invalid `(\w+)` field")
_RECEIPTS_BY_EVENT_TYPE: frozendict[str, tuple[ReceiptKind, BounceCause | None]] = frozendict(
    {
        "email.sent": ("accepted", None),
        "email.delivered": ("delivered", None),
        "email.delivery_delayed": ("delayed", None),
        "email.bounced": ("bounced", None),
        "email.complained": ("complained", None),
        "email.failed": ("bounced", "undeliverable"),
        "email.suppressed": ("bounced", "policy"),
    }
)
_IGNORED_EVENTS = ("email.opened", "email.clicked", "email.scheduled", "email.received", "contact.", "domain.")


class Resend(MailChannel, HttpChannel):
    api_key: SecretStr
    receipt_secret: SigningSecret | None = None
    base_url: BaseUrl = "https://api.resend.com"

    max_encoded_bytes = 40 * 2**20

    @property
    @override
    def promises(self) -> Promises:
        return Promises(deduplicates_for_ms=to_ms(_IDEMPOTENCY_KEY_TTL), confirms=bool(self.receipt_secret))

    @override
    def check_content(self, content: Notification) -> None:
        super().check_content(content)
        if not content.subject:
            raise InvalidInput("subject: Resend requires a subject.")
        if not (content.body or content.html):
            raise InvalidInput("body: Resend needs a body or html.")

    @override
    async def send_mail(self, message: Message, recipient: Mailbox) -> Outcome:
        # The payload must be identical in every attempt, or Resend rejects the idempotency key.
        fields = {
            "from": self.sender_mailbox.unicode_header,
            "to": [recipient.unicode_header],
            "reply_to": self.reply_mailbox and self.reply_mailbox.unicode_header,
            "subject": message.subject,
            "text": message.body,
            "html": message.html,
            "headers": self.extra_headers(message, recipient),
            "tags": [{"name": HANDOFF_KEY_TAG, "value": message.handoff_key}],
            "attachments": [
                {
                    "filename": file.filename,
                    "content": b64encode(file.content).decode(),
                    "content_type": get_content_type(file),
                }
                for file in message.attachments
            ],
        }
        headers = {
            "authorization": f"Bearer {self.api_key.get_secret_value()}",
            "content-type": "application/json",
            "idempotency-key": message.handoff_key,
        }
        body = json.dumps({name: value for name, value in fields.items() if value}).encode()
        response = await self.request("POST", f"{self.base_url}/emails", headers=headers, body=body)
        outcome = response if isinstance(response, Outcome) else _classify_response(response)
        return set_default_party(outcome, "channel")

    @override
    async def read_receipts(self, request: ReceiptRequest) -> list[Receipt]:
        if not self.receipt_secret:
            raise UnverifiedReceipt("receipts cannot be verified, because this channel has no receipt_secret.")
        request_id = verify_signature(self.receipt_secret, request.headers, request.body, prefix="svix")
        return read_json_events(request.body, partial(parse_receipts, request_id))


def _classify_response(response: HttpResponse) -> Outcome:
    response_json = response.json()
    if response.ok:
        return response.accepted(response_json.get("id"))
    error_name, error_message = str(response_json.get("name", "")), str(response_json.get("message", ""))
    code = f"resend-{error_name}" if re.fullmatch(r"[a-z_]{1,50}", error_name) else f"http-{response.status}"
    if response.status in (400, 422) and (field := _INVALID_FIELD_MESSAGE.match(error_message)):
        if field[1] == "to":
            return Outcome.invalid_address(code, error_message, blocks_address=False)
        if field[1] in ("from", "reply_to"):
            return Outcome.channel_fault(code, error_message)
    if error_name.endswith("_quota_exceeded"):
        return Outcome.rate_limited(code, error_message, retry_after=_QUOTA_RETRY_AFTER_SECONDS)
    outcome = response.outcome(_OUTCOME_KINDS_BY_ERROR.get(error_name), code, error_message)
    if response.status == 409:
        # Every 409 concerns this message's idempotency key, so an earlier request may have been accepted.
        outcome.kind, outcome.party = OutcomeKind.UNCERTAIN, "message"
    return outcome


def _get_diagnostic(failure: dict[str, Any], provider_message: str) -> str:
    """Return the mail server's reply, or "". Resend's message is generic advice, unless it quotes a status code."""
    replies = failure.get("diagnosticCode")
    diagnostic = " ".join(filter(None, replies if isinstance(replies, list) else [replies]))
    return diagnostic or (provider_message if re.search(STATUS_CODE_PATTERN, provider_message) else "")


def parse_receipts(request_id: str, event: dict[str, Any]) -> Iterator[Receipt]:
    if event["type"].startswith(_IGNORED_EVENTS):
        return
    (kind, cause), data = _RECEIPTS_BY_EVENT_TYPE[event["type"]], event["data"]
    failure = data.get("bounce") or data.get("failed") or data.get("suppressed") or {}
    provider_message = str(failure.get("message") or failure.get("reason") or "")
    diagnostic, code = _get_diagnostic(failure, provider_message), failure.get("subType") or failure.get("type")
    if kind == "bounced" and not cause:
        if is_inconclusive_bounce(failure.get("type"), failure.get("subType"), diagnostic):
            kind, code = "accepted", INCONCLUSIVE_BOUNCE_CODE
        else:
            cause = get_ses_bounce_cause(failure.get("type"), failure.get("subType"), diagnostic)
    yield Receipt(
        kind=kind,
        id=(data.get("tags") or {}).get(HANDOFF_KEY_TAG),
        provider_id=data["email_id"],
        to=next(iter(data.get("to") or ()), None),
        cause=cause,
        code=clean_code(code),
        detail=clean_text(diagnostic or provider_message),
        occurred_at=parse_event_time(event.get("created_at")),
        event_id=f"{request_id}:{data['email_id']}:{kind}",
    )
