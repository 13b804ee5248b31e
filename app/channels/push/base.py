"""The content fields, the TTL and the topic that FCM and Web Push share."""

import hashlib

from sendbook.channels.unsent_fields import find_unsent_fields
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Notification

_MAX_TTL_SECONDS = 28 * 24 * 3600


def find_unsent_push_fields(notification: Notification) -> dict[str, str]:
    reason = "a push message has only a subject, a body and data"
    return find_unsent_fields(notification, attachments=reason, html=reason)


def get_ttl_seconds(message: Message) -> int:
    """Return how long the service may hold `message` for an offline device: until it expires, at most four weeks."""
    if not message.expires_at_ms:
        return _MAX_TTL_SECONDS
    return max(0, min(_MAX_TTL_SECONDS, (message.expires_at_ms - message.started_at_ms) // 1000))


def get_web_push_topic(message: Message) -> str:
    """Return a topic of at most 32 characters.

    A longer handoff key is hashed: truncating it would make an operator's resend replace the original message.
    """
    key = message.handoff_key
    return key if len(key) <= 32 else hashlib.sha256(key.encode()).hexdigest()[:32]
