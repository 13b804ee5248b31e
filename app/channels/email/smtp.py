"""Email through any SMTP server."""

import asyncio
import re
import socket
import ssl
from datetime import timedelta
from functools import cached_property
from typing import Annotated, Literal, Self, override

from aiosmtplib import SMTP, SMTPException, SMTPResponseException
from pydantic import AfterValidator, Field, FilePath, SecretStr, model_validator

from sendbook.channels.email.addresses import Mailbox, parse_mailbox
from sendbook.channels.email.base import MailboxString, MailChannel
from sendbook.channels.email.mime import build_mail
from sendbook.channels.email.smtp_pool import ConnectionPool, abort_connection, open_socket
from sendbook.channels.email.smtp_replies import (
    SERVICE_CLOSING_CODE,
    Stage,
    classify_error_reply,
    classify_missing_reply,
    get_breaker_key,
)
from sendbook.channels.email.smtp_transaction import Transaction
from sendbook.channels.settings import PositiveDuration
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind

TlsMode = Literal["starttls", "implicit", "none"]

_DEFAULT_PORTS: frozendict[TlsMode, int] = frozendict({"starttls": 587, "implicit": 465, "none": 25})
# After an error reply at these stages, the client and the server still agree on the session's state.
_REUSABLE_STAGES = (Stage.RECIPIENT, Stage.FINAL_DOT)
# Time out before the worker does: it does not know the stage, and would have to report uncertain.
_TIMEOUT_FRACTION = 0.9


def _check_host(host: str) -> str:
    if not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-fA-F]*(:[0-9a-fA-F.]*){2,7}", host, re.ASCII):
        raise ValueError("must be a host name or an IP address, with no scheme and no port")
    return host


Host = Annotated[str, Field(max_length=253), AfterValidator(_check_host)]


class Smtp(MailChannel):
    host: Host
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    tls: TlsMode | None = None
    ca_file: FilePath | None = None
    username: str | None = None
    password: SecretStr | None = None
    return_path: MailboxString | None = None
    helo_name: Host | None = None
    # Servers scan a mail before they reply, and they limit the connections from one client.
    timeout: PositiveDuration = timedelta(seconds=60)
    concurrency: Annotated[int, Field(ge=1, le=10_000)] = 8

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("username and password must be set together")
        return self

    @override
    async def send_mail(self, message: Message, recipient: Mailbox) -> Outcome:
        deadline = asyncio.get_running_loop().time() + self.timeout.total_seconds() * _TIMEOUT_FRACTION
        mail = await build_mail(self, message, recipient)
        transaction = Transaction(self._envelope_sender, recipient.address, message.bounce_key, mail)
        try:
            async with asyncio.timeout_at(deadline):
                outcome = await self._send_on_idle_connection(transaction)
                return outcome or await self._send_on_new_connection(transaction)
        except TimeoutError:
            return classify_missing_reply(transaction.stage, "timeout", "The server didn't answer in time.")

    @override
    async def close(self) -> None:
        self._pool.close()
        await asyncio.sleep(0)  # Transports close their sockets in the next loop iteration.

    async def _send_on_idle_connection(self, transaction: Transaction) -> Outcome | None:
        """Return None if no connection is idle, or if the server closed it before any recipient was sent."""
        connection = self._pool.acquire_connection()
        if connection is None:
            return None
        transaction.stage = Stage.SENDER
        outcome = await self._run_transaction(connection.client, transaction, needs_reset=connection.needs_reset)
        was_closed = outcome.code == "connection-lost" or (outcome.detail or "").startswith(str(SERVICE_CLOSING_CODE))
        return None if was_closed and transaction.stage is Stage.SENDER else outcome

    async def _send_on_new_connection(self, transaction: Transaction) -> Outcome:
        transaction.stage = Stage.CONNECT
        try:
            context = None if self._tls_mode == "none" else self._tls_context
        except OSError as error:
            return Outcome.channel_fault("ca-file", f"ca_file can't be read as PEM certificates: {error}")
        client = SMTP(
            hostname=self.host,
            username=self.username,
            password=self.password.get_secret_value() if self.password else None,
            local_hostname=self.helo_name or socket.gethostname(),
            use_tls=self._tls_mode == "implicit",
            start_tls=self._tls_mode == "starttls",
            tls_context=context,
            timeout=None,
        )
        return await self._run_transaction(client, transaction, needs_reset=False)

    async def _run_transaction(self, client: SMTP, transaction: Transaction, *, needs_reset: bool) -> Outcome:
        """Run `transaction` on `client`, then return the connection to the pool, or abort it if it is unusable."""
        is_reusable = False
        try:
            if transaction.stage is Stage.CONNECT:
                await self._connect_client(client)
                await _send_greeting(client)
            elif needs_reset:
                await client.rset()
            outcome = await transaction.run(client)
            is_reusable = True
        except SMTPResponseException as reply:
            outcome = classify_error_reply(transaction.stage, reply.code, reply.message)
            outcome.breaker_key = get_breaker_key(transaction.stage, reply.code, transaction.recipient)
            is_session_open = reply.code >= 400 and reply.code != SERVICE_CLOSING_CODE
            is_reusable = is_session_open and transaction.stage in _REUSABLE_STAGES
        except (SMTPException, OSError) as error:
            outcome = _classify_exception(transaction.stage, error)
        finally:
            if not is_reusable:
                abort_connection(client)
        if is_reusable:
            self._pool.release_connection(client, needs_reset=outcome.kind is not OutcomeKind.ACCEPTED)
        return outcome

    async def _connect_client(self, client: SMTP) -> None:
        connected_socket = await open_socket(self.host, self.port or _DEFAULT_PORTS[self._tls_mode])
        # The transport takes ownership of the socket, and closes it even if the handshake fails.
        await client.connect(sock=connected_socket)

    @cached_property
    def _pool(self) -> ConnectionPool:
        return ConnectionPool()

    @cached_property
    def _tls_mode(self) -> TlsMode:
        return self.tls or ("implicit" if self.port == _DEFAULT_PORTS["implicit"] else "starttls")

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.ca_file)

    @cached_property
    def _envelope_sender(self) -> str:
        return parse_mailbox(self.return_path or self.sender).address


async def _send_greeting(client: SMTP) -> None:
    """Send EHLO unless it was already sent, and fall back to HELO if the server does not implement it."""
    if client.is_ehlo_or_helo_needed:
        try:
            await client.ehlo()
        except SMTPResponseException as reply:
            if reply.code not in (500, 502):
                raise
            await client.helo()


def _classify_exception(stage: Stage, error: Exception) -> Outcome:
    cause = error.__cause__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Outcome.channel_fault("tls-certificate", f"{cause.verify_message}. For a private CA, set ca_file.")
    if isinstance(cause, ssl.SSLError) and cause.reason == "WRONG_VERSION_NUMBER":
        return Outcome.channel_fault("tls-unavailable", 'This port does not begin with TLS. Try tls = "starttls".')
    if isinstance(error, OSError):
        code = "connect-failed" if stage is Stage.CONNECT else "connection-lost"
        return classify_missing_reply(stage, code, str(error))
    # The only remaining cause is a server that lacks the STARTTLS or AUTH extension that the settings require.
    if "STARTTLS" in str(error) and "AUTH" not in str(error):
        return Outcome.channel_fault("tls-unavailable", 'The server has no STARTTLS. To do without, set tls = "none".')
    return Outcome.channel_fault("auth-unavailable", str(error))
