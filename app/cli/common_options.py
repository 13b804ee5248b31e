"""The options that every command accepts, before or after its name."""

import os
from typing import Annotated, Any
lazy from importlib import metadata

import typer


class CommonOptions:
    """The values for the running command. Attribute names match the parameters of `define_common_options`."""

    db: str
    named_config: str | None
    """The config path from --config or SENDBOOK_CONFIG, or None if neither is set."""
    json: bool

    def reset_to_defaults(self) -> None:
        self.db = os.environ.get("SENDBOOK_DB") or "sendbook.db"
        self.named_config = os.environ.get("SENDBOOK_CONFIG") or None
        self.json = False

    @property
    def config_path(self) -> str:
        return "sendbook.toml" if self.named_config is None else self.named_config


options = CommonOptions()


def _store_option_value(param: typer.CallbackParam, value: Any) -> None:
    # An option that is omitted after the command's name must not override one that was set before it.
    if value not in (None, False):
        setattr(options, str(param.name), value)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"sendbook {metadata.version('sendbook')}")
        raise typer.Exit


def _build_option(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(
        name,
        help=help,
        metavar=metavar,
        callback=_store_option_value,
        expose_value=False,
        rich_help_panel="Common options",
    )


# Typer shows this function's docstring as the program's description.
def define_common_options(
    db: Annotated[
        str | None,
        _build_option("--db", "A SQLite file or PostgreSQL address. Else SENDBOOK_DB, or sendbook.db.", "DB"),
    ] = None,
    named_config: Annotated[
        str | None, _build_option("--config", "The settings. Else SENDBOOK_CONFIG, or sendbook.toml.", "FILE")
    ] = None,
    json: Annotated[bool, _build_option("--json", "Print one JSON object, or JSON Lines for a listing.")] = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Send notifications, retry only what is safe to retry, and show what happened to each."""
