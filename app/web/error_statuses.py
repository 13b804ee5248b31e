"""Maps Sendbook's errors to HTTP statuses and problem codes, for both the API and the console."""

from typing import NamedTuple

from sendbook.auth import ChannelNotGranted
from sendbook.channels.base import UnverifiedReceipt
from sendbook.ledger.domain.errors import Conflict, IllegalTransition, InvalidInput, NotFound, SendbookError
from sendbook.ledger.domain.suppression_rules import OperatorSuppressionError
from sendbook.ledger.proofs.report import NotCheckpointed


class ErrorStatus(NamedTuple):
    status: int
    code: str


UNAVAILABLE = ErrorStatus(503, "unavailable")
SERVER_ERROR = ErrorStatus(500, "server-error")
_CLIENT_ERRORS: frozendict[type[SendbookError], ErrorStatus] = frozendict(
    {
        Conflict: ErrorStatus(409, "conflict"),
        IllegalTransition: ErrorStatus(409, "illegal-transition"),
        NotCheckpointed: ErrorStatus(409, "not-checkpointed"),
        NotFound: ErrorStatus(404, "not-found"),
        ChannelNotGranted: ErrorStatus(403, "wrong-channel"),
        InvalidInput: ErrorStatus(422, "invalid-input"),
        OperatorSuppressionError: ErrorStatus(403, "operator-suppression"),
        # Postmark stops retrying after a 403, and the cause may be this server's configuration.
        UnverifiedReceipt: ErrorStatus(401, "unverified-receipt"),
    }
)


def classify_error(error: SendbookError) -> ErrorStatus:
    """Return the status and code for `error`. One that the client did not cause is 503 if retryable, or else 500."""
    for error_type, error_status in _CLIENT_ERRORS.items():
        if isinstance(error, error_type):
            return error_status
    return UNAVAILABLE if getattr(error, "retryable", False) else SERVER_ERROR
