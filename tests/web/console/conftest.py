from contextlib import ExitStack
from itertools import count

import pytest
from starlette.testclient import TestClient

from sendbook import Outcome, Retry, keygen
from sendbook.web import create_app
from tests.web.console.console_client import ConsoleClient


@pytest.fixture
def db(request, tmp_path):
    """SQLite, unless a test parametrizes this fixture. The console contains no SQL."""
    uses_postgres = getattr(request, "param", "sqlite") == "postgres"
    return request.getfixturevalue("postgres_dsn") if uses_postgres else str(tmp_path / "sendbook.db")


@pytest.fixture
def public_key(tmp_path):
    return keygen(tmp_path / "sendbook.key")


@pytest.fixture
def ledger(open_ledger, provider, public_key, tmp_path):
    no_retries = Retry(max_attempts=1, max_uncertain_resends=0)
    no_retry_channel = provider.make_channel(retry=no_retries, breaker={"failures": 0})
    return open_ledger(
        {"checkpoints": {"key": str(tmp_path / "sendbook.key")}},
        channels={"email": provider.make_channel(), "once": no_retry_channel},
    )


@pytest.fixture
def make_anonymous_client(ledger):
    """Return a factory for clients without a session."""
    with ExitStack() as stack:
        yield lambda: ConsoleClient(stack.enter_context(TestClient(create_app(ledger))))


@pytest.fixture
def make_signed_in_client(ledger, make_anonymous_client):
    """Return a factory for clients that are signed in with a new API key, named key-1, key-2 and so on."""
    key_numbers = count(1)

    def make_client(*scopes, tenant=None, channels=None):
        """A tenant's key is granted every channel, unless `channels` is given."""
        client = make_anonymous_client()
        channels = list(ledger.channels) if tenant and channels is None else channels
        assert (
            client.sign_in(
                ledger.create_key(f"key-{next(key_numbers)}", scopes, tenant=tenant, channels=channels)
            ).status
            == 200
        )
        return client

    return make_client


@pytest.fixture
def admin(make_signed_in_client):
    return make_signed_in_client("admin")


@pytest.fixture
def create_dead_letter(ledger, provider):
    """Return a function that dead-letters a delivery on the channel "once", and returns its ID."""

    def create_dead_letter(key, outcome=None, **fields):
        provider.script_outcomes(key, outcome or Outcome.transient("http-503"))
        sent = ledger.send(**{"key": key, "channel": "once", "to": f"{key}@example.com", "body": "Hello", **fields})
        ledger.work(drain=True)
        return ledger.status(sent.id).id

    return create_dead_letter
