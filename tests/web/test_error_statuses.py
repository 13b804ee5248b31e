import pytest

from sendbook import Conflict, IllegalTransition, InvalidInput, NotCheckpointed, NotFound, StoreError, StoreUnavailable
from sendbook.channels.base import UnverifiedReceipt
from sendbook.web.error_statuses import classify_error


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (UnverifiedReceipt(), 401, "unverified-receipt"),
        (NotFound(), 404, "not-found"),
        (Conflict("id", "key"), 409, "conflict"),
        (IllegalTransition("id", "delivered", "reason"), 409, "illegal-transition"),
        (NotCheckpointed(), 409, "not-checkpointed"),
        (InvalidInput(), 422, "invalid-input"),
        (StoreError(), 500, "server-error"),
        (StoreUnavailable(), 503, "unavailable"),
    ],
)
def test_error_maps_to_documented_status_and_code(error, status, code):
    assert classify_error(error) == (status, code)
