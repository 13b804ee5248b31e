"""Convert a provider's verified events to receipts. A malformed event is kept for review and affects no other."""

import json
from collections.abc import Callable, Iterable
from datetime import datetime
from hashlib import sha256
from typing import Any

from sendbook.channels.email.status_codes import get_hard_bounce_cause, get_soft_bounce_cause
from sendbook.ledger.domain.outcome import clean_text
from sendbook.ledger.domain.receipt import BounceCause, Receipt

HANDOFF_KEY_TAG = "sendbook_id"
"""The name of the provider tag or metadata field that carries the handoff key."""

INCONCLUSIVE_BOUNCE_CODE = "inconclusive-bounce"
_MALFORMED_EVENT_ERRORS = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
_SES_CAUSES_BY_SUBTYPE: frozendict[str, BounceCause] = frozendict(
    {
        "Suppressed": "policy",
        "OnAccountSuppressionList": "policy",
        "MailboxFull": "mailbox-full",
        "MessageTooLarge": "content-rejected",
        "ContentRejected": "content-rejected",
        "AttachmentRejected": "content-rejected",
    }
)


def read_json_events(body: bytes | str, parse_receipts: Callable[[Any], Iterable[Receipt]]) -> list[Receipt]:
    """Return the receipts in `body`, which is one JSON event or an array of them."""
    try:
        parsed = json.loads(body)
    except ValueError, RecursionError:
        return [_build_unreadable_receipt(body if isinstance(body, str) else body.decode(errors="replace"))]
    events = parsed if isinstance(parsed, list) else [parsed]
    return [receipt for event in events for receipt in read_event(event, parse_receipts)]


def read_event(event: Any, parse_receipts: Callable[[Any], Iterable[Receipt]]) -> list[Receipt]:
    """Return the receipts of `event`. `parse_receipts` need not validate: if it raises, the event is unreadable."""
    try:
        return list(parse_receipts(event))
    except _MALFORMED_EVENT_ERRORS:
        return [_build_unreadable_receipt(json.dumps(event))]


def _build_unreadable_receipt(text: str) -> Receipt:
    digest = sha256(text.encode(errors="replace")).hexdigest()
    return Receipt(kind="unreadable", detail=clean_text(text), event_id=f"unreadable-{digest[:32]}")


def parse_event_time(value: object) -> datetime | None:
    """Parse an ISO 8601 time with an offset. Return None for an invalid one, so that the receipt is still recorded."""
    try:
        occurred_at = datetime.fromisoformat(str(value))
    except ValueError:
        return None
    return occurred_at if occurred_at.tzinfo and 1970 < occurred_at.year < 8999 else None


def is_inconclusive_bounce(bounce_type: object, subtype: object, diagnostic: str) -> bool:
    """Return True for the event by which SES and Resend report an auto-reply. A real failure has a `diagnostic`."""
    return bounce_type in ("Transient", "Temporary") and subtype in ("General", None) and not diagnostic.strip()


def get_ses_bounce_cause(bounce_type: object, subtype: object, diagnostic: str) -> BounceCause:
    """Return the cause for an SES bounce type and subtype, which Resend also uses."""
    if cause := _SES_CAUSES_BY_SUBTYPE.get(str(subtype)):
        return cause
    if bounce_type != "Permanent" or subtype not in ("General", "NoEmail", None):
        return get_soft_bounce_cause(diagnostic)
    return get_hard_bounce_cause(diagnostic)
