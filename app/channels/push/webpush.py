"""Web Push to browsers (RFC 8030), encrypted (RFC 8291) and signed with VAPID (RFC 8292)."""

import base64
import re
import time
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Literal, override

import http_ece  # type: ignore[import-untyped]
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from py_vapid import Vapid02  # type: ignore[import-untyped]
from pydantic import BaseModel, SecretStr, ValidationError, field_validator
from pydantic_core import to_json

from sendbook.channels.base import build_bad_address_outcome
from sendbook.channels.guard import GuardedChannel
from sendbook.channels.http import HttpResponse, Url, parse_url
from sendbook.channels.push.base import find_unsent_push_fields, get_ttl_seconds, get_web_push_topic
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind
from sendbook.ledger.domain.retry import Promises

MAX_PAYLOAD_BYTES = 3993
_MAX_LENGTH_HANDOFF_KEY = "0" * 40
_SECONDS_PER_HOUR = 3600
_KEY_MISMATCH = re.compile(r"mismatch|not correspond", re.IGNORECASE)


def _decode_base64url(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


class _SubscriptionKeys(BaseModel):
    p256dh: str
    auth: str


class _Subscription(BaseModel):
    endpoint: str
    keys: _SubscriptionKeys


def _parse_subscription(to: str | None) -> _Subscription:
    try:
        return _Subscription.model_validate_json(to or "")
    except ValidationError:
        message = "to: must be a push subscription in JSON, with endpoint, keys.p256dh and keys.auth."
        raise InvalidInput(message) from None


def _build_payload(content: Message | Notification, handoff_key: str) -> bytes:
    fields = {"id": handoff_key, "title": content.subject, "body": content.body, "data": content.data}
    return to_json({name: value for name, value in fields.items() if value is not None})


def _load_vapid(private_key: SecretStr) -> Vapid02:
    lines = [line.strip() for line in private_key.get_secret_value().splitlines() if "-----" not in line]
    try:
        vapid = Vapid02.from_string("".join(lines))
        if isinstance(getattr(vapid.private_key, "curve", None), ec.SECP256R1):
            # py_vapid's strict check rejects a contact URL with a path, which the RFC allows.
            return Vapid02(vapid.private_key, conf={"no-strict": True})
    except ValueError, TypeError, UnsupportedAlgorithm:
        pass
    raise ValueError("must be a P-256 private key, in PEM or as 32 bytes in base64url")


def _classify_error_response(response: HttpResponse) -> Outcome:
    """No response concerns the channel as a whole, because whoever subscribes chooses the server."""
    if response.status in (404, 410):
        return response.outcome(OutcomeKind.INVALID_ADDRESS)
    if response.status in (400, 401, 403) and _KEY_MISMATCH.search(response.text):
        detail = f"The subscription was made with another key than vapid_private_key. {response.text}"
        return Outcome.channel_fault(f"http-{response.status}", detail, party="recipient")
    outcome = response.outcome()
    if outcome.kind is OutcomeKind.RATE_LIMITED:
        outcome.party = "recipient"  # RFC 8030, 8.4: the limit applies to one subscription.
    return outcome


class WebPush(GuardedChannel):
    """`to` is the browser's subscription in JSON. The service worker gets JSON with id, title, body and data."""

    vapid_private_key: SecretStr
    contact: str
    urgency: Literal["very-low", "low", "normal", "high"] = "normal"
    medium: Medium | None = "push"

    @field_validator("vapid_private_key")
    @classmethod
    def _check_key(cls, private_key: SecretStr) -> SecretStr:
        _load_vapid(private_key)
        return private_key

    @field_validator("contact")
    @classmethod
    def _check_contact(cls, contact: str) -> str:
        if not contact.startswith(("mailto:", "https://")):
            raise ValueError("must start with mailto: or https://")
        return contact

    @property
    @override
    def promises(self) -> Promises:
        return Promises(collapses=True)

    @override
    def check_address(self, to: str | None) -> str:
        subscription = _parse_subscription(to)
        if "[" in self.check_url(subscription.endpoint).origin_ascii:
            raise InvalidInput("to: the endpoint needs a host name, since VAPID can't be signed for an IPv6 address.")
        try:
            ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), _decode_base64url(subscription.keys.p256dh))
            has_valid_keys = len(_decode_base64url(subscription.keys.auth)) == 16
        except ValueError:
            has_valid_keys = False
        if not has_valid_keys:
            raise InvalidInput("to: keys.p256dh must be a P-256 public key and keys.auth 16 bytes, both in base64url.")
        # Normalize the JSON, so that a suppression matches regardless of the caller's formatting.
        return subscription.model_dump_json()

    @override
    def check(self, to: str | None, notification: Notification) -> str:
        address = self.check_address(to)
        if not (notification.subject or notification.body) and notification.data is None:
            raise InvalidInput("body: a push message needs a subject, a body or data.")
        if (size := len(_build_payload(notification, _MAX_LENGTH_HANDOFF_KEY))) > MAX_PAYLOAD_BYTES:
            message = f"body: the payload takes {size:,} bytes, over Web Push's limit of {MAX_PAYLOAD_BYTES:,}."
            raise InvalidInput(message)
        return address

    @override
    def destination(self, to: str | None) -> str | None:
        """Return the push service's host and port. A subscription's own failures concern only its recipient."""
        try:
            url = parse_url(_parse_subscription(to).endpoint)
        except ValueError:
            return None
        return f"{url.host_str}:{url.port_or_known_default}"

    @override
    def get_unsent_fields(self, notification: Notification) -> dict[str, str]:
        return find_unsent_push_fields(notification)

    @override
    async def send(self, message: Message) -> Outcome:
        try:
            subscription = _parse_subscription(self.check_address(message.to))
        except InvalidInput as error:
            return build_bad_address_outcome(error)
        body = http_ece.encrypt(
            _build_payload(message, message.handoff_key),
            private_key=ec.generate_private_key(ec.SECP256R1()),
            dh=_decode_base64url(subscription.keys.p256dh),
            auth_secret=_decode_base64url(subscription.keys.auth),
        )
        hour = int(time.time()) // _SECONDS_PER_HOUR
        headers = {
            "authorization": self._get_authorization(Url(subscription.endpoint).origin_ascii, hour),
            "content-encoding": "aes128gcm",
            "content-type": "application/octet-stream",
            "topic": get_web_push_topic(message),
            "ttl": str(get_ttl_seconds(message)),
            "urgency": self.urgency,
        }
        response = await self.guarded_post(subscription.endpoint, headers, body)
        if isinstance(response, Outcome):
            return response
        if response.ok:
            # The Location header lets its holder withdraw the message, so it is not stored as the provider ID.
            return Outcome.accepted()
        return _classify_error_response(response)

    @cached_property
    def _get_authorization(self) -> Callable[[str, int], str]:
        """A function that returns the VAPID header, cached for each push service origin and hour."""
        vapid, contact = _load_vapid(self.vapid_private_key), self.contact

        @lru_cache(maxsize=64)
        def sign_token(origin: str, hour: int) -> str:
            claims = {"aud": origin, "sub": contact, "exp": (hour + 12) * _SECONDS_PER_HOUR}
            return str(vapid.sign(claims)["Authorization"])

        return sign_token
