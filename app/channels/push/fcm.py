"""Firebase Cloud Messaging, through its HTTP v1 API."""

import re
import time
from functools import cached_property
from typing import Any, Literal, override

from pydantic_core import to_json

from sendbook.channels.base import build_bad_address_outcome, set_default_party
from sendbook.channels.http import REQUEST_TIMEOUT_FRACTION, BaseUrl, HttpChannel, HttpResponse
from sendbook.channels.push.base import find_unsent_push_fields, get_ttl_seconds, get_web_push_topic
from sendbook.channels.push.google_token import GoogleTokenProvider, ServiceAccount
from sendbook.channels.redaction import REDACTED
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind
from sendbook.ledger.domain.retry import Promises

_OAUTH_SCOPE = "https://www.googleapis.com/auth/firebase.messaging"
_TOKEN_TIMEOUT_FRACTION = 0.4
_QUOTA_RETRY_AFTER_SECONDS = 60
_INVALID_DATA_MESSAGE = "data: FCM accepts only an object with named fields."
_ADDRESS = re.compile(r"topic:(?P<topic>[\w.~%-]+)|fid:(?P<fid>[\w-]+)|(?!topic:|fid:)(?P<token>[\w:.-]+)", re.ASCII)
_RECIPIENT_QUOTA = re.compile(r"device|topic", re.IGNORECASE)
_PLATFORM_AUTH_ERRORS = ("THIRD_PARTY_AUTH_ERROR", "APNS_AUTH_ERROR")
_OUTCOME_KINDS_BY_ERROR = frozendict(
    {
        "UNREGISTERED": OutcomeKind.INVALID_ADDRESS,
        "INVALID_ARGUMENT": OutcomeKind.CONTENT_REJECTED,
        "SENDER_ID_MISMATCH": OutcomeKind.CHANNEL_FAULT,
        **dict.fromkeys(_PLATFORM_AUTH_ERRORS, OutcomeKind.CHANNEL_FAULT),
        "QUOTA_EXCEEDED": OutcomeKind.RATE_LIMITED,
        "UNAVAILABLE": OutcomeKind.TRANSIENT,
        "INTERNAL": OutcomeKind.UNCERTAIN,
    }
)


def _parse_target(to: str | None) -> dict[str, str]:
    if not (address := _ADDRESS.fullmatch(to or "")):
        raise InvalidInput('to: must be a registration token, "fid:" and an installation ID, or "topic:" and a name.')
    return {kind: value for kind, value in address.groupdict().items() if value}


def _build_notification(content: Message | Notification) -> dict[str, str]:
    return {name: text for name, text in (("title", content.subject), ("body", content.body)) if text}


def _encode_data(content: Message | Notification) -> dict[str, str]:
    """Return `content.data` with non-string values encoded as JSON, because FCM accepts only strings."""
    items = (content.data or {}).items()
    return {name: value if isinstance(value, str) else to_json(value).decode() for name, value in items}


def _filter_objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _classify_error_response(response: HttpResponse) -> Outcome:
    error = next(iter(_filter_objects([response.json().get("error")])), {})
    details, text = _filter_objects(error.get("details")), str(error.get("message", ""))
    codes = [str(detail.get("errorCode")) for detail in details if str(detail.get("@type")).endswith("FcmError")]
    code = next((code for code in codes if code in _OUTCOME_KINDS_BY_ERROR), None)
    outcome = response.outcome(_OUTCOME_KINDS_BY_ERROR[code] if code else None, code, text)
    # An invalid payload and an invalid token share one code. The text may quote the payload, so match only its start.
    violations = [violation for detail in details for violation in _filter_objects(detail.get("fieldViolations"))]
    has_token_violation = any(violation.get("field") in ("message.token", "message.fid") for violation in violations)
    if response.status == 400 and (has_token_violation or text.startswith("The registration token is not a valid")):
        outcome.kind = OutcomeKind.INVALID_ADDRESS
    if outcome.kind is OutcomeKind.RATE_LIMITED:
        outcome.retry_after = outcome.retry_after or _QUOTA_RETRY_AFTER_SECONDS
        quotas = [violation for detail in details for violation in _filter_objects(detail.get("violations"))]
        if _RECIPIENT_QUOTA.search(" ".join([text, *map(str, quotas)])):
            outcome.party = "recipient"
    if code in _PLATFORM_AUTH_ERRORS:
        outcome.breaker_key = code  # Only Apple devices or browsers are affected, so this must not hold Android's.
    if code == "SENDER_ID_MISMATCH":
        # Tokens of a former project stay in users' databases, and must not hold the tokens of the current one.
        outcome.party = "recipient"
        outcome.detail = f"The token belongs to another Firebase project than service_account. {text}"
    return outcome


class Fcm(HttpChannel):
    """Displays `subject` and `body` on a device, and passes `data` to the app."""

    service_account: ServiceAccount
    android_priority: Literal["normal", "high"] | None = None
    base_url: BaseUrl = "https://fcm.googleapis.com"
    medium: Medium | None = "push"

    @property
    @override
    def promises(self) -> Promises:
        return Promises(collapses=True)

    @override
    def check_address(self, to: str | None) -> str | None:
        _parse_target(to)
        return to

    @override
    def check(self, to: str | None, notification: Notification) -> str | None:
        max_bytes = 2048 if "topic" in _parse_target(to) else 4096
        if not isinstance(notification.data, dict | None):
            raise InvalidInput(_INVALID_DATA_MESSAGE)
        parts = [*_build_notification(notification).items(), *_encode_data(notification).items()]
        if not parts:
            raise InvalidInput("body: a push message needs a subject, a body or data.")
        if (size := sum(len((name + value).encode()) for name, value in parts)) > max_bytes:
            raise InvalidInput(f"body: subject, body and data take {size:,} bytes, over FCM's limit of {max_bytes:,}.")
        return to

    @override
    def get_unsent_fields(self, notification: Notification) -> dict[str, str]:
        return find_unsent_push_fields(notification)

    @override
    async def send(self, message: Message) -> Outcome:
        return set_default_party(await self._send_message(message), "channel")

    async def _send_message(self, message: Message) -> Outcome:
        try:
            self.check_address(message.to)
        except InvalidInput as error:
            return build_bad_address_outcome(error)
        if not isinstance(message.data, dict | None):
            return Outcome.content_rejected("bad-data", _INVALID_DATA_MESSAGE)
        deadline = time.monotonic() + self.timeout.total_seconds() * REQUEST_TIMEOUT_FRACTION
        body = to_json({"message": self._build_payload(message)})
        token = await self._token_provider.get_token()
        if isinstance(token, Outcome):
            return token
        url = f"{self.base_url}/v1/projects/{self.service_account.project_id}/messages:send"
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        response = await self.client.request("POST", url, headers, body, max(deadline - time.monotonic(), 0.001))
        if isinstance(response, Outcome):
            return response
        if response.ok:
            return response.accepted(response.json().get("name"))
        outcome = _classify_error_response(response)
        if outcome.code == "http-401":
            self._token_provider.invalidate_token(token)
        # The access token is not a setting, so the worker does not redact it.
        outcome.detail = outcome.detail and outcome.detail.replace(token, REDACTED)
        return outcome

    @override
    async def close(self) -> None:
        vars(self).pop("_token_provider", None)
        await super().close()

    @cached_property
    def _token_provider(self) -> GoogleTokenProvider:
        timeout_seconds = self.timeout.total_seconds() * _TOKEN_TIMEOUT_FRACTION
        return GoogleTokenProvider(self.service_account, _OAUTH_SCOPE, self.client, timeout_seconds)

    def _build_payload(self, message: Message) -> dict[str, Any]:
        key, ttl_seconds = message.handoff_key, get_ttl_seconds(message)
        android: dict[str, Any] = {"ttl": f"{ttl_seconds}s"}
        expires_at_seconds = int(time.time()) + ttl_seconds
        apns: dict[str, Any] = {"headers": {"apns-collapse-id": key, "apns-expiration": str(expires_at_seconds)}}
        webpush: dict[str, Any] = {"headers": {"Topic": get_web_push_topic(message), "TTL": str(ttl_seconds)}}
        payload: dict[str, Any] = {**_parse_target(message.to), "android": android, "apns": apns, "webpush": webpush}
        if self.android_priority:
            android["priority"] = self.android_priority
        if data := _encode_data(message):
            payload["data"] = data
        if notification := _build_notification(message):
            payload["notification"] = notification
            # Android stores only four collapse keys for an offline device. A notification message is always
            # collapsible, but on a data message the key would reduce a queue of 100 messages to 4.
            android |= {"collapse_key": key, "notification": {"tag": key}}
            webpush["notification"] = {"tag": key}
        else:
            # iOS wakes an app for a data message only in this form.
            apns["headers"] |= {"apns-push-type": "background", "apns-priority": "5"}
            apns["payload"] = {"aps": {"content-available": 1}}
        return payload
