"""An adapter for Apprise's services. Apprise reports only success or failure, so most failures are uncertain."""

import asyncio
import logging
import re
from contextvars import ContextVar
from functools import cached_property
from typing import Annotated, override

import apprise
from apprise.attachment.memory import AttachMemory
from pydantic import AfterValidator, Field, SecretStr

from sendbook.channels.base import Channel
from sendbook.channels.http_response import classify_provider_status
from sendbook.channels.threads import run_in_thread
from sendbook.channels.unsent_fields import find_unsent_fields
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Notification
from sendbook.ledger.domain.outcome import RETRYABLE_OUTCOMES, Outcome

_TIMEOUT_FRACTION = 0.9
# The form in which most of Apprise's HTTP services log a response's status.
_LOGGED_STATUS = re.compile(r"\berror=([0-9]{3})\b")
_logged_warnings: ContextVar[list[str] | None] = ContextVar("logged_warnings", default=None)


def _redact_log_record(record: logging.LogRecord) -> bool:
    """Move the text that Apprise logs during a send out of `record`, because it can contain addresses and content."""
    if (warnings := _logged_warnings.get()) is not None:
        if record.levelno >= logging.WARNING:
            warnings.append(record.getMessage())
        record.msg, record.args = "Sendbook removed this text. A failed attempt's history has the warnings.", ()
        record.exc_info = None
    return True


logging.getLogger(apprise.LOGGER_NAME).addFilter(_redact_log_record)


def _create_service(url: SecretStr) -> apprise.NotifyBase:
    # With any timeout of its own, Apprise would queue the call in a thread pool that the whole process shares.
    asset = apprise.AppriseAsset(async_mode=False, http_redirects=False, service_timeout=0)
    service = apprise.Apprise.instantiate(url.get_secret_value(), asset=asset)
    if service is None or not service.enabled:
        raise ValueError("must be one Apprise URL, for a service whose own packages are installed")
    if service.retry or service.optional:
        raise ValueError("must not set retry or optional, which would hide attempts and failures from the ledger")
    return service


def _check_url(url: SecretStr) -> SecretStr:
    # Apprise logs a URL that it cannot parse, and may fail to mask the credentials in it.
    logger, reject_all = logging.getLogger(apprise.LOGGER_NAME), logging.Filter("nothing")
    logger.addFilter(reject_all)
    try:
        _create_service(url)
    finally:
        logger.removeFilter(reject_all)
    return url


class Apprise(Channel):
    url: Annotated[SecretStr, AfterValidator(_check_url)]
    concurrency: Annotated[int, Field(ge=1, le=10_000)] = 4

    @property
    @override
    def uses_address(self) -> bool:
        return False

    @override
    def check(self, to: str | None, notification: Notification) -> str | None:
        if not (notification.body or notification.html or notification.subject):
            raise InvalidInput("body: Apprise needs a body, html or a subject.")
        return to

    @override
    def get_unsent_fields(self, notification: Notification) -> dict[str, str]:
        attachments_reason = None if self._supports_attachments else "this Apprise service takes only text"
        return find_unsent_fields(notification, attachments=attachments_reason, data="Apprise takes no structured data")

    @override
    async def send(self, message: Message) -> Outcome:
        if not (message.body or message.html or message.subject):
            return Outcome.content_rejected("no-text", "Apprise needs a body, html or a subject.")
        try:
            async with asyncio.timeout(self.timeout.total_seconds() * _TIMEOUT_FRACTION):
                return await run_in_thread(self._send_blocking, message)
        except TimeoutError:
            return Outcome.uncertain("apprise-timeout", "No reply came in time.", party="channel")

    @cached_property
    def _supports_attachments(self) -> bool:
        return bool(_create_service(self.url).attachment_support)

    def _send_blocking(self, message: Message) -> Outcome:
        warnings: list[str] = []
        _logged_warnings.set(warnings)  # The thread runs in a copy of the context, so this needs no reset.
        # A service object is stateful and not thread-safe, so each send creates its own.
        service = _create_service(self.url)
        text = message.body or message.html
        body, title = text or message.subject or "", (text and message.subject) or ""
        files = message.attachments if self._supports_attachments else ()
        result = apprise.Apprise(service).notify(
            body=body,
            title=title,
            body_format=apprise.NotifyFormat.HTML if message.html and not message.body else apprise.NotifyFormat.TEXT,
            attach=[AttachMemory(file.content, file.filename, file.content_type) for file in files] or None,
        )
        status = result.status
        result.close()
        is_one_request = len(service) == 1 and not files and len(title + body) <= service.body_maxlen
        return _classify_result(status, " ".join(warnings), is_one_request=is_one_request)


def _classify_result(status: apprise.AppriseResultStatus, log_text: str, *, is_one_request: bool) -> Outcome:
    """Return the outcome. Unless the send `is_one_request`, a part may have arrived before the rejection."""
    if status is apprise.AppriseResultStatus.SUCCESS:
        return Outcome.accepted()
    if status is apprise.AppriseResultStatus.NOMATCH:
        return Outcome.channel_fault("apprise-nomatch", log_text)
    http_statuses = _LOGGED_STATUS.findall(log_text)
    if is_one_request and len(http_statuses) == 1:
        kind = classify_provider_status(int(http_statuses[0]))
        # A service may redirect after it has accepted the message.
        if kind in RETRYABLE_OUTCOMES and not http_statuses[0].startswith("3"):
            return Outcome(kind, f"http-{http_statuses[0]}", log_text, party="channel")
    detail = f"Apprise can't tell a refusal from a lost reply. {log_text}"
    return Outcome.uncertain(f"apprise-{status.name.lower()}", detail.strip())
