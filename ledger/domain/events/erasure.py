"""The event that records the erasure of a stream's content."""

from typing import Literal

from sendbook.ledger.domain.events.base import Intervention


class ContentErased(Intervention):
    """The content of this stream's earlier events was erased. It has no reason, which could identify the person."""

    type = "content-erased"
    cause: Literal["request", "retention", "moved"] = "request"
    # Tenants share a recipient's stream. There, this limits the erasure to one tenant's content.
    tenant: str | None = None
    # Set if an ordered delivery has an attempt in flight, which blocks its group although the key is erased.
    ordering_group: bytes | None = None
    # A short keyed digest of the erased fingerprint, so that reusing the key with other content is still a conflict.
    fingerprint: bytes | None = None
