"""Verify the topic and the signature of messages that Amazon SNS posts."""

import json
import re
from base64 import b64decode
from typing import Any, NamedTuple
from urllib.parse import urlencode

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey
from cryptography.hazmat.primitives.hashes import SHA1, SHA256

from sendbook.channels.base import UnverifiedReceipt
from sendbook.channels.http import HttpChannel
from sendbook.ledger.domain.errors import SendbookError
from sendbook.ledger.domain.outcome import Outcome

_SIGNED_FIELDS = ("Message", "MessageId", "Subject", "SubscribeURL", "Timestamp", "Token", "TopicArn", "Type")
_HASHES_BY_VERSION = frozendict({"1": SHA1(), "2": SHA256()})
_MAX_CACHED_CERTIFICATES = 32


class SnsUnreachable(SendbookError):
    """Verification could not be completed. Respond with a 5xx, so that SNS redelivers the message."""

    retryable = True


class SnsNotification(NamedTuple):
    id: str
    message: str


class SnsVerifier:
    """A certificate's URL must have `certificate_origin`, but every request goes to `sns_url`."""

    def __init__(
        self, channel: HttpChannel, topic_arns: tuple[str, ...], certificate_origin: str, sns_url: str
    ) -> None:
        self._channel = channel
        self._topic_arns = topic_arns
        self._certificate_origin = certificate_origin
        self._sns_url = sns_url
        self._keys_by_path: dict[str, RSAPublicKey] = {}

    async def read_notification(self, body: bytes) -> SnsNotification | None:
        """Verify `body` and return its notification. Confirm a subscription request, and return None for it."""
        envelope = _parse_envelope(body)
        # Any AWS customer can have SNS sign a message, so the signature alone does not authenticate the sender.
        if envelope.get("TopicArn") not in self._topic_arns:
            raise UnverifiedReceipt("the topic is not one of this channel's topic_arns.")
        await self._verify_signature(envelope)
        if envelope.get("Type") == "Notification":
            return SnsNotification(envelope.get("MessageId", ""), envelope.get("Message", ""))
        if envelope.get("Type") == "SubscriptionConfirmation":
            query = {"Action": "ConfirmSubscription", "TopicArn": envelope["TopicArn"], "Token": envelope.get("Token")}
            await self._fetch_from_sns(f"/?{urlencode(query)}", "confirm the subscription")
        return None

    async def _verify_signature(self, envelope: dict[str, str]) -> None:
        algorithm = _HASHES_BY_VERSION.get(envelope.get("SignatureVersion", ""))
        url_pattern = rf"{re.escape(self._certificate_origin)}(/[A-Za-z0-9-]{{1,100}}\.pem)"
        url_match = re.fullmatch(url_pattern, envelope.get("SigningCertURL", ""))
        if not (algorithm and url_match):
            raise UnverifiedReceipt("SignatureVersion is unsupported, or SigningCertURL is not SNS in this region.")
        key = self._keys_by_path.get(url_match[1]) or await self._fetch_key(url_match[1])
        signed_text = "".join(f"{name}\n{envelope[name]}\n" for name in _SIGNED_FIELDS if name in envelope)
        try:
            key.verify(b64decode(envelope.get("Signature", "")), signed_text.encode(), PKCS1v15(), algorithm)
        except InvalidSignature, ValueError:
            raise UnverifiedReceipt("the signature doesn't match.") from None

    async def _fetch_key(self, path: str) -> RSAPublicKey:
        try:
            pem = await self._fetch_from_sns(path, "provide its certificate")
            key = x509.load_pem_x509_certificate(pem).public_key()
        except ValueError:
            raise SnsUnreachable("SNS returned a malformed certificate.") from None
        if not isinstance(key, RSAPublicKey):
            raise UnverifiedReceipt("the certificate holds no RSA key.")
        if len(self._keys_by_path) >= _MAX_CACHED_CERTIFICATES:
            self._keys_by_path.clear()
        self._keys_by_path[path] = key
        return key

    async def _fetch_from_sns(self, path: str, purpose: str) -> bytes:
        response = await self._channel.request("GET", self._sns_url + path)
        if isinstance(response, Outcome) or response.status >= 500 or response.status == 429:
            raise SnsUnreachable(f"SNS could not be reached to {purpose}.")
        if not response.ok:
            raise UnverifiedReceipt(f"SNS refused to {purpose} (HTTP {response.status}).")
        return response.body


def _parse_envelope(body: bytes) -> dict[str, str]:
    try:
        parsed: dict[str, Any] = json.loads(body)
        return {name: value for name, value in parsed.items() if isinstance(value, str)}
    except ValueError, RecursionError, AttributeError:
        raise UnverifiedReceipt("the body is not an SNS message.") from None
