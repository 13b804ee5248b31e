"""Receipt routes that require an API key. Provider callbacks are in signed.py."""

from typing import Literal

from pydantic import BaseModel

from sendbook.ledger.domain.receipt import Receipt
from sendbook.projections.queries.unmatched_receipts import UnmatchedReceipt
from sendbook.web.auth import Caller, create_authenticated_router, require_scope
from sendbook.web.masking import mask_receipt
from sendbook.web.routes.models import RequestModel
from sendbook.web.routes.pagination import Cursor, Page, PageSize, build_page

router = create_authenticated_router("Receipts")


class ReceiptBody(Receipt, RequestModel):
    """Identifies the message by `id` (an ID, handoff key or key), or by `channel` and `provider_id`."""


class ReceiptResult(BaseModel):
    """`id` is the matched delivery. `suppresses` is true if the receipt is grounds for suppressing the address."""

    result: Literal["recorded", "duplicate", "unmatched"]
    id: str | None
    suppresses: bool


# Closed to tenant keys: a receipt can identify any delivery, and an unmatched one can match any tenant's later.
@router.post("/receipts", name="record_receipt", openapi_extra=require_scope("operate", whole_ledger=True))
def record_receipt(caller: Caller, receipt: ReceiptBody) -> ReceiptResult:
    """Record a receipt from a provider or a receiver. It may arrive early, late or more than once."""
    return ReceiptResult(**caller.ledger.receipt(receipt)._asdict())


@router.get("/receipts/unmatched", name="unmatched_receipts", openapi_extra=require_scope("read", whole_ledger=True))
def list_unmatched_receipts(caller: Caller, after: Cursor = 0, limit: PageSize = 100) -> Page[UnmatchedReceipt]:
    """List the receipts that match no delivery or could not be parsed, oldest first."""
    receipts = caller.ledger.unmatched_receipts(after=after)
    if not caller.principal.reads_content:
        receipts = map(mask_receipt, receipts)
    return build_page(receipts, limit, lambda receipt: receipt.position)
