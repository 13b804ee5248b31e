"""Decodes attachment content that is given as text. In JSON it is always base64, and in Python it may be a mistake."""

import base64
from contextlib import suppress
from typing import Any

from pydantic import ValidationInfo

# Words, numbers and tokens are often valid base64 without padding. The longest common one is a SHA-512 in hex.
_MAX_AMBIGUOUS_CHARS = 128


def decode_json_attachments(fields: Any) -> Any:
    """Decode the attachments of a notification that was parsed from JSON, in place. Return `fields`.

    Invalid values are left for validation to report.
    """
    if isinstance(fields, dict) and isinstance(attachments := fields.get("attachments"), list):
        for attachment in attachments:
            if isinstance(attachment, dict) and isinstance(attachment.get("content"), str):
                with suppress(ValueError):
                    attachment["content"] = _decode_base64(attachment["content"])
    return fields


def parse_attachment_content(value: object, info: ValidationInfo) -> object:
    """Return the bytes of base64 text, and any other type unchanged. Raise ValueError for what may be plain text."""
    if not isinstance(value, str):
        return value
    try:
        content = _decode_base64(value)
    except ValueError:
        raise ValueError("must be bytes, or text in base64. In Python, attach text as content.encode()") from None
    text = value.strip()
    is_ambiguous = 0 < len(text) <= _MAX_AMBIGUOUS_CHARS and not text.endswith("=")
    if info.mode != "json" and (is_ambiguous or not _is_encoder_output(text, content)):
        raise ValueError(
            "could be plain text or base64. Pass bytes: content.encode() for text, or base64.b64decode(content)"
        )
    return content


def _decode_base64(text: str) -> bytes:
    return base64.b64decode("".join(text.split()), validate=True)


def _is_encoder_output(text: str, content: bytes) -> bool:
    """Return True if `text` is exactly the base64 of `content`, in one line or in MIME lines of 76 characters."""
    encode = base64.encodebytes if "\n" in text else base64.b64encode
    return text.replace("\r\n", "\n") == encode(content).decode().strip()
