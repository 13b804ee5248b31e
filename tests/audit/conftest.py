import shlex

import pytest

from sendbook import keygen
from sendbook.cli import main
from tests.audit.helpers import populate_ledger
from tests.support.cli import CommandResult


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    """Keys and checkpoints are written to the working directory by default."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def public_key():
    return keygen()


@pytest.fixture
def populated_ledger(ledger, provider, clock):
    """A ledger with deliveries in several statuses, receipts, suppressions and a repeated key."""
    populate_ledger(ledger, provider, clock)
    return ledger


@pytest.fixture
def run_cli(db, monkeypatch, capsys):
    monkeypatch.setenv("SENDBOOK_DB", db)
    monkeypatch.delenv("SENDBOOK_CONFIG", raising=False)
    return lambda command_line, *arguments: CommandResult(
        main([*shlex.split(command_line), *arguments]), *capsys.readouterr()
    )
