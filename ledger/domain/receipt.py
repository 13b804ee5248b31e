"""The input model of a receipt."""

from typing import Literal, Self

from pydantic import model_validator

from sendbook.ledger.domain.notification import Address, ChannelName, InputModel, Key, Label
from sendbook.ledger.domain.times import Instant

ReceiptKind = Literal[
    "accepted", "delayed", "delivered", "bounced", "complained", "opted-out", "opted-in", "unreadable"
]
# These kinds imply that the provider accepted the message.
ACCEPTANCE_RECEIPT_KINDS = frozenset({"accepted", "delayed", "delivered", "bounced", "complained"})
BounceCause = Literal["invalid-address", "mailbox-full", "content-rejected", "policy", "expired", "undeliverable"]


class Receipt(InputModel):
    """A provider's report on a message after the handoff.

    It identifies the message by `id` (a delivery's ID, handoff key or key), or by `channel` and `provider_id`. A
    receipt that matches no delivery is stored. The kind "unreadable" stores an item that could not be parsed.

    A bounce suppresses the address only if `cause` is "invalid-address". An opt-out or complaint covers its message's
    category, or every category if `all_categories` is True. An opt-out covers the channel that reported it, and an
    opt-in lifts it. Both apply to `to` even if they match no delivery.

    `read_bounces` sets `is_bounce_mail`, which marks the receipt as unsigned and restricts what it matches, and
    `bounce_tag`, the tag in the returned Message-ID.
    """

    kind: ReceiptKind
    id: Key | None = None
    tenant: Label | None = None
    channel: ChannelName | None = None
    provider_id: Key | None = None
    to: Address | None = None
    cause: BounceCause | None = None
    code: str | None = None
    detail: str | None = None
    occurred_at: Instant | None = None
    event_id: Key | None = None
    all_categories: bool = False
    is_bounce_mail: bool = False
    bounce_tag: Label | None = None

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        if self.cause and self.kind != "bounced":
            raise ValueError("cause: only a bounce has one")
        if self.bounce_tag and not self.is_bounce_mail:
            raise ValueError("bounce_tag: requires is_bounce_mail, without which the tag is not verified")
        if not (self.id or self.provider_id or self.to or self.kind == "unreadable"):
            raise ValueError("a receipt needs an id, a provider_id or an address")
        return self
