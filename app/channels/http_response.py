"""An HTTP response, and the mapping from its status to an outcome."""

import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from sendbook.ledger.domain.outcome import Outcome, OutcomeKind

_SECONDS_PATTERN = re.compile(r"[0-9]+(\.[0-9]{1,9})?")
_OUTCOME_KINDS_BY_STATUS = frozendict(
    {
        401: OutcomeKind.CHANNEL_FAULT,
        402: OutcomeKind.CHANNEL_FAULT,
        403: OutcomeKind.CHANNEL_FAULT,
        404: OutcomeKind.CHANNEL_FAULT,
        405: OutcomeKind.CHANNEL_FAULT,
        407: OutcomeKind.CHANNEL_FAULT,
        408: OutcomeKind.TRANSIENT,
        409: OutcomeKind.TRANSIENT,
        425: OutcomeKind.TRANSIENT,
        429: OutcomeKind.RATE_LIMITED,
        503: OutcomeKind.TRANSIENT,
    }
)
_OUTCOME_KINDS_BY_STATUS_CLASS = frozendict(
    {2: OutcomeKind.ACCEPTED, 3: OutcomeKind.CHANNEL_FAULT, 4: OutcomeKind.CONTENT_REJECTED}
)


def classify_provider_status(status: int) -> OutcomeKind:
    """Return the outcome kind for `status`. A 5xx other than 503 is uncertain: no provider guarantees it unsent."""
    kind = _OUTCOME_KINDS_BY_STATUS.get(status)
    return kind or _OUTCOME_KINDS_BY_STATUS_CLASS.get(status // 100, OutcomeKind.UNCERTAIN)


def parse_retry_after(value: str | None) -> float | None:
    """Return the delay in seconds from a number or an HTTP date, or None if `value` is invalid or in the past."""
    if not value or len(value := value.strip()) > 64:
        return None
    try:
        if _SECONDS_PATTERN.fullmatch(value):
            seconds = float(value)
        elif date := parsedate_tz(value):
            seconds = mktime_tz(date) - time.time()
        else:
            return None
    except ValueError, OverflowError:
        return None
    return seconds if seconds > 0 else None


@dataclass(slots=True)
class HttpResponse:
    """`body` is truncated at the size limit. If reading it failed, it is empty and `broken` is set; `status` holds."""

    status: int
    body: bytes
    _get_header: Callable[[str], str | None]
    broken: bool = False

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    def header(self, name: str) -> str | None:
        """Return the first header called `name`, or None if it is missing or not ASCII."""
        try:
            return self._get_header(name)
        except ValueError:
            return None

    def json(self) -> dict[str, Any]:
        """Return the body's JSON object, or an empty dict if the body is anything else."""
        try:
            parsed = json.loads(self.body)
        except ValueError, RecursionError:
            return {}
        return parsed if isinstance(parsed, dict) else {}

    def accepted(self, provider_id: object) -> Outcome:
        """Return an accepted outcome. `provider_id` is ignored unless it is a non-empty string."""
        return Outcome.accepted(provider_id if isinstance(provider_id, str) and provider_id else None)

    def outcome(self, kind: OutcomeKind | None = None, code: str | None = None, detail: str | None = None) -> Outcome:
        """Return an outcome with this response's Retry-After. Omitted arguments come from the status and the body."""
        return Outcome(
            kind or classify_provider_status(self.status),
            code or f"http-{self.status}",
            detail or self.text or None,
            retry_after=parse_retry_after(self.header("retry-after")),
        )
