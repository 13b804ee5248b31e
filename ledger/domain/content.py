"""Encodes content: the personal data and messages that are stored apart from events, so that they can be erased.

A salted blob is a random salt followed by the payload. Its event holds the SHA-256 of the blob, which reveals nothing
once the blob is erased. Personal data is a JSON object. A message is a JSON object, followed by a line feed and the
body if it has one.
"""

import base64
import json
from collections.abc import Iterable
from hashlib import sha256
from typing import Any, TypedDict

from pydantic_core import from_json, to_json

from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import CONTENT_TOO_LARGE_MESSAGE, MAX_CONTENT_BYTES, Attachment, Notification

SALT_BYTES = 16
_FINGERPRINT_VERSION = "1:"


class PersonalData(TypedDict, total=False):
    """The erasable fields of an event. Which keys are present depends on the event's type."""

    key: str
    to: str
    ref: str
    ordering_key: str
    sequence: int
    traceparent: str
    fingerprint: str
    reason: str
    detail: str
    id: str


def compute_content_digest(salted_blob: bytes) -> bytes:
    return sha256(salted_blob).digest()


def pack_personal_data(personal_data: PersonalData, salt: bytes) -> bytes:
    return salt + to_json(personal_data)


def unpack_personal_data(salted_blob: bytes) -> PersonalData:
    personal_data: PersonalData = from_json(salted_blob[SALT_BYTES:])
    return personal_data


def encode_message(notification: Notification) -> bytes:
    """Return the unsalted encoding of the message. Raise InvalidInput if it exceeds MAX_CONTENT_BYTES."""
    body, data = notification.body, notification.data
    if notification.subject is None and notification.html is None and data is None and not notification.attachments:
        encoded = b"{}"
        size_bytes = 0
    else:
        size_bytes = sum(len(attachment.content) for attachment in notification.attachments)
        if size_bytes + len(notification.html or "") > MAX_CONTENT_BYTES:
            raise InvalidInput(f"{CONTENT_TOO_LARGE_MESSAGE}.")
        attachments = [
            (a.filename, a.content_type, base64.b64encode(a.content).decode()) for a in notification.attachments
        ]
        parts = {
            "subject": notification.subject,
            "html": notification.html,
            "data": data,
            "attachments": attachments or None,
        }
        encoded = to_json({name: part for name, part in parts.items() if part is not None})
        size_bytes += len(f"{notification.subject or ''}{notification.html or ''}".encode())
        size_bytes += 0 if data is None else len(to_json(data))
    if body is not None:
        encoded_body = body.encode()
        size_bytes += len(encoded_body)
        encoded += b"\n" + encoded_body
    if size_bytes > MAX_CONTENT_BYTES:
        raise InvalidInput(f"{CONTENT_TOO_LARGE_MESSAGE}.")
    return encoded


def fill_message(message: Message, salted_blob: bytes) -> Message:
    """Set the content fields of `message` from `salted_blob`, and return `message`."""
    header, separator, body = salted_blob[SALT_BYTES:].partition(b"\n")
    if separator:
        message.body = body.decode()
    if header != b"{}":
        parts = from_json(header, cache_strings=False)
        message.subject, message.html, message.data = parts.get("subject"), parts.get("html"), parts.get("data")
        message.attachments = tuple(
            Attachment(filename=filename, content_type=content_type, content=base64.b64decode(content))
            for filename, content_type, content in parts.get("attachments", ())
        )
    return message


def compute_fingerprint(notification: Notification, targets: Iterable[tuple[Any, ...]], encoded: bytes) -> str:
    """Return the hash that tells a duplicate from a conflict when an idempotency key is reused.

    It covers the addressing and the `encoded` message, but not times, priority or trace context. Each item of `targets`
    starts with its channel and address.
    """
    if notification.data is not None:
        header, separator, body = encoded.partition(b"\n")
        encoded = json.dumps(from_json(header), sort_keys=True).encode() + separator + body
    # None of these parts can contain a NUL or a line feed.
    addressing = f"{notification.fallback:d}\0{notification.kind or ''}\0{notification.category or ''}"
    for target in targets:
        addressing += f"\0{target[0]}\0{target[1] or ''}"
    return _FINGERPRINT_VERSION + sha256(f"{addressing}\n".encode() + encoded).hexdigest()[:24]
