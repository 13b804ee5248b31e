"""SMS through Twilio. It has no idempotency key or client reference, so the callback URL carries the handoff key."""

import math
import re
import time
from base64 import b64encode
from datetime import timedelta
from typing import Annotated, Self, override
from urllib.parse import urlencode

import phonenumbers
from pydantic import AfterValidator, Field, SecretStr, model_validator

from sendbook.channels.base import ReceiptRequest, UnverifiedReceipt, build_bad_address_outcome, set_default_party
from sendbook.channels.http import BaseUrl, HttpChannel, HttpResponse
from sendbook.channels.sms.twilio_callbacks import read_callback
from sendbook.channels.unsent_fields import find_unsent_fields
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Label, Notification
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind, Party
from sendbook.ledger.domain.receipt import Receipt
from sendbook.ledger.domain.retry import Promises
from sendbook.ledger.domain.times import Duration, to_ms

MAX_BODY_CHARS = 1600
_MAX_VALIDITY = timedelta(hours=10)
# The phonenumbers parser would also extract a number from a sentence, and convert letters to digits.
_PHONE_NUMBER = re.compile(r"\(?\+?[\d\s()./\u2010-\u2015-]{3,40}")
_BIDI_MARKS = re.compile("[\u200e\u200f\u202a-\u202e]")  # Address books put them around a copied number.
_OUTCOME_KINDS_BY_ERROR = frozendict(
    {
        **dict.fromkeys((21211, 21614, 21635), OutcomeKind.INVALID_ADDRESS),
        21610: OutcomeKind.OPTED_OUT,
        **dict.fromkeys((21408, 21612), OutcomeKind.UNDELIVERABLE),
        **dict.fromkeys((21602, 21617), OutcomeKind.CONTENT_REJECTED),
        **dict.fromkeys((14107, 20429, 21611), OutcomeKind.RATE_LIMITED),
        **dict.fromkeys((20003, 20404, 21212, 21603, 21606, 21608, 21609, 21659, 21660), OutcomeKind.CHANNEL_FAULT),
        **dict.fromkeys(range(21701, 21706), OutcomeKind.CHANNEL_FAULT),  # The Messaging Service can't send.
    }
)
_PARTIES_BY_ERROR: frozendict[int, Party] = frozendict(
    {
        14107: "recipient",  # Too many messages between the same two numbers.
        # The account or sender has no route to this number. The number may be valid, and other routes still work.
        21408: "message",
        21612: "message",
    }
)


def _check_region(region: str) -> str:
    if region.upper() not in phonenumbers.SUPPORTED_REGIONS:
        raise ValueError('must be a country code such as "US" or "GB"')
    return region.upper()


class Twilio(HttpChannel):
    receipt_status = 204

    account_sid: Annotated[str, Field(pattern=r"^AC[0-9a-fA-F]{32}$")]
    auth_token: SecretStr
    sender: Label | None = None
    messaging_service_sid: Label | None = None
    default_region: Annotated[str, AfterValidator(_check_region)] | None = None
    validity: Annotated[Duration, Field(ge=timedelta(seconds=1), le=_MAX_VALIDITY)] = _MAX_VALIDITY
    receipt_url: BaseUrl | None = None
    shared_keys: dict[str, SecretStr] = Field(default_factory=dict)
    settles_in: Duration = timedelta(minutes=2)
    base_url: BaseUrl = "https://api.twilio.com"
    medium: Medium | None = "sms"

    @model_validator(mode="after")
    def _validate_sender(self) -> Self:
        if not (self.sender or self.messaging_service_sid):
            raise ValueError("sender: is required, unless messaging_service_sid is given")
        return self

    @property
    @override
    def promises(self) -> Promises:
        lookup_delay_ms = to_ms(self.settles_in) if self.receipt_url else 0
        return Promises(confirms=bool(self.receipt_url), settles_in_ms=lookup_delay_ms)

    @override
    def check_address(self, to: str | None) -> str:
        if not to:
            raise InvalidInput("to: an SMS needs a phone number.")
        text = _BIDI_MARKS.sub("", to)
        try:
            number = phonenumbers.parse(text, self.default_region) if _PHONE_NUMBER.fullmatch(text) else None
        except phonenumbers.NumberParseException:
            number = None
        # Validate only the length, because new number ranges open long before an installed library lists them.
        if number and phonenumbers.is_possible_number_with_reason(number) == phonenumbers.ValidationResult.IS_POSSIBLE:
            return phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.E164)
        has_region = self.default_region or "+" in text
        hint = "" if has_region else " Start with + and the country code, or set default_region."
        raise InvalidInput(f"to: {quote_value(to)} is not a phone number.{hint}")

    @override
    def check(self, to: str | None, notification: Notification) -> str:
        number = self.check_address(to)
        text = notification.body or notification.subject
        if not text:
            raise InvalidInput("body: an SMS needs a body or a subject.")
        if len(text) > MAX_BODY_CHARS:
            raise InvalidInput(f"body: has {len(text)} characters, and Twilio's limit is {MAX_BODY_CHARS}.")
        return number

    @override
    def get_unsent_fields(self, notification: Notification) -> dict[str, str]:
        reason = "an SMS has only plain text"
        return find_unsent_fields(notification, attachments=reason, html=reason, data=reason)

    @override
    async def send(self, message: Message) -> Outcome:
        try:
            number = self.check_address(message.to)
        except InvalidInput as error:
            return build_bad_address_outcome(error)
        form = {
            "To": number,
            "From": self.sender,
            "MessagingServiceSid": self.messaging_service_sid,
            "Body": message.body or message.subject,
            "ValidityPeriod": self._get_validity_seconds(message),
            "StatusCallback": self.receipt_url and f"{self.receipt_url}?id={message.handoff_key}",
        }
        credentials = b64encode(f"{self.account_sid}:{self.auth_token.get_secret_value()}".encode()).decode()
        response = await self.request(
            "POST",
            f"{self.base_url}/2010-04-01/Accounts/{self.account_sid}/Messages.json",
            headers={"authorization": f"Basic {credentials}", "content-type": "application/x-www-form-urlencoded"},
            body=urlencode({name: value for name, value in form.items() if value}).encode(),
        )
        outcome = response if isinstance(response, Outcome) else _classify_response(response)
        return set_default_party(outcome, "channel")

    @override
    async def read_receipts(self, request: ReceiptRequest) -> list[Receipt]:
        if not self.receipt_url:
            raise UnverifiedReceipt("receipts cannot be verified, because this channel has no receipt_url.")
        return read_callback(request, self.receipt_url, self.auth_token, self.shared_keys)

    def _get_validity_seconds(self, message: Message) -> int:
        """Return how long Twilio may queue `message`: at most `validity`, and not past its expiry."""
        remaining_seconds = message.expires_at_ms / 1000 - time.time() if message.expires_at_ms else math.inf
        return max(1, int(min(remaining_seconds, self.validity.total_seconds())))


def _classify_response(response: HttpResponse) -> Outcome:
    response_json = response.json()
    if response.ok:
        return response.accepted(response_json.get("sid"))
    error_code = response_json.get("code")
    if not isinstance(error_code, int):
        return response.outcome()
    kind = _OUTCOME_KINDS_BY_ERROR.get(error_code) if response.status < 500 else None
    outcome = response.outcome(kind, f"twilio-{error_code}", str(response_json.get("message", "")))
    outcome.party = _PARTIES_BY_ERROR.get(error_code) if kind else None
    # After a STOP, Twilio rejects every message to the number.
    outcome.all_categories = kind is OutcomeKind.OPTED_OUT
    return outcome
