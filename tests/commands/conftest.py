import pytest

from tests.support.fixtures import children, open_email, open_live, sink  # noqa: F401
from tests.support.ledgers import FakeProvider


@pytest.fixture
def push():
    return FakeProvider()


@pytest.fixture
def sms():
    return FakeProvider()
