"""Fixtures for tests that use real time, processes and sockets. A directory's conftest.py imports them."""

from functools import partial

import pytest

from sendbook.testing import ScriptedSink
from tests.support.processes import ChildProcesses


@pytest.fixture
def sink():
    with ScriptedSink() as sink:
        yield sink


@pytest.fixture
def children():
    with ChildProcesses() as children:
        yield children


@pytest.fixture
def open_live(open_ledger):
    """Like `open_ledger`, with the system clock."""
    return partial(open_ledger, clock=None)


@pytest.fixture
def open_email(open_ledger, provider):
    """Open a ledger whose channel "email" has `settings` and sends to `provider`."""
    return lambda config=None, **settings: open_ledger(config, channels={"email": provider.make_channel(**settings)})
