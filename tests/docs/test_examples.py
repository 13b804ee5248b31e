"""The examples in the docs run as shown. tests/support/examples.py describes the markers that control this."""

import ast
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import typer

import sendbook
from sendbook.channels.registry import BUILT_IN_CHANNELS, get_channel_class
from sendbook.channels.settings import Retry
from sendbook.cli import build_command_group
from sendbook.config import Config
from sendbook.testing import ScriptedSink
from tests.channels.stubs.catalog import STUBS
from tests.docs.pages import PAGES, ROOT, get_page_name
from tests.support import examples as example_runner
from tests.support.examples import needs_postgres, parse_examples

# These pages start in an empty directory, and are part of the quick suite.
INTRODUCTORY_PAGES = ("README.md", "docs/quickstart.md")
PROVIDER_CLASS_NAMES = {
    name: class_name for name, (_, class_name) in BUILT_IN_CHANNELS.items() if name not in ("webhook", "webpush")
}
CREDENTIAL_SETTINGS = ("username", "password", "token")
# Provider channels and installers use default URLs, which the runner cannot replace with the sink's.
EXTERNAL_REQUEST_PATTERN = re.compile(
    rf"""type"? *[=:] *"({"|".join(PROVIDER_CLASS_NAMES)})"|"""
    rf"\b({'|'.join(PROVIDER_CLASS_NAMES.values())})\(|"
    r"(?m:^(make|.*pip install) )"
)


def write_quickstart_files(sink, directory):
    """Create the config file and ledger that the quickstart leaves in `directory`."""
    (directory / "sendbook.toml").write_text(f'[channels.orders]\ntype = "webhook"\nurl = "{sink.url}"\n')
    with sendbook.Ledger(directory / "sendbook.db", directory / "sendbook.toml") as ledger:
        ledger.send(key="order-1042-shipped", channel="orders", body='{"order": 1042}')
        ledger.work(drain=True)


def write_stub_config(stub, page, directory):
    """Write the first TOML example of `page` to `directory`, with the URL and credentials of `stub`."""
    example = next(example for example in parse_examples(page) if example.language == "toml")
    [(channel_name, settings)] = tomllib.loads(example.code)["channels"].items()
    settings = {name: value for name, value in settings.items() if name not in CREDENTIAL_SETTINGS} | stub.settings
    lines = (f"{name} = {json.dumps(value)}" for name, value in settings.items())
    (directory / "sendbook.toml").write_text("\n".join([f"[channels.{channel_name}]", *lines]))


def build_environment(home_directory):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SENDBOOK_")}
    environment |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    return environment | dict.fromkeys(("HOME", "CURL_HOME", "TMPDIR"), str(home_directory))


def check_command_arguments(arguments):
    """Raise a usage error if `arguments` contains an unknown subcommand or option."""
    command, context = build_command_group(), None
    arguments = [argument for argument in arguments if argument not in ("--help", "--version")]
    while True:
        context = typer.Context(command, context)
        _, arguments, _ = command.make_parser(context).parse_args(arguments)
        if not (arguments and hasattr(command, "commands")):
            return
        _, command, arguments = command.resolve_command(context, arguments)


def check_settings(settings):
    channels = settings.pop("channels", {})
    Config.model_validate({name: value for name, value in settings.items() if not str(value).startswith("env:")})
    for table in channels.values():
        Retry.model_validate(table.get("retry", {}))
        if table.get("type") in BUILT_IN_CHANNELS:
            assert table.keys() - get_channel_class(table["type"]).model_fields.keys() == {"type"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if get_page_name(page) in INTRODUCTORY_PAGES else pytest.mark.slow)
        for page in PAGES
        if any(example.is_executable for example in parse_examples(page))
    ],
    ids=get_page_name,
)
def test_examples_run_and_print_documented_output(page, tmp_path, request):
    for example in parse_examples(page):
        is_external = EXTERNAL_REQUEST_PATTERN.search(example.code)
        assert not (example.is_executable and is_external), (
            f'line {example.line} contacts an external host: mark it "not run"'
        )
    dsn = request.getfixturevalue("postgres_dsn") if needs_postgres(page) else ""
    (tmp_path / ".curlrc").write_text('fail\nnoproxy = "*"\n')
    with ScriptedSink() as sink, STUBS[page.stem]() if page.stem in PROVIDER_CLASS_NAMES else nullcontext() as stub:
        if stub:
            write_stub_config(stub, page, tmp_path)
        elif get_page_name(page) not in INTRODUCTORY_PAGES:
            write_quickstart_files(sink, tmp_path)
        command = [sys.executable, "-m", example_runner.__name__, page, sink.url, dsn]
        # A separate process group lets the test kill the servers that the examples start.
        process = subprocess.Popen(command, cwd=tmp_path, env=build_environment(tmp_path), start_new_session=True)
        try:
            assert process.wait(timeout=120) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_all_examples_have_valid_syntax_commands_and_settings(page):
    for example in parse_examples(page):
        if example.language == "python":
            compile(example.code, f"{page}:{example.line}", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        elif example.language == "sh":
            for arguments in re.findall(r"(?m)(?:^|[|;(&] *)sendbook (.*)", example.code.replace("\\\n", " ")):
                check_command_arguments(shlex.split(re.split(r"\|| [<>&]|\)\"?$", arguments)[0], comments=True))
        elif example.language == "toml" and not example.code.startswith("[project"):
            check_settings(tomllib.loads(example.code))
