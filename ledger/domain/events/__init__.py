"""The events of the log.

An event holds no personal data or secret. If it has content, `digest` is the salted digest of that content, which is
stored separately. Times are milliseconds since the Unix epoch.

Type names, field names and defaults are stored data and can never change: the stored form omits default values.
"""

from sendbook.ledger.domain.events.base import EVENT_TYPES, Event, Intervention
from sendbook.ledger.domain.events.channel import (
    AlertCleared,
    AlertRaised,
    BreakerClosed,
    BreakerEvent,
    BreakerOpened,
    BreakerProbed,
    ChannelEvent,
    ChannelPaused,
    ChannelResumed,
    ChannelServed,
    ChannelUnserved,
    OpenBreakerEvent,
)
from sendbook.ledger.domain.events.delivery import (
    Acknowledged,
    AttemptFailed,
    AttemptReleased,
    AttemptStarted,
    AttemptUncertain,
    Cancelled,
    DeadLettered,
    DeliveryRestored,
    Expired,
    Failure,
    Fallback,
    FallbackStarted,
    IntentRecorded,
    LookupRecorded,
    RetryAuthorized,
    RetryScheduled,
    SinkAccepted,
    StepExtended,
    Suppressed,
)
from sendbook.ledger.domain.events.erasure import ContentErased
from sendbook.ledger.domain.events.receipt import ReceiptEventBase, ReceiptMatched, ReceiptRecorded, ReceiptUnmatched
from sendbook.ledger.domain.events.recipient import OptInRecorded, RecipientSuppressed, SuppressionLifted
from sendbook.ledger.domain.events.repeated_key import ConflictRefused, DuplicateIgnored, RepeatedKeyEvent

__all__ = [
    "EVENT_TYPES",
    "Acknowledged",
    "AlertCleared",
    "AlertRaised",
    "AttemptFailed",
    "AttemptReleased",
    "AttemptStarted",
    "AttemptUncertain",
    "BreakerClosed",
    "BreakerEvent",
    "BreakerOpened",
    "BreakerProbed",
    "Cancelled",
    "ChannelEvent",
    "ChannelPaused",
    "ChannelResumed",
    "ChannelServed",
    "ChannelUnserved",
    "ConflictRefused",
    "ContentErased",
    "DeadLettered",
    "DeliveryRestored",
    "DuplicateIgnored",
    "Event",
    "Expired",
    "Failure",
    "Fallback",
    "FallbackStarted",
    "IntentRecorded",
    "Intervention",
    "LookupRecorded",
    "OpenBreakerEvent",
    "OptInRecorded",
    "ReceiptEventBase",
    "ReceiptMatched",
    "ReceiptRecorded",
    "ReceiptUnmatched",
    "RecipientSuppressed",
    "RepeatedKeyEvent",
    "RetryAuthorized",
    "RetryScheduled",
    "SinkAccepted",
    "StepExtended",
    "Suppressed",
    "SuppressionLifted",
]
