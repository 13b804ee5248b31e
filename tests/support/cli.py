"""Runs the `sendbook` command in a child process, and parses a command's output."""

import json
import subprocess
import sys
from typing import NamedTuple

from tests.support.waiting import TIMEOUT_SECONDS

# Tests that a shell runs in the background inherit an ignored SIGINT, and so would the command.
_RESTORE_SIGINT = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
COMMAND = [sys.executable, "-c", f"{_RESTORE_SIGINT}; import sys; from sendbook.cli import main; sys.exit(main())"]


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        """Stdout, parsed as JSON Lines."""
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        """Stdout, parsed as exactly one line of JSON."""
        [value] = self.lines
        return value

    def get_error_line(self, expected_status=1):
        """Assert that the command exited with `expected_status` and wrote one line to stderr. Return that line."""
        [line] = self.err.splitlines()
        assert self.status == expected_status
        return line


def start_command(*arguments, **popen_options):
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *arguments], **defaults | popen_options)


def wait_for_command(process, input=None):
    """Write `input` to the process, wait for it to exit, and return its result. Kill it after a timeout."""
    try:
        stdout, stderr = process.communicate(input, timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    return CommandResult(process.returncode, stdout, stderr)
