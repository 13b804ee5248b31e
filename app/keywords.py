"""The types of the arguments that Ledger's methods accept in place of a model, before validation."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from random import Random
from typing import Any, TypedDict

from sendbook.config import ChannelSource
from sendbook.ledger.domain.notification import Attachment, Notification, Target
from sendbook.ledger.domain.receipt import BounceCause, Receipt, ReceiptKind
from sendbook.ledger.store.backends.base import Clock

type NotificationLike = Notification | Mapping[str, Any]
type ReceiptLike = Receipt | Mapping[str, Any]


class ExportFilters(TypedDict, total=False):
    """`since` and `until` bound the time of recording. With `as_of`, statuses are those known at that time."""

    since: datetime | str | None
    until: datetime | str | None
    tenant: str | None
    channel: str | None
    category: str | None
    as_of: datetime | str | None


class LedgerOptions(TypedDict, total=False):
    channels: Mapping[str, ChannelSource] | None
    create: bool
    clock: Clock | None
    random: Random | None


class NotificationFields(TypedDict, total=False):
    key: str
    channel: str | None
    to: str | None
    subject: str | None
    body: str | None
    html: str | None
    data: Any
    attachments: Sequence[Attachment | Mapping[str, Any]]
    kind: str | None
    tenant: str | None
    ref: str | None
    category: str | None
    priority: int
    ordering_key: str | None
    sequence: int | None
    send_at: datetime | str | None
    expires_at: datetime | str | None
    targets: Sequence[Target | Mapping[str, Any]]
    fallback: bool
    fallback_if_uncertain: bool
    traceparent: str | None


class ReceiptFields(TypedDict, total=False):
    kind: ReceiptKind
    id: str | None
    tenant: str | None
    channel: str | None
    provider_id: str | None
    to: str | None
    cause: BounceCause | None
    code: str | None
    detail: str | None
    occurred_at: datetime | str | None
    event_id: str | None
    all_categories: bool
    is_bounce_mail: bool
    bounce_tag: str | None


class Filters(TypedDict, total=False):
    status: str | None
    channel: str | None
    tenant: str | None
    category: str | None
    cause: str | None
    to: str | None
    ref: str | None
    key: str | None
    provider_id: str | None
    destination: str | None
    since: datetime | str | None
    until: datetime | str | None
    after: int | None
    limit: int | None
    newest_first: bool
