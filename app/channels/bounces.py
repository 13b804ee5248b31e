"""Parse bounce and complaint mail into receipts. Mail in a non-standard format is reported as unread."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self, cast

from sendbook.channels.email.mail_files import iter_mail_files, split_mails
from sendbook.channels.email.reports import Fields, ReportMail, UnreadableReport, parse_report
from sendbook.channels.email.status_codes import STATUS_CODE_PATTERN, get_bounce_cause
from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.domain.outcome import clean_text
from sendbook.ledger.domain.receipt import BounceCause, Receipt, ReceiptKind

PathName = str | os.PathLike[str]

_BOUNCE_KEY = re.compile(r"<?([0-9a-f]{32}(?:-[0-9]{1,9})?)(?:\.([0-9a-f]{20}))?(?:@|$)")
_STATUS_CODE = re.compile(f"({STATUS_CODE_PATTERN})")
_STATUS_CODE_IN_REPLY = re.compile(rf"\b[245][0-9][0-9][ :-]+#?({STATUS_CODE_PATTERN})")
_ADDRESS = re.compile(r"[^\s<>;,]+@[^\s<>;,]+")
_PER_RECIPIENT_FIELDS = {"original-recipient", "final-recipient", "action", "status", "diagnostic-code"}
_RECEIPT_KINDS_BY_ACTION: frozendict[str, ReceiptKind] = frozendict(
    {"failed": "bounced", "delayed": "delayed", "delivered": "delivered"}
)
_ACTIONS_WITHOUT_RECEIPT = {"relayed", "expanded", "deliverable"}
_COMPLAINT_RECIPIENT_FIELDS = {"original-rcpt-to", "removal-recipient"}
_COMPLAINT_FEEDBACK_TYPES = {"abuse", "opt-out"}


@dataclass(frozen=True, slots=True)
class BounceReport:
    """The result for one recipient of one mail. `mail` is the mail's 1-based index in its file, for an mbox.

    `action` is a DSN's action or a complaint's feedback type. `unread` is the reason why a mail could not be parsed.
    `receipt` is None for an unread mail, and for an inconclusive one, such as a relay notice.
    """

    file: str
    mail: int = 1
    action: str | None = None
    recipient: str | None = None
    status_code: str | None = None
    receipt: Receipt | None = None
    unread: str | None = None

    @property
    def suppresses(self) -> bool:
        """Whether the receipt suppresses the address, once it is matched to a delivery."""
        return bool(self.receipt and (self.receipt.cause == "invalid-address" or self.receipt.kind == "complained"))


def read_bounces(source: PathName | Iterable[PathName] | BinaryIO) -> Iterator[BounceReport]:
    """Yield the reports in mail files, mbox files, directories and Maildirs, or in a binary stream (file "-")."""
    if hasattr(source, "readline"):
        return _read_stream("-", cast(BinaryIO, source))
    names = [source] if isinstance(source, str | os.PathLike) else source
    paths = [Path(name) for name in names]
    for path in paths:
        if not path.exists():
            raise InvalidInput(f"there is no file or directory {quote_value(str(path))}.")
    return (report for path in paths for report in _read_path(path))


def _read_path(path: Path) -> Iterator[BounceReport]:
    try:
        for file in iter_mail_files(path):
            yield from _read_file(file)
    except OSError as error:
        directory = quote_value(str(error.filename))
        raise InvalidInput(f"the directory {directory} can't be listed: {error.strerror}.") from None


def _read_file(file: Path) -> Iterator[BounceReport]:
    name = os.fsencode(file).decode(errors="replace")
    try:
        with file.open("rb") as stream:
            yield from _read_stream(name, stream)
    except OSError as error:
        yield BounceReport(name, unread=f"it can't be opened: {error.strerror}")


def _read_stream(file: str, stream: BinaryIO) -> Iterator[BounceReport]:
    for mail_number, content in enumerate(split_mails(stream), 1):
        try:
            mail = parse_report(content)
            yield from (_read_dsn if mail.format == "dsn" else _read_complaint)(file, mail_number, mail)
        except UnreadableReport as error:
            yield BounceReport(file, mail_number, unread=str(error))


def _read_dsn(file: str, mail_number: int, mail: ReportMail) -> Iterator[BounceReport]:
    blocks = _split_recipient_blocks(mail.fields)
    if not blocks:
        raise UnreadableReport("its delivery status part names no recipient")
    context = _ReportContext.from_mail(mail)
    for block in blocks:
        action = re.split(r"[^a-z]", block.get("action", "").lower(), maxsplit=1)[0][:20]
        recipient = _extract_address(block.get("final-recipient")) or _extract_address(block.get("original-recipient"))
        status = _select_status(block, mail.explanation if len(blocks) == 1 else "")
        status_code = status.code or None
        receipt = unread = None
        if kind := _RECEIPT_KINDS_BY_ACTION.get(action):
            cause = get_bounce_cause(status_code, status.text) if kind == "bounced" else None
            # The invalid mailbox may be a forwarding target of the recipient, or one member of a list.
            if cause == "invalid-address" and context.was_forwarded_to(recipient):
                cause = "undeliverable"
            receipt = context.build_receipt(kind, recipient, status_code, cause, status.text)
        elif action not in _ACTIONS_WITHOUT_RECEIPT:
            unread = f"its action {quote_value(action)} is not a standard one"
        yield BounceReport(file, mail_number, action or None, recipient, status_code, receipt, unread)


def _read_complaint(file: str, mail_number: int, mail: ReportMail) -> Iterator[BounceReport]:
    feedback_type = clean_text(dict(mail.fields).get("feedback-type", "").lower(), 20)
    if not feedback_type:
        raise UnreadableReport("its feedback report has no type")
    context = _ReportContext.from_mail(mail)
    is_complaint = feedback_type in _COMPLAINT_FEEDBACK_TYPES
    recipients = [_extract_address(value) for name, value in mail.fields if name in _COMPLAINT_RECIPIENT_FIELDS]
    for recipient in dict.fromkeys(recipients) or [context.to]:
        receipt = context.build_receipt("complained", recipient, feedback_type) if is_complaint else None
        yield BounceReport(file, mail_number, feedback_type, recipient, receipt=receipt)


def _split_recipient_blocks(fields: Fields) -> list[dict[str, str]]:
    """Group `fields` by recipient. Their order is arbitrary, so a repeated name starts the next recipient."""
    blocks: list[dict[str, str]] = []
    for name, value in fields:
        if name in _PER_RECIPIENT_FIELDS:
            if not blocks or name in blocks[-1]:
                blocks.append({})
            blocks[-1][name] = value
    return [block for block in blocks if "action" in block or "status" in block]


class _Status(NamedTuple):
    code: str
    text: str


def _select_status(block: dict[str, str], explanation: str) -> _Status:
    """Return the most specific status code, or an empty one, and its text. Prefer the rejecting server's code."""
    diagnostic, status_field = block.get("diagnostic-code", ""), block.get("status", "")
    text = diagnostic or status_field
    candidates = [_Status(match[1], text) for match in _STATUS_CODE.finditer(diagnostic[:2000])]
    if reported := _STATUS_CODE.match(status_field):
        candidates.append(_Status(reported[0], text))
    if quoted_reply := _STATUS_CODE_IN_REPLY.search(explanation):
        candidates.append(_Status(quoted_reply[1], f"{text} {explanation[quoted_reply.start() :][:300]}"))
    if not (reported and reported[0].startswith("2")):
        # The transcript of a failure also contains the 250 replies to earlier commands.
        candidates = [status for status in candidates if not status.code.startswith("2")]
    specific = [status for status in candidates if not status.code.endswith(".0.0")]
    return (specific or candidates or [_Status("", text)])[0]


def _extract_address(field: str | None) -> str | None:
    match = _ADDRESS.search((field or "")[:700])
    return clean_text(match[0]) if match else None


@dataclass(frozen=True, slots=True)
class _ReportContext:
    """The values that all receipts of one report mail share. `to` is the recipient of the original message."""

    handoff_key: str | None
    bounce_tag: str | None
    to: str | None
    reported_at: datetime | None
    report_digest: str

    @classmethod
    def from_mail(cls, mail: ReportMail) -> Self:
        fields, returned_headers = dict(mail.fields), mail.returned_headers
        envelope_id = fields.get("original-envelope-id")
        key_sources = (envelope_id, returned_headers.get("message-id"), mail.headers.get("in-reply-to"))
        keys = (match.groups() for source in key_sources if (match := _BOUNCE_KEY.match(source or "")))
        handoff_key, bounce_tag = next(keys, (None, None))
        # Hash only what survives a move between mailboxes: no line endings, and no headers added in transit.
        # The digest is stored in event IDs, so the repr of this tuple must never change.
        stable_content = (handoff_key, mail.headers.get("message-id"), mail.fields)
        report_digest = hashlib.sha256(ascii(stable_content).encode()).hexdigest()
        to = _extract_address(returned_headers.get("to", "").rpartition("<")[2])
        return cls(handoff_key, bounce_tag, to, _parse_date(mail.headers.get("date", "")), report_digest)

    def was_forwarded_to(self, recipient: str | None) -> bool:
        return bool(self.handoff_key and self.to and recipient and self.to.lower() != recipient.lower())

    def build_receipt(
        self, kind: ReceiptKind, to: str | None, code: str | None, cause: BounceCause | None = None, detail: str = ""
    ) -> Receipt | None:
        if not (self.handoff_key or to):
            return None
        return Receipt(
            kind=kind,
            id=self.handoff_key,
            to=to,
            cause=cause,
            code=code,
            detail=clean_text(detail),
            occurred_at=self.reported_at,
            event_id="mail-" + hashlib.sha256(f"{self.report_digest} {kind} {to}".encode()).hexdigest()[:32],
            is_bounce_mail=True,
            bounce_tag=self.bounce_tag,
        )


def _parse_date(header: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(header)
    except ValueError, OverflowError:
        return None
    return date if date.tzinfo and 1970 < date.year < 8999 else None
