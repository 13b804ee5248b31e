"""Encode a message as MIME.

The parts are joined here because `email.message.EmailMessage` takes longer to build a mail than SMTP takes to send it.
"""

import time
from base64 import encodebytes
from binascii import b2a_qp
from email.utils import formatdate

from sendbook.channels.email.addresses import Mailbox
from sendbook.channels.email.base import MailChannel, get_content_type
from sendbook.channels.email.headers import encode_header_value, format_filename_parameter
from sendbook.channels.threads import run_in_thread
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Attachment

_MAX_INLINE_ENCODING_BYTES = 512 * 1024


async def build_mail(channel: MailChannel, message: Message, recipient: Mailbox) -> bytes:
    """Return the mail's bytes, with CRLF line endings. They are ASCII unless an address is not.

    A large mail is encoded on a thread, so that it does not block the event loop.
    """
    size = len(message.body or "") + len(message.html or "") + sum(len(file.content) for file in message.attachments)
    if size > _MAX_INLINE_ENCODING_BYTES:
        return await run_in_thread(_encode_mail, channel, message, recipient)
    return _encode_mail(channel, message, recipient)


def _encode_mail(channel: MailChannel, message: Message, recipient: Mailbox) -> bytes:
    lines = [
        f"From: {channel.sender_mailbox.header}",
        f"To: {recipient.header}",
        f"Date: {formatdate(message.started_at_ms / 1000 or time.time(), usegmt=True).replace('GMT', '+0000')}",
        f"Message-ID: <{message.bounce_key}@{channel.sender_mailbox.ascii_domain}>",
    ]
    if message.subject:
        lines.append(f"Subject: {encode_header_value(message.subject)}")
    if channel.reply_mailbox:
        lines.append(f"Reply-To: {channel.reply_mailbox.header}")
    for name, value in channel.extra_headers(message, recipient).items():
        # A URL is already escaped, and mailbox providers don't look for one inside encoded words.
        lines.append(f"{name}: {value if name == 'List-Unsubscribe' else encode_header_value(value)}")
    lines.append("MIME-Version: 1.0\r\n")
    return b"".join(["\r\n".join(lines).encode(), *_encode_content(message)])


def _encode_content(message: Message) -> list[bytes]:
    if message.html and message.body:
        alternatives = [_encode_text_part(b"plain", message.body), _encode_text_part(b"html", message.html)]
        text_part = _encode_multipart(b"alternative", alternatives)
    elif message.html:
        text_part = _encode_text_part(b"html", message.html)
    else:
        text_part = _encode_text_part(b"plain", message.body or "")
    if not message.attachments:
        return text_part
    return _encode_multipart(b"mixed", [text_part, *map(_encode_attachment, message.attachments)])


def _encode_text_part(subtype: bytes, text: str) -> list[bytes]:
    encoded = b2a_qp(text.replace("\r\n", "\n").replace("\r", "\n").encode()).replace(b"\n", b"\r\n")
    return [
        b"Content-Type: text/%b; charset=utf-8\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\n" % subtype,
        encoded,
        b"" if encoded.endswith(b"\n") else b"=\r\n",  # A soft break ends the line and adds nothing to the text.
    ]


def _encode_attachment(attachment: Attachment) -> list[bytes]:
    headers = (
        f"Content-Type: {get_content_type(attachment)}\r\n"
        f"Content-Disposition: attachment;\r\n {format_filename_parameter(attachment.filename)}\r\n"
        "Content-Transfer-Encoding: base64\r\n\r\n"
    )
    return [headers.encode(), encodebytes(attachment.content).replace(b"\n", b"\r\n")]


def _encode_multipart(subtype: bytes, parts: list[list[bytes]]) -> list[bytes]:
    boundary = b"=_" + subtype  # Neither quoted-printable nor base64 can produce "=_".
    chunks = [b'Content-Type: multipart/%b; boundary="%b"\r\n' % (subtype, boundary)]
    for part in parts:
        chunks += [b"\r\n--%b\r\n" % boundary, *part]
    return [*chunks, b"\r\n--%b--\r\n" % boundary]
