"""The base class of email channels: sender settings, intake validation and unsubscribe headers."""

import mimetypes
import re
from functools import cached_property
from typing import Annotated, ClassVar, override
from urllib.parse import quote

from pydantic import AfterValidator, Field

from sendbook.channels.base import Channel, build_bad_address_outcome
from sendbook.channels.email.addresses import Mailbox, parse_mailbox
from sendbook.channels.unsent_fields import find_unsent_fields
from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Attachment, Line, Notification
from sendbook.ledger.domain.outcome import Outcome

_RESERVED_HEADERS = re.compile(
    r"from|to|b?cc|reply-to|subject|date|message-id|mime-version|content-.*|list-unsubscribe.*"
)
_URL_SAFE_CHARACTERS = "%/:?#[]@!$&'()*+,;="


def _normalize_mailbox(text: str) -> str:
    return str(parse_mailbox(text))


def _check_header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9-]{1,64}", name):
        raise ValueError("a header's name must be letters, digits and hyphens")
    if _RESERVED_HEADERS.fullmatch(name.lower()):
        raise ValueError("this header is set by the channel")
    return name


def _check_unsubscribe_url(url: str) -> str:
    if not re.fullmatch(r"https://\S{1,500}", url) or not ("{id}" in url or "{to}" in url):
        raise ValueError("must be an https URL that names the recipient with {id} or {to}")
    return url


MailboxString = Annotated[str, AfterValidator(_normalize_mailbox)]


class MailChannel(Channel):
    sender: MailboxString
    reply_to: MailboxString | None = None
    headers: dict[Annotated[str, AfterValidator(_check_header_name)], Line] = Field(default_factory=dict)
    unsubscribe_url: Annotated[str, AfterValidator(_check_unsubscribe_url)] | None = None
    medium: Medium | None = "email"

    max_encoded_bytes: ClassVar[int | None] = None

    @cached_property
    def sender_mailbox(self) -> Mailbox:
        return parse_mailbox(self.sender)

    @cached_property
    def reply_mailbox(self) -> Mailbox | None:
        return parse_mailbox(self.reply_to) if self.reply_to else None

    @override
    def check_address(self, to: str | None) -> str:
        return str(self._parse_recipient(to))

    @override
    def check(self, to: str | None, notification: Notification) -> str:
        address = self.check_address(to)
        self.check_content(notification)
        return address

    @override
    def get_unsent_fields(self, notification: Notification) -> dict[str, str]:
        return find_unsent_fields(notification, data="an email has only a subject, body, html and attachments")

    def check_content(self, content: Notification) -> None:
        if not (content.subject or content.body or content.html or content.attachments):
            raise InvalidInput("body: an email needs a subject, body, html or attachments. Its data is not sent.")
        if self.max_encoded_bytes and _estimate_encoded_bytes(content) > self.max_encoded_bytes:
            limit_mb = self.max_encoded_bytes // 2**20
            raise InvalidInput(f"the email is over the provider's limit of {limit_mb} MB, with attachments in base64.")

    def check_recipient(self, recipient: Mailbox) -> None:
        """Raise InvalidInput if `recipient` is valid but this provider cannot reach it."""

    @override
    async def send(self, message: Message) -> Outcome:
        try:
            recipient = self._parse_recipient(message.to)
        except InvalidInput as error:
            return build_bad_address_outcome(error)
        return await self.send_mail(message, recipient)

    async def send_mail(self, message: Message, recipient: Mailbox) -> Outcome:
        raise NotImplementedError

    def extra_headers(self, message: Message, recipient: Mailbox) -> dict[str, str]:
        """Return the configured headers, plus the List-Unsubscribe headers if there is an unsubscribe URL."""
        url = message.unsubscribe_url
        if self.unsubscribe_url:
            url = self.unsubscribe_url.replace("{id}", message.id).replace("{to}", quote(recipient.address, safe=""))
        if not url:
            return self.headers
        headers = {**self.headers, "List-Unsubscribe": f"<{quote(url, safe=_URL_SAFE_CHARACTERS)}>"}
        if url.startswith("https://"):  # RFC 8058 allows one-click unsubscribe over HTTPS only.
            headers["List-Unsubscribe-Post"] = "List-Unsubscribe=One-Click"
        return headers

    def _parse_recipient(self, to: str | None) -> Mailbox:
        if not to:
            raise InvalidInput("to: an email needs an address.")
        try:
            recipient = parse_mailbox(to)
        except InvalidInput as error:
            raise InvalidInput(f"to: {error}") from None
        self.check_recipient(recipient)
        return recipient


def get_content_type(attachment: Attachment) -> str:
    guessed_type, compression = mimetypes.guess_type("file." + attachment.filename.rpartition(".")[2])
    content_type = attachment.content_type or (None if compression else guessed_type)
    # MIME forbids base64 for the composite types, and any other encoding would alter the bytes.
    if content_type and content_type.isascii() and not content_type.lower().startswith(("message/", "multipart/")):
        return content_type
    return "application/octet-stream"


def _estimate_encoded_bytes(content: Notification) -> int:
    text_bytes = sum(len(text.encode()) for text in (content.body, content.html) if text)
    return text_bytes + sum(len(attachment.content) for attachment in content.attachments) * 4 // 3
