import pytest

from sendbook.ledger.store.backends.connect import connect_database
from sendbook.ledger.store.store import Store


@pytest.fixture
def store(db):
    store = Store(connect_database(db, create=True), create=True)
    yield store
    store.database.close()
