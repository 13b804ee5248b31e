"""The events of a recipient's suppressions."""

from typing import Literal

from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.events.base import Event, Intervention

# "provider" marks an opt-out that an opt-in can lift, and "tenant" an entry that a tenant's own API key added.
SuppressionOrigin = Literal["provider", "tenant"]


class RecipientSuppressed(Intervention):
    """An address was added to the suppression list. A `category` of None covers all categories.

    With neither `medium` nor `channel`, it covers every channel. `receipt` is the identity of an unmatched opt-out
    whose match will narrow this entry. `occurred_at` is the time of a provider's opt-out. The event replaces an entry
    that has the same scope, `source`, `origin` and `receipt`.
    """

    type = "recipient-suppressed"
    source: str
    tenant: str | None = None
    all_tenants: bool = False
    category: str | None = None
    medium: Medium | None = None
    channel: str | None = None
    suppression_group: str | None = None
    origin: SuppressionOrigin | None = None
    receipt: bytes | None = None
    occurred_at: int | None = None


class SuppressionLifted(Intervention):
    """The suppression with exactly this scope, `source`, `origin` and `receipt` was removed.

    If `source` is None, all suppressions with this scope were. `cause` is None if `actor` requested it.
    """

    type = "suppression-lifted"
    tenant: str | None = None
    all_tenants: bool = False
    category: str | None = None
    medium: Medium | None = None
    channel: str | None = None
    suppression_group: str | None = None
    source: str | None = None
    origin: SuppressionOrigin | None = None
    receipt: bytes | None = None
    cause: Literal["opted-in", "receipt-matched"] | None = None


class OptInRecorded(Event):
    """A provider reported that the recipient opted in, so an opt-out from before `occurred_at` is stale.

    A `tenant` of None covers all tenants.
    """

    type = "opt-in-recorded"
    occurred_at: int
    tenant: str | None = None
    channel: str | None = None
    suppression_group: str | None = None
