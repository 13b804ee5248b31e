"""Push notifications through ntfy, which can be self-hosted."""

import base64
import re
from functools import cached_property
from typing import Annotated, Self, override

from pydantic import Field, SecretStr, model_validator
from pydantic_core import to_json

from sendbook.channels.base import build_bad_address_outcome, set_default_party
from sendbook.channels.http import BaseUrl, HttpChannel, HttpResponse
from sendbook.channels.unsent_fields import find_unsent_fields
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind
from sendbook.ledger.domain.retry import Promises

MAX_BODY_BYTES = 4095
_TOPIC = re.compile(r"[A-Za-z0-9_-]{1,64}")
_INVALID_TOPIC_MESSAGE = "must be an ntfy topic: up to 64 letters, digits, hyphens and underscores"
_INVALID_TOPIC_ERRORS = (40009, 40010)
_NO_SUBSCRIBER_ERROR = 50701
# Access is granted by topic, and the limits on the number of topics affect only new ones.
_SINGLE_TOPIC_ERRORS = (40301, 42904, 42911, _NO_SUBSCRIBER_ERROR)
# A server can count the messages to a UnifiedPush topic against its subscriber's rate limit.
_UNIFIED_PUSH_TOPIC = re.compile(r"up.{12}")


def _build_body(content: Message | Notification) -> bytes:
    """Return the body, or else the data, or else the subject. ntfy displays "triggered" for an empty body."""
    if content.body and content.body.strip():
        return content.body.encode()
    return (content.subject or "").strip().encode() if content.data is None else to_json(content.data)


def _get_lookup_tag(message: Message) -> str:
    return f"sb-{message.handoff_key}"


class Ntfy(HttpChannel):
    """Publishes to `topic`, or to the topic in `to` if that is unset. Each message is tagged for lookup."""

    base_url: BaseUrl
    topic: SecretStr | None = None
    token: SecretStr | None = None
    username: str | None = None
    password: SecretStr | None = None
    priority: Annotated[int, Field(ge=1, le=5)] = 3

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        if self.topic is not None and not _TOPIC.fullmatch(self.topic.get_secret_value()):
            raise ValueError(f"topic: {_INVALID_TOPIC_MESSAGE}")
        if (self.username is None) != (self.password is None) or (self.token and self.username):
            raise ValueError("set either a token, or a username with a password")
        return self

    @property
    @override
    def promises(self) -> Promises:
        return Promises(collapses=True, looks_up=True, settles_in_ms=2000)

    @property
    @override
    def uses_address(self) -> bool:
        return self.topic is None

    @override
    def check_address(self, to: str | None) -> str | None:
        if self.topic is None and not _TOPIC.fullmatch(to or ""):
            raise InvalidInput(f"to: {_INVALID_TOPIC_MESSAGE}.")
        return to

    @override
    def check(self, to: str | None, notification: Notification) -> str | None:
        self.check_address(to)
        if not (size := len(_build_body(notification))):
            raise InvalidInput("body: an ntfy message needs a subject, a body or data.")
        if size > MAX_BODY_BYTES:
            raise InvalidInput(f"body: takes {size:,} bytes, over ntfy's limit of {MAX_BODY_BYTES:,}.")
        return to

    @override
    def get_unsent_fields(self, notification: Notification) -> dict[str, str]:
        reason = "an ntfy message has only a subject and plain text"
        has_body = bool(notification.body and notification.body.strip())
        data_reason = "ntfy sends only one of body and data" if has_body else None
        return find_unsent_fields(notification, attachments=reason, html=reason, data=data_reason)

    @override
    async def send(self, message: Message) -> Outcome:
        try:
            self.check_address(message.to)
        except InvalidInput as error:
            return build_bad_address_outcome(error)
        headers = {
            "x-tags": _get_lookup_tag(message),
            "x-sequence-id": message.handoff_key,
            "x-priority": str(self.priority),
        }
        if message.subject:
            # Always encode, so that a subject that resembles an encoded word is displayed unchanged.
            headers["x-title"] = f"=?UTF-8?B?{base64.b64encode(message.subject.encode()).decode()}?="
        headers |= self._auth_headers
        response = await self.request("POST", self._get_topic_url(message), headers=headers, body=_build_body(message))
        outcome = response if isinstance(response, Outcome) else self._classify_response(response, message)
        return set_default_party(outcome, "channel")

    @override
    async def lookup(self, message: Message) -> Outcome | None:
        url = f"{self._get_topic_url(message)}/json?poll=1&since=all&tags={_get_lookup_tag(message)}"
        response = await self.request("GET", url, headers=self._auth_headers)
        if isinstance(response, Outcome):
            return response
        if response.ok and not response.broken and not response.body.strip():
            return None
        # The body has one JSON object per line, and the first match is sufficient.
        response.body = response.body.partition(b"\n")[0]
        published = response.json()
        if response.ok and isinstance(tags := published.get("tags"), list) and _get_lookup_tag(message) in tags:
            return response.accepted(published.get("id"))
        return response.outcome(OutcomeKind.UNCERTAIN)

    def _classify_response(self, response: HttpResponse, message: Message) -> Outcome:
        response_json = response.json()
        if response.ok:
            return response.accepted(response_json.get("id"))
        if not isinstance(code := response_json.get("code"), int):
            return response.outcome()
        kind = OutcomeKind.TRANSIENT if code == _NO_SUBSCRIBER_ERROR else None
        if code in _INVALID_TOPIC_ERRORS:
            kind = OutcomeKind.INVALID_ADDRESS if self.topic is None else OutcomeKind.CHANNEL_FAULT
        outcome = response.outcome(kind, f"ntfy-{code}", str(response_json.get("error", "")))
        is_subscriber_limit = response.status == 429 and _UNIFIED_PUSH_TOPIC.fullmatch(message.to or "")
        if self.topic is None and (code in _SINGLE_TOPIC_ERRORS or is_subscriber_limit):
            outcome.party = "recipient"
        return outcome

    def _get_topic_url(self, message: Message) -> str:
        return f"{self.base_url}/{message.to if self.topic is None else self.topic.get_secret_value()}"

    @cached_property
    def _auth_headers(self) -> dict[str, str]:
        if self.token:
            return {"authorization": f"Bearer {self.token.get_secret_value().strip()}"}
        if self.password is not None:
            credentials = f"{self.username}:{self.password.get_secret_value()}"
            return {"authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"}
        return {}
