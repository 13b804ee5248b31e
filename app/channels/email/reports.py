"""Parse the parts and fields of a report mail: a DSN (RFC 3464, RFC 6533) or an ARF complaint (RFC 5965)."""

import re
from dataclasses import dataclass
from email import message_from_bytes
from email.message import Message
from itertools import count
from typing import override

MAX_PARTS = 200
_MAX_HEADER_CHARS = 2000
# Name and value pairs. Their repr is hashed into stored event IDs, so they must remain plain tuples in a list.
Fields = list[tuple[str, str]]

_FORMATS_BY_CONTENT_TYPE = frozendict(
    {
        "opaque/delivery-status": "dsn",
        "opaque/global-delivery-status": "dsn",
        "opaque/feedback-report": "arf",
    }
)
_RETURNED_MESSAGE_TYPES = {
    "opaque/rfc822",
    "opaque/global",
    "opaque/global-headers",
    "opaque/rfc822-headers",
    "text/rfc822-headers",
}
_REPORT_PART = re.compile(
    r"^--(\S{1,70})\r?\n(?:Content-.{1,200}\n){0,4}Content-Type: *message/delivery-status", re.MULTILINE | re.IGNORECASE
)
_FIELD = re.compile(r"([A-Za-z][A-Za-z0-9-]{0,76}) ?:(.*)")


class UnreadableReport(Exception):
    """The mail is not a readable report. The exception's message gives the reason."""


@dataclass(frozen=True, slots=True)
class ReportMail:
    format: str
    fields: Fields
    """The fields of the machine-readable part, in order, with lower-case names."""
    headers: dict[str, str]
    returned_headers: dict[str, str]
    explanation: str
    """The human-readable part."""


def parse_report(mail: bytes) -> ReportMail:
    root = _parse_mime(mail)
    parts = list(root.walk())
    if _find_report_part(parts) is None:
        parts = _parse_with_detected_boundary(parts)
    report = _find_report_part(parts)
    if report is None:
        raise UnreadableReport("it is neither a delivery status notification nor a feedback report")
    returned_message = _find_text(parts, _RETURNED_MESSAGE_TYPES)
    return ReportMail(
        format=_FORMATS_BY_CONTENT_TYPE[report.get_content_type()],
        fields=_parse_fields(_decode_payload(report)),
        headers={name.lower(): " ".join(str(value).split()) for name, value in root.items()},
        returned_headers=dict(_parse_fields(re.split(r"\r?\n\r?\n", returned_message.lstrip(), maxsplit=1)[0])),
        explanation=_find_text(parts, {"text/plain"}),
    )


def _find_text(parts: list[Message], content_types: set[str]) -> str:
    return next((_decode_payload(part) for part in parts if part.get_content_type() in content_types), "")


def _find_report_part(parts: list[Message]) -> Message | None:
    return next((part for part in parts if part.get_content_type() in _FORMATS_BY_CONTENT_TYPE), None)


def _parse_with_detected_boundary(parts: list[Message]) -> list[Message]:
    """Return the parts of a report whose boundary header a gateway removed or rewrote, or an empty list."""
    for part in parts:
        is_returned_message = part.get_content_type() in _RETURNED_MESSAGE_TYPES
        if part.get_content_maintype() in ("text", "multipart") and not is_returned_message:
            text = _decode_payload(part)
            if match := _REPORT_PART.search(text):
                repaired = f'Content-Type: multipart/report; boundary="{match[1]}"\n\n{text}'
                return list(_parse_mime(repaired.encode()).walk())
    return []


def _parse_mime(mail: bytes) -> Message:
    part_counter = count()

    class Part(Message):
        def __init__(self) -> None:
            if next(part_counter) > MAX_PARTS:
                raise UnreadableReport(f"it has more than {MAX_PARTS} parts")
            super().__init__()

        @override
        def set_raw(self, name: str, value: str) -> None:
            # The parser's run time is quadratic in a header's length.
            super().set_raw(name, value[:_MAX_HEADER_CHARS])

        @override
        def get_content_type(self) -> str:
            # The parser does not descend into an unknown type. An encoded report can therefore be decoded, and a report
            # that is only attached to this mail is never mistaken for its own.
            return super().get_content_type().replace("message/", "opaque/")

    try:
        return message_from_bytes(mail, Part)
    except ValueError, LookupError, TypeError:  # Raised by the parser for some malformed parameters.
        raise UnreadableReport("its MIME headers are malformed") from None


def _decode_payload(part: Message) -> str:
    payload = part.get_payload(decode=True)
    return payload.decode(errors="replace") if isinstance(payload, bytes) else ""


def _parse_fields(text: str) -> Fields:
    """Return the fields in `text`. Some servers omit the blank lines between blocks and the continuation indent."""
    fields: list[tuple[str, list[str]]] = []
    value_lines: list[str] = []
    for line in text.splitlines():
        if match := _FIELD.match(line):
            value_lines = [match[2]]
            fields.append((match[1].lower(), value_lines))
        else:
            value_lines.append(line)
    return [(name, " ".join(" ".join(lines).split())) for name, lines in fields]
