"""The message that a channel receives for one attempt."""

import re
from dataclasses import dataclass, field
from typing import Any

from sendbook.ledger.domain.notification import Attachment

is_traceparent = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}").fullmatch


@dataclass(slots=True)
class Message:
    """The content and metadata for one attempt. Pass `handoff_key` to the provider as the idempotency key.

    `id` is 32 hex digits. `handoff_key` is the same on every automatic retry: it is the ID, followed by "-2", "-3" and
    so on for new copies that an operator requested. Times are milliseconds since the Unix epoch.
    """

    id: str
    handoff_key: str
    attempt: int
    channel: str
    key: str = field(repr=False)
    to: str | None = field(default=None, repr=False)
    subject: str | None = field(default=None, repr=False)
    body: str | None = field(default=None, repr=False)
    html: str | None = field(default=None, repr=False)
    data: Any = field(default=None, repr=False)
    attachments: tuple[Attachment, ...] = field(default=(), repr=False)
    kind: str | None = None
    tenant: str | None = None
    category: str | None = None
    priority: int = 0
    recorded_at_ms: int = 0
    started_at_ms: int = 0
    expires_at_ms: int = 0
    traceparent: str | None = None
    unsubscribe_url: str | None = field(default=None, repr=False)
    bounce_tag: str | None = field(default=None, repr=False)

    @property
    def bounce_key(self) -> str:
        """The local part of an email's Message-ID, and its envelope ID. It authenticates bounce mail."""
        return f"{self.handoff_key}.{self.bounce_tag}" if self.bounce_tag else self.handoff_key
