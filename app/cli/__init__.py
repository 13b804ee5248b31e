"""The entry point of the `sendbook` command. A command's module is imported only when that command is used."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, override

import typer
from typer.core import TyperGroup

from sendbook.cli import output
from sendbook.cli.common_options import define_common_options, options
from sendbook.ledger.domain.errors import SendbookError, quote_value, suggest_closest_match
from sendbook.worker.interpreter import tune_interpreter

# Help heading -> command name -> "module.attribute" of the command's function or Typer group.
COMMANDS = frozendict(
    {
        "Getting started": {
            "demo": "demo.run_demo",
            "init": "starter_config.write_starter_config",
            "channels": "channels.channels_group",
        },
        "Sending": {
            "send": "send.send_notification",
            "import": "import_file.import_file",
            "work": "work.run_worker",
            "serve": "serve.serve_http",
        },
        "Status and monitoring": {
            "status": "queries.print_status",
            "history": "queries.print_history",
            "list": "queries.list_deliveries",
            "events": "queries.print_events",
            "stats": "health.print_stats",
            "doctor": "health.run_diagnostics",
        },
        "Retries, pauses and suppressions": {
            "dead-letters": "interventions.list_dead_letters",
            "retry": "interventions.retry_deliveries",
            "cancel": "interventions.cancel_deliveries",
            "pause": "flow_control.pause_channel",
            "resume": "flow_control.resume_channel",
            "holds": "flow_control.list_holds",
            "suppress": "suppressions.suppress_address",
            "unsuppress": "suppressions.unsuppress_address",
            "suppressions": "suppressions.list_suppressions",
            "inbox": "send.list_rejected_inbox_rows",
        },
        "Receipts": {
            "receipt": "receipts.record_receipt",
            "receipts": "receipts.list_unmatched_receipts",
            "bounces": "receipts.record_bounces",
        },
        "Audit and privacy": {
            "keygen": "audit.generate_signing_key",
            "checkpoint": "audit.sign_checkpoint",
            "verify": "audit.verify_ledger",
            "prove": "audit.write_proof",
            "check-proof": "audit.check_proof",
            "export": "export.export_deliveries",
            "person": "privacy.export_subject_data",
            "erase": "privacy.erase_subject_data",
        },
        "Administration": {
            "rebuild": "maintenance.rebuild_views",
            "migrate": "maintenance.migrate_ledger",
            "copy": "maintenance.copy_ledger",
            "mark-restored": "maintenance.mark_restored",
            "keys": "api_keys.keys_group",
        },
    }
)
_HEADING_BY_COMMAND = frozendict({name: heading for heading, commands in COMMANDS.items() for name in commands})


class _LazyCommandGroup(TyperGroup):
    """Builds each command on demand, and adds the common options to it and to its subcommands."""

    @override
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_HEADING_BY_COMMAND)

    @override
    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _HEADING_BY_COMMAND:
            ctx.fail(f"unknown command {quote_value(cmd_name)}.{suggest_closest_match(cmd_name, _HEADING_BY_COMMAND)}")
        command = _build_command(cmd_name)
        common_params = [param for param in self.params if param.name != "version"]
        for invocable in (command, *getattr(command, "commands", {}).values()):
            invocable.params += common_params
        return command


def _build_command(name: str) -> Any:
    heading = _HEADING_BY_COMMAND[name]
    module_name, attribute_name = COMMANDS[heading][name].split(".")
    implementation = getattr(import_module(f"sendbook.cli.{module_name}"), attribute_name)
    parent = typer.Typer(add_completion=False)
    if isinstance(implementation, typer.Typer):
        parent.add_typer(implementation, name=name, rich_help_panel=heading)
    else:
        parent.command(name, rich_help_panel=heading)(implementation)
    return typer.main.get_group(parent).commands[name]


def build_command_group() -> TyperGroup:
    context_settings = {"help_option_names": ["--help", "-h"]}
    app = typer.Typer(cls=_LazyCommandGroup, add_completion=False, context_settings=context_settings)
    app.callback()(define_common_options)
    return typer.main.get_group(app)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. Return 0 on success, 1 if it was rejected or failed, and 2 for a usage error."""
    _replace_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options.reset_to_defaults()
    try:
        return _run_command(list(sys.argv[1:] if arguments is None else arguments) or ["--help"])
    except typer.TyperException as error:
        _print_usage_error(error)
        return error.exit_code
    except typer.Abort:
        output.print_stderr("Stopped. Nothing was changed.")
    except SendbookError as error:
        output.print_stderr(str(error))
    except BrokenPipeError:
        _discard_stdout()
    except OSError as error:
        output.print_stderr(f"{error.filename or 'input or output failed'}: {error.strerror or error}.")
        _discard_stdout()
    return 1


def _run_command(arguments: list[str]) -> int:
    # Garbage collection during imports and again at exit would take a fifth of a short command's run time.
    atexit.register(gc.freeze)
    try:
        with tune_interpreter():
            exit_status = build_command_group().main(arguments, "sendbook", standalone_mode=False)
    finally:
        sys.stdout.flush()
    return int(exit_status or 0)


def _print_usage_error(error: typer.TyperException) -> None:
    context = getattr(error, "ctx", None)
    help_hint = f" See `{context.command_path} --help`." if context else ""
    # The message is empty if a group has printed its help instead.
    if message := error.format_message().replace("Value error, ", ""):
        output.print_stderr(f"{message}{'' if message.endswith(('.', '?')) else '.'}{help_hint}")


def _replace_closed_streams() -> None:
    """Open the null device in place of each standard stream that was closed, as by `<&-` or `>&-`.

    Otherwise the next file or socket would get descriptor 0, 1 or 2, and libuv aborts when it closes one of those.
    The device is write-only, so output is discarded and reads fail: closed input must not look like empty input.
    """

    def open_null_write_only(_name: str, _flags: int) -> int:
        return os.open(os.devnull, os.O_WRONLY)

    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(f"<{name}>", mode, errors="backslashreplace", opener=open_null_write_only)  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def _discard_stdout() -> None:
    """Redirect stdout to the null device. Python flushes it at exit, and would report the same error again."""
    if sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
