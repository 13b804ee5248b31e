"""Masks personal data for principals that lack the content scope."""

import re

from sendbook.projections.queries.status import DeliveryStatus
from sendbook.projections.queries.suppressions import Suppression
from sendbook.projections.queries.unmatched_receipts import UnmatchedReceipt

_EMAIL_OR_PHONE = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w.-]+\.[^\W\d_]{2,}|\+[0-9]{7,15}")


def mask_address(address: str | None) -> str | None:
    """Return a form of `address` that distinguishes a few recipients, but cannot be used to contact one.

    URLs and tokens are masked entirely, because they can be credentials.
    """
    if address is None:
        return None
    local_part, separator, domain = address.rpartition("@")
    if separator and "/" not in address:
        return f"{local_part[:1]}•••@{domain.rstrip('>')}"
    return f"•••{address[-2:]}" if address.startswith("+") and len(address) > 7 else "•••"


def mask_identifier(identifier: str | None) -> str | None:
    """Mask each email address and phone number in a key or a ref."""
    return identifier and _EMAIL_OR_PHONE.sub(lambda match: mask_address(match[0]) or "", identifier)


def mask_status(status: DeliveryStatus) -> DeliveryStatus:
    identifiers = {"key": mask_identifier(status.key), "ref": mask_identifier(status.ref)}
    return status.model_copy(update={"to": mask_address(status.to), **identifiers})


def mask_suppression(suppression: Suppression) -> Suppression:
    return suppression.model_copy(update={"to": mask_address(suppression.to), "reason": None})


def mask_receipt(receipt: UnmatchedReceipt) -> UnmatchedReceipt:
    return receipt.model_copy(
        update={"to": mask_address(receipt.to), "id": mask_identifier(receipt.id), "detail": None}
    )
