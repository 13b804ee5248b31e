"""Email through Amazon SES, whose delivery events arrive through SNS."""

import json
import re
from base64 import b64encode
from collections.abc import Iterator
from datetime import timedelta
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple, Self, override

from pydantic import Field, SecretStr, model_validator

from sendbook.channels.base import ReceiptRequest, set_default_party
from sendbook.channels.email.addresses import Mailbox
from sendbook.channels.email.aws_signature import AwsCredentials, build_signed_headers
from sendbook.channels.email.base import MailChannel
from sendbook.channels.email.mime import build_mail
from sendbook.channels.email.sns_verifier import SnsVerifier
from sendbook.channels.http import BaseUrl, HttpChannel, HttpResponse
from sendbook.channels.provider_events import (
    HANDOFF_KEY_TAG,
    INCONCLUSIVE_BOUNCE_CODE,
    get_ses_bounce_cause,
    is_inconclusive_bounce,
    parse_event_time,
    read_json_events,
)
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind, clean_code, clean_text
from sendbook.ledger.domain.receipt import BounceCause, Receipt, ReceiptKind
from sendbook.ledger.domain.retry import Promises
from sendbook.ledger.domain.times import Duration, to_ms

_QUOTA_RETRY_AFTER_SECONDS = 3600
_CONFIGURATION_ERROR = re.compile(r"not verified|authority to send|configuration set", re.IGNORECASE)
_OUTCOME_KINDS_BY_ERROR = frozendict(
    {
        "TooManyRequestsException": OutcomeKind.RATE_LIMITED,
        "ThrottlingException": OutcomeKind.RATE_LIMITED,
        "LimitExceededException": OutcomeKind.RATE_LIMITED,
        "MessageRejected": OutcomeKind.CONTENT_REJECTED,
        "BadRequestException": OutcomeKind.CONTENT_REJECTED,
    }
)


class _EventType(NamedTuple):
    receipt_kind: ReceiptKind
    details_field: str
    fixed_cause: BounceCause | None = None


_EVENT_TYPES = frozendict(
    {
        "Send": _EventType("accepted", "send"),
        "Delivery": _EventType("delivered", "delivery"),
        "DeliveryDelay": _EventType("delayed", "deliveryDelay"),
        "Bounce": _EventType("bounced", "bounce"),
        "Complaint": _EventType("complained", "complaint"),
        "Reject": _EventType("bounced", "reject", "content-rejected"),
        "Rendering Failure": _EventType("bounced", "failure", "content-rejected"),
    }
)
_IGNORED_EVENTS = {"Open", "Click", "Subscription", "AmazonSnsSubscriptionSucceeded"}
_IGNORED_FEEDBACK_TYPES = {"not-spam", "auth-failure"}


class Ses(MailChannel, HttpChannel):
    region: Annotated[str, Field(pattern=r"^[a-z]+(-[a-z]+)+-[0-9]+$")]
    access_key_id: SecretStr
    secret_access_key: SecretStr
    session_token: SecretStr | None = None
    configuration_set: str | None = None
    topic_arns: tuple[str, ...] = ()
    settles_in: Duration = timedelta(minutes=2)
    base_url: BaseUrl | None = None
    sns_url: BaseUrl | None = None

    max_encoded_bytes = 40 * 2**20

    @model_validator(mode="after")
    def _validate_topic_arns(self) -> Self:
        if not all(re.fullmatch(rf"arn:[a-z-]+:sns:{self.region}:[0-9]{{12}}:[\w-]+", arn) for arn in self.topic_arns):
            raise ValueError(f"topic_arns: each must be the ARN of an SNS topic in {self.region}")
        return self

    @property
    @override
    def promises(self) -> Promises:
        return Promises(confirms=bool(self.topic_arns), settles_in_ms=to_ms(self.settles_in) if self.topic_arns else 0)

    @override
    def check_recipient(self, recipient: Mailbox) -> None:
        if not recipient.local.isascii():
            address = quote_value(recipient.address)
            raise InvalidInput(f"to: SES can't send to {address}: it accepts only ASCII before the @.")

    @override
    async def send_mail(self, message: Message, recipient: Mailbox) -> Outcome:
        fields: dict[str, object] = {
            "Destination": {"ToAddresses": [recipient.address]},
            "Content": {"Raw": {"Data": b64encode(await build_mail(self, message, recipient)).decode()}},
            "EmailTags": [{"Name": HANDOFF_KEY_TAG, "Value": message.handoff_key}],
        }
        if self.configuration_set:
            fields["ConfigurationSetName"] = self.configuration_set
        url = f"{self.base_url or self._get_aws_url('email')}/v2/email/outbound-emails"
        body = json.dumps(fields).encode()
        credentials = AwsCredentials(
            self.access_key_id.get_secret_value(),
            self.secret_access_key.get_secret_value(),
            self.session_token.get_secret_value() if self.session_token else None,
        )
        headers = build_signed_headers(credentials, self.region, "ses", url, body)
        response = await self.request("POST", url, headers=headers, body=body)
        outcome = response if isinstance(response, Outcome) else _classify_response(response)
        return set_default_party(outcome, "channel")

    @override
    async def read_receipts(self, request: ReceiptRequest) -> list[Receipt]:
        notification = await self._sns_verifier.read_notification(request.body)
        # SES validates a new topic by publishing a plain sentence, which is not an event.
        if notification is None or notification.message.startswith("Successfully validated"):
            return []
        return read_json_events(notification.message, partial(parse_receipts, notification.id))

    @cached_property
    def _sns_verifier(self) -> SnsVerifier:
        aws_url = self._get_aws_url("sns")
        return SnsVerifier(self, self.topic_arns, aws_url, self.sns_url or aws_url)

    def _get_aws_url(self, service: str) -> str:
        return f"https://{service}.{self.region}.amazonaws.com{'.cn' if self.region.startswith('cn-') else ''}"


def _classify_response(response: HttpResponse) -> Outcome:
    response_json = response.json()
    if response.ok:
        return response.accepted(response_json.get("MessageId"))
    body_error_type = response_json.get("__type") or response_json.get("code")
    error_type = str(response.header("x-amzn-errortype") or body_error_type or "")
    error_name = error_type.partition(":")[0].rpartition("#")[2]
    error_message = str(response_json.get("message") or response_json.get("Message") or "")
    if not error_name.isalpha() or response.status >= 500:
        return response.outcome(detail=error_message)
    # Unlisted errors concern the account, the credentials or the sender, although most have status 400.
    kind, code = _OUTCOME_KINDS_BY_ERROR.get(error_name, OutcomeKind.CHANNEL_FAULT), f"ses-{error_name}"
    is_quota_error = kind is OutcomeKind.RATE_LIMITED and "quota" in error_message.lower()
    if error_name == "LimitExceededException" or is_quota_error:
        return Outcome.rate_limited(code, error_message, retry_after=_QUOTA_RETRY_AFTER_SECONDS)
    if kind is OutcomeKind.CONTENT_REJECTED and _CONFIGURATION_ERROR.search(error_message):
        kind = OutcomeKind.CHANNEL_FAULT
    return response.outcome(kind, code, error_message)


def parse_receipts(sns_id: str, event: dict[str, Any]) -> Iterator[Receipt]:
    name = event.get("eventType") or event["notificationType"]
    if name in _IGNORED_EVENTS:
        return
    (kind, field, cause), mail = _EVENT_TYPES[name], event["mail"]
    details = event.get(field) or {}
    if details.get("complaintFeedbackType") in _IGNORED_FEEDBACK_TYPES:
        return
    recipient = (details.get("bouncedRecipients") or details.get("delayedRecipients") or [{}])[0]
    diagnostic = recipient.get("diagnosticCode") or details.get("smtpResponse") or details.get("reason") or ""
    code = recipient.get("status") or details.get("bounceSubType") or details.get("complaintFeedbackType")
    if name == "Bounce":
        bounce_type, subtype = details["bounceType"], details.get("bounceSubType")
        diagnostic_with_status = f"{diagnostic} {recipient.get('status') or ''}"
        if recipient.get("action") != "failed" and is_inconclusive_bounce(bounce_type, subtype, diagnostic_with_status):
            kind, code = "accepted", INCONCLUSIVE_BOUNCE_CODE
        else:
            cause = get_ses_bounce_cause(bounce_type, subtype, diagnostic_with_status)
    yield Receipt(
        kind=kind,
        id=(mail.get("tags") or {}).get(HANDOFF_KEY_TAG, [None])[0],
        provider_id=mail["messageId"],
        to=recipient.get("emailAddress") or next(iter(mail.get("destination") or ()), None),
        cause=cause,
        code=clean_code(code),
        detail=clean_text(diagnostic),
        occurred_at=parse_event_time(details.get("timestamp") or mail.get("timestamp")),
        event_id=f"{sns_id}:{mail['messageId']}:{kind}",
    )
