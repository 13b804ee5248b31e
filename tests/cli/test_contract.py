"""Behaviour that all commands share: help, common options, exit statuses, escaping and imports."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from sendbook.cli import COMMANDS
from sendbook.testing import SinkReply

QUERIES = ["status k", "history k", "list", "events", "dead-letters", "suppressions", "holds", "inbox", "receipts"]
SEND = "send --key k --channel orders --body hello"


def test_help_lists_every_command_and_each_accepts_common_options(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    help_words = run_cli("--help").out.split()
    for name in (name for group in COMMANDS.values() for name in group):
        command_help = run_cli(f"{name} --help")
        assert name in help_words
        assert command_help.status == 0
        assert {"--db", "--config", "--json"} <= set(command_help.out.split())


def test_package_runs_as_module_and_accepts_short_help_option():
    assert "--as-of" in subprocess.check_output([sys.executable, "-m", "sendbook", "status", "-h"], text=True)


def test_option_precedence_is_after_command_then_before_command_then_environment(run_cli, monkeypatch):
    run_cli(SEND)
    monkeypatch.setenv("SENDBOOK_DB", "environment.db")
    run_cli(SEND)
    run_cli(f"--db before.db {SEND}")
    assert run_cli(f"--json --db unused.db {SEND} --db after.db").json["duplicate"] is False
    assert {path.stem for path in Path().glob("*.db")} == {"sendbook", "environment", "before", "after"}


def test_config_path_comes_from_option_in_either_position_or_environment(run_cli, monkeypatch):
    Path("sendbook.toml").rename("other.toml")
    assert "sendbook init" in run_cli(SEND).get_error_line()
    assert not Path("sendbook.db").exists()
    assert run_cli(f"--config other.toml {SEND}").status == run_cli(f"{SEND} --config other.toml").status == 0
    monkeypatch.setenv("SENDBOOK_CONFIG", "other.toml")
    assert run_cli(SEND).status == 0
    assert run_cli(f"{SEND} --config typo.toml").get_error_line() == "typo.toml: No such file or directory."


@pytest.mark.parametrize("command_line", [*QUERIES, "rebuild", "cancel k", "retry k", "resume orders"])
def test_command_on_existing_data_does_not_create_ledger(run_cli, command_line):
    assert "there is no ledger at sendbook.db" in run_cli(command_line).get_error_line()
    assert not Path("sendbook.db").exists()


@pytest.mark.parametrize("command_line", ["pause *", "suppress a@example.test"])
def test_pause_and_suppress_fail_in_directory_without_config_or_ledger(run_cli, command_line):
    Path("sendbook.toml").unlink()
    assert "there is no ledger" in run_cli(command_line).get_error_line()


def test_query_creates_no_schema_in_empty_postgres_database(run_cli, postgres_dsn):
    for _ in range(2):
        assert "holds no Sendbook ledger" in run_cli("list --db", postgres_dsn).get_error_line()


def test_commands_that_do_not_send_need_no_channel_secrets(run_cli, monkeypatch):
    run_cli(SEND)
    monkeypatch.delenv("HOOK_URL")
    for command_line in [*QUERIES, "rebuild", "pause orders", "resume orders", "suppress a@example.test", "cancel k"]:
        assert run_cli(command_line).status == 0, command_line
    assert run_cli("status other").get_error_line() == 'no delivery has the ID or key "other".'
    assert '"HOOK_URL" is not set' in run_cli(SEND).get_error_line()


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("histroy k", 'Did you mean "history"?'),
        ("list -x", "No such option: -x. See `sendbook list --help`."),
        ("status", "Missing argument"),
        ("list --status lost", "is not one of"),
        (f"inbox --limit {2**63}", "--limit"),
        ("send --kye k", "--key"),
        ("cancel", "give an ID, or a filter"),
        ("retry k --channel orders", "--channel is for many"),
        ("retry --channel orders --to a@example.test", "need an ID"),
        ("suppress", "give one address"),
    ],
)
def test_usage_error_prints_one_line_and_exits_2(run_cli, command_line, expected):
    assert expected in run_cli(command_line).get_error_line(2)


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("send --key k --channel ordres --body b", 'Did you mean "orders"?'),
        ("send --key k --channel orders", "some content is required"),
        ("send --key k --channel orders --data {", "data: not valid JSON"),
        ("send --key k --channel orders --body-file missing.txt", "missing.txt: No such file"),
        ("send --key k --channel orders --body \udcff", "body: must be valid Unicode"),
        (f"{SEND} --send-at 2027-01-31T09:00", "send_at: needs a time zone"),
        (f"{SEND} --db no/such/directory.db", "can't create no/such/directory.db"),
        ("list --db sendbook.toml", "sendbook.toml"),
        ("list --since yesterday", "since: must be a date and time"),
        ("events --after -1", "after: must be a position"),
        ("status \udcff", "no delivery has"),
        ("rebuild delivries", 'Did you mean "deliveries"?'),
        ("pause ordres", 'Did you mean "orders"?'),
        ("init", "exists already"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_1(run_cli, command_line, expected):
    run_cli("migrate")
    result = run_cli(command_line, "--json")
    assert expected in result.get_error_line()
    assert result.out == ""


def test_database_connection_error_omits_password(run_cli):
    with socket.socket() as bound_socket:  # It never listens, so connections are refused.
        bound_socket.bind(("127.0.0.1", 0))
        port = bound_socket.getsockname()[1]
        error_line = run_cli(f"work --db postgresql://app:hunter2@127.0.0.1:{port}/ledger").get_error_line()
    assert str(port) in error_line
    assert "hunter2" not in error_line


def test_untrusted_strings_are_not_interpreted_as_markup_or_escape_sequences(run_cli, sink):
    key, reason = "[bold]k[/red] :smile: \u202e", "why\x1b[2J\x9b\nnot"
    sink.script(SinkReply(400, body="\x1b]0;title\x07[link=x]"))
    run_cli("send --channel orders --body b --key", key)
    run_cli("work --drain")
    run_cli("suppress a@example.test --reason", reason)
    queries = [["list"], ["status", key], ["history", key], ["suppressions"]]
    text_output = "".join(run_cli(*arguments).out for arguments in queries)
    assert text_output.count("[bold]k[/red] :smile: \\u202e") == 2
    assert text_output.replace("\n", "").isprintable()
    json_result = run_cli("suppressions --json")
    assert json_result.out.strip().isprintable()
    assert json_result.json["reason"] == reason


def test_status_imports_no_adapter_server_worker_or_unused_driver(run_cli):
    run_cli(SEND)
    program = "import sys; from sendbook.cli import main; sys.exit(main(['status', 'k']) or print(*sys.modules))"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    unused_libraries = {"psycopg", "pyreqwest", "uvloop", "fastapi", "starlette", "cryptography"}
    assert not modules & {*unused_libraries, "sendbook.channels.webhook", "sendbook.worker.worker"}
    targets = [target for group in COMMANDS.values() for target in group.values()]
    command_modules = {f"sendbook.cli.{target.partition('.')[0]}" for target in targets}
    assert modules & command_modules == {"sendbook.cli.queries"}
