import logging
import shlex
from pathlib import Path

import pytest

from sendbook.cli import main
from tests.support.cli import CommandResult
from tests.support.fixtures import sink  # noqa: F401

CHANNEL_TEMPLATE = '[channels.{}]\ntype = "webhook"\nurl = "env:HOOK_URL"\nretry.max_attempts = 1\n'


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys, caplog, sink):  # noqa: F811
    """Return a function that runs a command line in this process. Its extra arguments are passed without splitting.

    The working directory has a config with the webhook channels "orders" and "alerts", which both send to `sink`.
    """
    monkeypatch.chdir(tmp_path)
    for name in ("SENDBOOK_DB", "SENDBOOK_CONFIG", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOOK_URL", sink.url)
    caplog.set_level(logging.WARNING, "sendbook")  # On teardown, this also reverts the level that `work` sets.
    Path("sendbook.toml").write_text(CHANNEL_TEMPLATE.format("orders") + CHANNEL_TEMPLATE.format("alerts"))

    def run_command_line(command_line, *extra_arguments):
        return CommandResult(main([*shlex.split(command_line), *extra_arguments]), *capsys.readouterr())

    return run_command_line


@pytest.fixture
def each_backend(run_cli, db, monkeypatch):
    """Run the test once per database backend, by setting SENDBOOK_DB after `run_cli` has cleared it."""
    monkeypatch.setenv("SENDBOOK_DB", db)
