"""Sendbook: send notifications, retry only what is safe to retry, and show what happened to each one."""

# Lazy, so that a command that needs a few modules does not import them all.

lazy from sendbook.async_client import AsyncLedger
lazy from sendbook.audit.offline import check_proof, keygen
lazy from sendbook.channels.base import Channel
lazy from sendbook.channels.settings import Breaker, Retry
lazy from sendbook.client import Ledger
lazy from sendbook.commands.dispatch.claim import Claim
lazy from sendbook.commands.migrate import migrate
lazy from sendbook.commands.send import Sent
lazy from sendbook.commands.send_many import PartlyRefused, SentMany
lazy from sendbook.ledger.domain.errors import (
    ConfigError,
    Conflict,
    IllegalTransition,
    InvalidInput,
    NotALedger,
    NotFound,
    SendbookError,
    StoreError,
    StoreUnavailable,
)
lazy from sendbook.ledger.domain.lifecycle import Status
lazy from sendbook.ledger.domain.message import Message
lazy from sendbook.ledger.domain.notification import Attachment, Notification, Target
lazy from sendbook.ledger.domain.outcome import Outcome, OutcomeKind
lazy from sendbook.ledger.domain.receipt import Receipt
lazy from sendbook.ledger.domain.retry import Promises
lazy from sendbook.ledger.proofs.report import InconsistentLog, NotCheckpointed
lazy from sendbook.projections.engine.custom_projection import Projection, Recorded
lazy from sendbook.projections.engine.custom_runner import ProjectionHalted
lazy from sendbook.projections.queries.status import DeliveryStatus

__all__ = [
    "AsyncLedger",
    "Attachment",
    "Breaker",
    "Channel",
    "Claim",
    "ConfigError",
    "Conflict",
    "DeliveryStatus",
    "IllegalTransition",
    "InconsistentLog",
    "InvalidInput",
    "Ledger",
    "Message",
    "NotALedger",
    "NotCheckpointed",
    "NotFound",
    "Notification",
    "Outcome",
    "OutcomeKind",
    "PartlyRefused",
    "Projection",
    "ProjectionHalted",
    "Promises",
    "Receipt",
    "Recorded",
    "Retry",
    "SendbookError",
    "Sent",
    "SentMany",
    "Status",
    "StoreError",
    "StoreUnavailable",
    "Target",
    "check_proof",
    "keygen",
    "migrate",
]
