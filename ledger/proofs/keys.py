"""Ed25519 keys in the text format of golang.org/x/mod/sumdb/note, for compatibility with its tools and witnesses."""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Self, override

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from sendbook.ledger.domain.errors import InvalidInput, quote_value

KEY_ID_BYTES = 4
_ED25519_ALGORITHM_ID = b"\x01"
_KEY_BYTES = 32
_PRIVATE_KEY_PREFIX = "PRIVATE+KEY+"


def to_base64(raw: bytes) -> str:
    return b64encode(raw).decode()


def from_base64(text: str) -> bytes | None:
    """Return the decoded bytes, or None unless `text` is their canonical base64 encoding."""
    try:
        raw = b64decode(text, validate=True)
    except ValueError:
        return None
    return raw if to_base64(raw) == text else None


def is_key_name(name: str) -> bool:
    return bool(name) and name.isprintable() and " " not in name and "+" not in name


@dataclass(frozen=True)
class VerifierKey:
    """A public key. `str()` returns the line to publish."""

    name: str
    public_bytes: bytes

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.strip().startswith(_PRIVATE_KEY_PREFIX):
            raise InvalidInput("this is the private signing key. Keep it secret, and give its public key here.")
        name, key_id, public_bytes = _parse_key(text.strip(), "public key")
        key = cls(name, public_bytes)
        _check_key_id(key, key_id, "public key")
        return key

    @property
    def id(self) -> bytes:
        return sha256(self.name.encode() + b"\n" + _ED25519_ALGORITHM_ID + self.public_bytes).digest()[:KEY_ID_BYTES]

    def verify_signature(self, message: bytes, signature: bytes) -> bool:
        try:
            Ed25519PublicKey.from_public_bytes(self.public_bytes).verify(signature, message)
        except InvalidSignature:
            return False
        return True

    @override
    def __str__(self) -> str:
        return _format_key(self, self.public_bytes)


@dataclass(frozen=True)
class SignerKey:
    """A private key. Only `serialize_private_key` exposes the secret."""

    name: str
    _private_key: Ed25519PrivateKey = field(repr=False)

    @classmethod
    def generate_key(cls, name: str) -> Self:
        if not is_key_name(name):
            raise InvalidInput(
                f"{quote_value(name)} can't name a key. Use no spaces and no +, as in example.com/sendbook."
            )
        return cls(name, Ed25519PrivateKey.generate())

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.strip().startswith(_PRIVATE_KEY_PREFIX):
            raise InvalidInput(
                f"this is not a signing key, which starts with {_PRIVATE_KEY_PREFIX}. A public key can't sign."
            )
        name, key_id, seed = _parse_key(text.strip().removeprefix(_PRIVATE_KEY_PREFIX), "signing key")
        key = cls(name, Ed25519PrivateKey.from_private_bytes(seed))
        _check_key_id(key.verifier, key_id, "signing key")
        return key

    @property
    def verifier(self) -> VerifierKey:
        return VerifierKey(self.name, self._private_key.public_key().public_bytes_raw())

    def sign_message(self, message: bytes) -> bytes:
        return self._private_key.sign(message)

    def serialize_private_key(self) -> str:
        """Return the line to store in a key file."""
        return _PRIVATE_KEY_PREFIX + _format_key(self.verifier, self._private_key.private_bytes_raw())


def _format_key(key: VerifierKey, key_bytes: bytes) -> str:
    return f"{key.name}+{key.id.hex()}+{to_base64(_ED25519_ALGORITHM_ID + key_bytes)}"


def _parse_key(text: str, key_description: str) -> tuple[str, str, bytes]:
    """Return the name, the hex ID and the key bytes in `text`."""
    # Error messages omit `text`, because a damaged signing key is still a secret.
    parts = text.split("+", 2)
    if len(parts) < 3 or not is_key_name(parts[0]):
        raise InvalidInput(
            f"the {key_description} is damaged: it must be one line with a name, an ID and the key, joined by +."
        )
    raw = from_base64(parts[2])
    if raw is None or len(raw) != 1 + _KEY_BYTES:
        raise InvalidInput(f"the {key_description} is damaged: its last part must be 44 characters of base64.")
    if not raw.startswith(_ED25519_ALGORITHM_ID):
        raise InvalidInput(f"the {key_description} is not an Ed25519 note key, which is the only kind supported.")
    return parts[0], parts[1], raw[1:]


def _check_key_id(key: VerifierKey, key_id: str, key_description: str) -> None:
    if key_id.lower() != key.id.hex():
        raise InvalidInput(f"the {key_description} is damaged: its ID doesn't match its name and key.")
