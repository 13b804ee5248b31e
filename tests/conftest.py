import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from sendbook import Ledger
from sendbook.testing import FakeClock
from tests.support.ledgers import FakeProvider
from tests.support.postgres import PostgresNotInstalled, TemporaryPostgres, open_postgres

# Use the same examples on every run, and no check that depends on machine load.
settings.register_profile(
    "sendbook",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("sendbook")


def _start_server_or_skip(make_server):
    with ExitStack() as stack:
        try:
            server = stack.enter_context(make_server(durable=False))
        except PostgresNotInstalled as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
        yield server


@pytest.fixture(scope="session")
def postgres():
    """The server that all tests in this process share. A test that stops a server must use `own_postgres`."""
    yield from _start_server_or_skip(open_postgres)


@pytest.fixture
def own_postgres():
    """A server for one test, which may stop, crash and restart it."""
    yield from _start_server_or_skip(TemporaryPostgres)


@pytest.fixture
def postgres_dsn(postgres):
    """The DSN of a new, empty database."""
    with postgres.open_database() as dsn:
        yield dsn


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    """A location where no ledger exists yet, once for each backend."""
    return request.getfixturevalue("postgres_dsn") if request.param == "postgres" else str(tmp_path / "sendbook.db")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public test data, which is outside the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip(f"no public test data in {directory}")
    return directory


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def provider():
    return FakeProvider()


@pytest.fixture
def open_ledger(db, clock):
    """Opens ledgers on the test's database and fake clock, and closes them afterwards."""
    with ExitStack() as stack:
        yield lambda config=None, **options: stack.enter_context(Ledger(db, config, **{"clock": clock, **options}))


@pytest.fixture
def ledger(open_ledger, provider):
    """A ledger whose channel "email" sends to `provider`."""
    return open_ledger(channels={"email": provider.make_channel()})
