"""The SMTP commands for one mail. They are not pipelined: only the stage shows whether a failure is uncertain."""

import asyncio
from dataclasses import dataclass
from typing import cast

from aiosmtplib import SMTP, SMTPResponse, SMTPResponseException, SMTPServerDisconnected

from sendbook.channels.email.smtp_replies import Stage, build_accepted_outcome
from sendbook.ledger.domain.outcome import Outcome

_CHUNK_BYTES = 256 * 1024
_DRAIN_POLL_SECONDS = 0.002


@dataclass(slots=True)
class Transaction:
    sender: str
    recipient: str
    envelope_id: str
    mail: bytes
    stage: Stage = Stage.CONNECT

    async def run(self, client: SMTP) -> Outcome:
        """Send the mail. An error reply raises SMTPResponseException, and `stage` identifies the rejected command."""
        if failure := self._check_server_support(client):
            return failure
        self.stage = Stage.SENDER
        mail_command = f"MAIL FROM:<{self.sender}>{self._format_mail_options(client)}"
        _expect_reply(await client.execute_command(mail_command.encode()), 250)
        self.stage = Stage.RECIPIENT
        _expect_reply(await client.execute_command(f"RCPT TO:<{self.recipient}>".encode()), 250, 251)
        self.stage = Stage.CONTENT
        _expect_reply(await client.execute_command(b"DATA"), 354)
        reply = await self._upload_content(client)
        if self.stage is not Stage.FINAL_DOT or reply.code // 100 != 2:
            raise SMTPResponseException(reply.code, reply.message)
        return build_accepted_outcome(reply.message)

    def _check_server_support(self, client: SMTP) -> Outcome | None:
        """Return a failure outcome if the mail exceeds the server's size limit or needs an extension that it lacks."""
        size_limit = client.esmtp_extensions.get("size", "").strip()
        if size_limit.isdecimal() and len(size_limit) < 20 and 0 < int(size_limit) < len(self.mail):
            detail = f"The mail has {len(self.mail)} bytes; the server takes {size_limit}."
            return Outcome.content_rejected("too-large", detail)
        if not self._needs_utf8 or client.supports_extension("smtputf8"):
            return None
        detail = "The server lacks SMTPUTF8, so it takes only ASCII before the @."
        if self.recipient.isascii():
            return Outcome.channel_fault("smtputf8-unsupported", f"{detail} Change sender or reply_to.")
        return Outcome.invalid_address("smtputf8-unsupported", detail, blocks_address=False)

    @property
    def _needs_utf8(self) -> bool:
        return not (self.sender.isascii() and self.mail.isascii())

    def _format_mail_options(self, client: SMTP) -> str:
        options = f" SIZE={len(self.mail)}" if client.supports_extension("size") else ""
        if client.supports_extension("dsn"):
            options += f" RET=HDRS ENVID={self.envelope_id}"
        return options + " SMTPUTF8 BODY=8BITMIME" if self._needs_utf8 else options

    async def _upload_content(self, client: SMTP) -> SMTPResponse:
        protocol, transport = client.protocol, cast(asyncio.Transport, client.transport)
        if protocol is None:
            raise SMTPServerDisconnected("Connection lost")
        data = self.mail.replace(b"\n.", b"\n..") + b".\r\n"
        if len(data) <= _CHUNK_BYTES:
            protocol.write(data)
            self.stage = Stage.FINAL_DOT
            return await protocol.read_response()
        # Read concurrently: a server may reject a large mail, or disconnect, long before the upload ends.
        reply = asyncio.ensure_future(protocol.read_response())
        try:
            for offset in range(0, len(data), _CHUNK_BYTES):
                await asyncio.sleep(0)
                while not reply.done() and (transport.is_closing() or transport.get_write_buffer_size()):
                    await asyncio.wait([reply], timeout=_DRAIN_POLL_SECONDS)
                if reply.done():
                    break
                protocol.write(data[offset : offset + _CHUNK_BYTES])
                # Some servers act on the dot without waiting for the end of its line.
                if offset + _CHUNK_BYTES >= len(data) - len(b"\r\n"):
                    self.stage = Stage.FINAL_DOT
            return await reply
        finally:
            reply.cancel()


def _expect_reply(reply: SMTPResponse, *expected_codes: int) -> None:
    if reply.code not in expected_codes:
        raise SMTPResponseException(reply.code, reply.message)
