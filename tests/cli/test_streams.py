"""Commands whose standard streams are closed, broken pipes or terminals."""

import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.cli import COMMAND, CommandResult, start_command, wait_for_command
from tests.support.waiting import TIMEOUT_SECONDS

SEND = "send --key k --channel orders --body hello"


def run_with_redirections(redirections, command_line):
    command = ["sh", "-c", f'exec "$@" {redirections}', "sh", *COMMAND, *command_line.split()]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    return CommandResult(process.returncode, process.stdout, process.stderr)


def test_broken_stdout_pipe_prints_no_error(run_cli):
    run_cli(SEND)
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    commands = (["list"], ["events", "--json", "--follow"])
    processes = [start_command(*arguments, stdout=write_fd) for arguments in commands]
    os.close(write_fd)
    assert [wait_for_command(process).err for process in processes] == ["", ""]


def test_worker_delivers_with_all_standard_streams_closed(run_cli, sink):
    run_cli(SEND)
    assert run_with_redirections("<&- >&- 2>&-", "work --drain").status == 0
    assert len(sink.accepted) == 1


def test_output_to_closed_stream_is_discarded_and_not_sent_to_other_stream(run_cli):
    run_cli(SEND)
    assert run_with_redirections(">&-", "status k") == (0, "", "")
    assert run_with_redirections("2>&-", "status other --json") == (1, "", "")


def test_closed_stdin_is_neither_empty_input_nor_confirmation(run_cli):
    run_cli(SEND)
    assert "standard input can't be read" in run_with_redirections("<&-", "import - --format jsonl").get_error_line()
    assert "Add --yes" in run_with_redirections("<&-", "cancel --status queued").get_error_line()


def test_progress_goes_to_stderr_terminal_and_stdout_stays_json(run_cli):
    Path("rows.csv").write_text("key,channel,body\na,orders,b\n")
    controller_fd, terminal_fd = pty.openpty()
    process = start_command("import", "rows.csv", "--json", stderr=terminal_fd, env={**os.environ, "TERM": "xterm"})
    os.close(terminal_fd)
    terminal_output = b""
    # On Linux, a read after the terminal has closed fails with EIO.
    with open(controller_fd, "rb", buffering=0) as controller, suppress(OSError):
        while chunk := controller.read(4096):
            terminal_output += chunk
    assert wait_for_command(process).json["recorded"] == 1
    assert b"Checking" in terminal_output
    assert b"Recording" in terminal_output
