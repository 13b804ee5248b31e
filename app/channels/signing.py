"""Standard Webhooks signatures (version 1), which Svix and Resend use too."""

import base64
import binascii
import hmac
import time
from collections.abc import Iterable, Mapping
from typing import Annotated

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC
from pydantic import AfterValidator, SecretStr

from sendbook.channels.base import UnverifiedReceipt

MAX_CLOCK_SKEW_SECONDS = 300


def _decode_secret(secret: SecretStr) -> bytes:
    encoded = secret.get_secret_value().strip().removeprefix("whsec_").rstrip("=")
    try:
        if key := base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True):
            return key
    except ValueError:
        pass
    raise ValueError('must be "whsec_" and then base64. Generate one with: echo "whsec_$(openssl rand -base64 32)"')


def _check_secret(secret: SecretStr) -> SecretStr:
    _decode_secret(secret)
    return secret


SigningSecret = Annotated[SecretStr, AfterValidator(_check_secret)]
"""A setting that holds a "whsec_" secret."""


class Signer:
    """Signs with every secret, so that a receiver can rotate secrets without downtime."""

    __slots__ = ("_keyed_macs",)

    def __init__(self, secrets: Iterable[SecretStr]) -> None:
        self._keyed_macs = [HMAC(_decode_secret(secret), SHA256()) for secret in secrets]

    def compute_signature(self, id: str, timestamp: str, body: bytes) -> str:
        """Return the value of the signature header."""
        signed_content = f"{id}.{timestamp}.".encode() + body
        header = b""
        for keyed_mac in self._keyed_macs:
            mac = keyed_mac.copy()
            mac.update(signed_content)
            header += b" v1," + binascii.b2a_base64(mac.finalize(), newline=False)
        return header[1:].decode()


def verify_signature(secret: SecretStr, headers: Mapping[str, str], body: bytes, *, prefix: str = "webhook") -> str:
    """Return the request's ID, or raise UnverifiedReceipt. Header names are lower case and start with `prefix`."""
    id, timestamp, signatures = (headers.get(f"{prefix}-{name}", "") for name in ("id", "timestamp", "signature"))
    is_ascii = (id + timestamp + signatures).isascii()
    if not (id and signatures and is_ascii and timestamp.isdigit() and len(timestamp) <= 12):
        raise UnverifiedReceipt(f"header {prefix}-id, {prefix}-timestamp or {prefix}-signature is missing or invalid.")
    expected = Signer([secret]).compute_signature(id, timestamp, body)
    if not any(hmac.compare_digest(expected, signature) for signature in signatures.split()):
        raise UnverifiedReceipt("the signature doesn't match.")
    if abs(time.time() - int(timestamp)) > MAX_CLOCK_SKEW_SECONDS:
        raise UnverifiedReceipt(f"{prefix}-timestamp is over {MAX_CLOCK_SKEW_SECONDS} s from this server's clock.")
    return id
