from contextlib import ExitStack
from itertools import count

import pytest

from tests.web.helpers import create_http_client, run_server_in_thread


@pytest.fixture
def start_server():
    """Return a function that starts a server for the rest of the test, and returns a client factory for it.

    The factory creates an API key with the given scopes. Without scopes, its client is unauthenticated.
    """
    key_numbers = count(1)
    with ExitStack() as stack:

        def start_server(ledger, **options):
            url = stack.enter_context(run_server_in_thread(ledger, **options))

            def make_client(*scopes, tenant=None, name=None, channels=None):
                """A tenant's key is granted every channel, unless `channels` is given."""
                options = {
                    "tenant": tenant,
                    "channels": list(ledger.channels) if tenant and channels is None else channels,
                }
                key = ledger.create_key(name or f"key-{next(key_numbers)}", scopes, **options) if scopes else None
                return stack.enter_context(create_http_client(url, key))

            return make_client

        yield start_server


@pytest.fixture
def make_client(ledger, start_server):
    return start_server(ledger)


@pytest.fixture
def api(make_client):
    """A client with an admin key that is named "ops"."""
    return make_client("admin", name="ops")
