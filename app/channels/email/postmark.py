"""Email through Postmark's API. It has no idempotency key, so a lost response is resolved by a metadata search."""

import hmac
import json
import re
from base64 import b64encode
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any, override
from urllib.parse import urlencode

from pydantic import SecretStr

from sendbook.channels.base import ReceiptRequest, UnverifiedReceipt, set_default_party
from sendbook.channels.email.addresses import Mailbox
from sendbook.channels.email.base import MailChannel, get_content_type
from sendbook.channels.email.status_codes import get_hard_bounce_cause, get_soft_bounce_cause
from sendbook.channels.http import BaseUrl, HttpChannel, HttpResponse
from sendbook.channels.provider_events import HANDOFF_KEY_TAG, parse_event_time, read_json_events
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Label, Notification
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind, clean_code, clean_text
from sendbook.ledger.domain.receipt import BounceCause, Receipt, ReceiptKind
from sendbook.ledger.domain.retry import Promises
from sendbook.ledger.domain.times import Duration, to_ms

_MAX_BODY_BYTES = 5 * 2**20
_MAINTENANCE_ERROR = 100
_INVALID_FIELD_ERROR = 300
_INACTIVE_RECIPIENT_ERROR = 406
_OUTCOME_KINDS_BY_ERROR = frozendict(
    {
        _MAINTENANCE_ERROR: OutcomeKind.TRANSIENT,
        _INACTIVE_RECIPIENT_ERROR: OutcomeKind.POLICY,
        **dict.fromkeys((10, 400, 401, 405, 412, 413, 1235, 1236), OutcomeKind.CHANNEL_FAULT),
        **dict.fromkeys((_INVALID_FIELD_ERROR, 402, 403, 409, 410, 411), OutcomeKind.CONTENT_REJECTED),
    }
)
_INVALID_FIELD_MESSAGE = re.compile(r"(?:Invalid|Error parsing) '(\w+)'", re.IGNORECASE)
_RECEIPTS_BY_BOUNCE_TYPE: frozendict[str, tuple[ReceiptKind, BounceCause | None]] = frozendict(
    {
        "HardBounce": ("bounced", "invalid-address"),
        "BadEmailAddress": ("bounced", "invalid-address"),
        "Transient": ("delayed", None),
        "SoftBounce": ("bounced", "undeliverable"),
        "DnsError": ("bounced", "undeliverable"),
        "SMTPApiError": ("bounced", "undeliverable"),
        "Blocked": ("bounced", "policy"),
        "ManuallyDeactivated": ("bounced", "policy"),
        "DMARCPolicy": ("bounced", "policy"),
        "SpamNotification": ("bounced", "content-rejected"),
        "VirusNotification": ("bounced", "content-rejected"),
        "SpamComplaint": ("complained", None),
        "Unsubscribe": ("opted-out", None),
    }
)
_IGNORED_BOUNCE_TYPES = {"AutoResponder", "AddressChange", "ChallengeVerification", "OpenRelayTest", "Subscribe"}


class Postmark(MailChannel, HttpChannel):
    token: SecretStr
    stream: Label = "outbound"
    receipt_username: Label = "sendbook"
    receipt_password: SecretStr | None = None
    settles_in: Duration = timedelta(minutes=2)
    base_url: BaseUrl = "https://api.postmarkapp.com"

    max_encoded_bytes = 10 * 2**20

    @property
    @override
    def promises(self) -> Promises:
        return Promises(looks_up=True, confirms=bool(self.receipt_password), settles_in_ms=to_ms(self.settles_in))

    @override
    def check_content(self, content: Notification) -> None:
        super().check_content(content)
        if not (content.body or content.html):
            raise InvalidInput("body: Postmark needs a body or html.")
        if any(len(text.encode()) > _MAX_BODY_BYTES for text in (content.body, content.html) if text):
            raise InvalidInput("body: Postmark's limit is 5 MB each for body and html.")

    @override
    async def send_mail(self, message: Message, recipient: Mailbox) -> Outcome:
        fields = {
            "From": self.sender_mailbox.unicode_header,
            "To": recipient.unicode_header,
            "ReplyTo": self.reply_mailbox and self.reply_mailbox.unicode_header,
            "Subject": message.subject,
            "TextBody": message.body,
            "HtmlBody": message.html,
            "MessageStream": self.stream,
            "Metadata": {HANDOFF_KEY_TAG: message.handoff_key},
            "Headers": [
                {"Name": name, "Value": value} for name, value in self.extra_headers(message, recipient).items()
            ],
            "Attachments": [
                {
                    "Name": file.filename,
                    "Content": b64encode(file.content).decode(),
                    "ContentType": get_content_type(file),
                }
                for file in message.attachments
            ],
        }
        body = json.dumps({name: value for name, value in fields.items() if value}).encode()
        response = await self._call_api("POST", "/email", body)
        outcome = response if isinstance(response, Outcome) else _classify_response(response)
        return set_default_party(outcome, "channel")

    @override
    async def lookup(self, message: Message) -> Outcome | None:
        query = {
            "count": 1,
            "offset": 0,
            "messagestream": self.stream,
            f"metadata_{HANDOFF_KEY_TAG}": message.handoff_key,
        }
        response = await self._call_api("GET", f"/messages/outbound?{urlencode(query)}")
        if isinstance(response, Outcome):
            return response
        if not response.ok:
            return response.outcome()
        match response.json().get("Messages"):
            case []:
                return None
            # Check the metadata: a search that ignored its filter would return an unrelated message.
            case [{"Metadata": dict(metadata)} as result, *_] if metadata.get(HANDOFF_KEY_TAG) == message.handoff_key:
                return response.accepted(result.get("MessageID"))
        return Outcome.uncertain("unreadable-reply", "The search didn't show whether Postmark has the message.")

    @override
    async def read_receipts(self, request: ReceiptRequest) -> list[Receipt]:
        if not self.receipt_password:
            raise UnverifiedReceipt("receipts cannot be verified, because this channel has no receipt_password.")
        expected = b64encode(f"{self.receipt_username}:{self.receipt_password.get_secret_value()}".encode())
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        actual = credentials.strip().encode(errors="replace")
        if scheme.lower() != "basic" or not hmac.compare_digest(actual, expected):
            raise UnverifiedReceipt("the username or password is wrong.")
        return read_json_events(request.body, partial(parse_receipts, self.stream))

    async def _call_api(self, method: str, path: str, body: bytes | None = None) -> HttpResponse | Outcome:
        headers = {
            "x-postmark-server-token": self.token.get_secret_value(),
            "accept": "application/json",
            "content-type": "application/json",
        }
        return await self.request(method, self.base_url + path, headers=headers, body=body)


def _classify_response(response: HttpResponse) -> Outcome:
    response_json = response.json()
    error_code, error_message = response_json.get("ErrorCode"), str(response_json.get("Message", ""))
    if not (error_code and isinstance(error_code, int)):
        return response.accepted(response_json.get("MessageID")) if response.ok else response.outcome()
    code = f"postmark-{error_code}"
    if response.status >= 500 or response.status == 429:
        kind = _OUTCOME_KINDS_BY_ERROR[error_code] if error_code == _MAINTENANCE_ERROR else None
        return response.outcome(kind, code, error_message)
    if error_code == _INVALID_FIELD_ERROR and (field := _INVALID_FIELD_MESSAGE.match(error_message)):
        if field[1] == "To":
            return Outcome.invalid_address(code, error_message, blocks_address=False)
        if field[1] in ("From", "ReplyTo"):
            return Outcome.channel_fault(code, error_message)
    default_kind = OutcomeKind.UNCERTAIN if response.ok else None
    outcome = response.outcome(_OUTCOME_KINDS_BY_ERROR.get(error_code, default_kind), code, error_message)
    if error_code == _INACTIVE_RECIPIENT_ERROR:
        outcome.party = "recipient"
    return outcome


def parse_receipts(stream: str, event: dict[str, Any]) -> Iterator[Receipt]:
    """Yield the receipts of `event` for a channel that sends on `stream`."""
    record_type, reason, cause = event["RecordType"], event.get("Type") or event.get("SuppressionReason"), None
    diagnostic = str(event.get("Details") or "")
    to = event.get("Recipient") or event.get("Email")
    timestamp = event.get("DeliveredAt") or event.get("BouncedAt") or event.get("ChangedAt")
    event_id = f"{record_type}:{event.get('MessageID')}:{event.get('ID') or timestamp}"
    kind: ReceiptKind
    if record_type in ("Open", "Click") or reason in _IGNORED_BOUNCE_TYPES:
        return
    if record_type == "SubscriptionChange":
        if event["SuppressSending"] and reason != "ManualSuppression":
            return  # A hard bounce or a complaint has an event of its own.
        kind = "opted-out" if event["SuppressSending"] else "opted-in"
    elif record_type == "Delivery":
        kind = "delivered"
    else:
        kind, cause = _RECEIPTS_BY_BOUNCE_TYPE[{"Bounce": reason, "SpamComplaint": record_type}[record_type]]
    if kind in ("opted-out", "opted-in") and (event_stream := event.get("MessageStream") or stream) != stream:
        detail = (
            f"Not applied: a subscription change on stream {quote_value(str(event_stream))}, and this channel's stream "
            f"is {quote_value(stream)}. Point each stream's webhook at the channel that sends on it."
        )
        yield Receipt(kind="unreadable", to=to, code="other-stream", detail=clean_text(detail), event_id=event_id)
        return
    if kind == "opted-in":
        # A reactivation concerns the whole stream, whichever message it names.
        yield Receipt(kind=kind, to=to, occurred_at=parse_event_time(timestamp), event_id=event_id)
        return
    if cause == "invalid-address":
        cause = get_hard_bounce_cause(diagnostic)
    elif reason == "SoftBounce":
        cause = get_soft_bounce_cause(diagnostic)
    yield Receipt(
        kind=kind,
        id=(event.get("Metadata") or {}).get(HANDOFF_KEY_TAG),
        provider_id=event.get("MessageID") or None,
        to=to,
        cause=cause,
        code=clean_code(reason),
        detail=clean_text(diagnostic or event.get("Description")),
        occurred_at=parse_event_time(timestamp),
        event_id=event_id,
    )
