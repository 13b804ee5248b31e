"""Channels send a message and return an outcome. Each adapter is imported on first use."""

from typing import TYPE_CHECKING

from sendbook.channels.base import Channel, ReceiptRequest, UnverifiedReceipt
from sendbook.channels.settings import Breaker, Retry
lazy from sendbook.channels.function import FunctionChannel
lazy from sendbook.channels.registry import BUILT_IN_CHANNELS as _BUILT_IN_CHANNELS
lazy from sendbook.channels.registry import get_channel_class as _get_channel_class

if TYPE_CHECKING:
    from sendbook.channels.chat.apprise import Apprise as Apprise
    from sendbook.channels.email.postmark import Postmark as Postmark
    from sendbook.channels.email.resend import Resend as Resend
    from sendbook.channels.email.ses import Ses as Ses
    from sendbook.channels.email.smtp import Smtp as Smtp
    from sendbook.channels.push.fcm import Fcm as Fcm
    from sendbook.channels.push.ntfy import Ntfy as Ntfy
    from sendbook.channels.push.webpush import WebPush as WebPush
    from sendbook.channels.sms.twilio import Twilio as Twilio
    from sendbook.channels.webhook import Webhook as Webhook

# The adapters are omitted, so that a star import requires no extra.
__all__ = ["Breaker", "Channel", "FunctionChannel", "ReceiptRequest", "Retry", "UnverifiedReceipt"]

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelled name.

    def __getattr__(name: str) -> type[Channel]:
        """Import an adapter. Unlike `lazy from`, this reports a missing extra with its install command."""
        for type_name, built_in in _BUILT_IN_CHANNELS.items():
            if built_in.class_name == name:
                return _get_channel_class(type_name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
