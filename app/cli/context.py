"""What a command runs with: its ledger, its config file, the user's confirmation and optional dependencies."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Literal

import typer

from sendbook.cli import output
from sendbook.cli.common_options import options
from sendbook.commands.channel_policy import UnknownChannel
from sendbook.config import ConfigSource, read_config_without_channels
from sendbook.ledger.domain.errors import ConfigError, InvalidInput, NotFound
lazy from sendbook.client import Ledger

type ConfigScope = Literal["none", "settings", "channels"]


def find_config_path() -> str | None:
    """Return the config path, or None if the default file is absent. An explicit path is returned even if absent."""
    is_explicit = options.named_config is not None
    return options.config_path if is_explicit or os.path.exists(options.config_path) else None


def require_config_path() -> str:
    if (path := find_config_path()) is None:
        raise ConfigError(f"there is no {options.config_path} to name the channels. `sendbook init` writes one.")
    return path


def open_ledger(config_scope: ConfigScope = "none", *, create: bool = False) -> Ledger:
    """Open the ledger with as much of the config file as `config_scope` selects.

    "settings" loads everything except the channels. "channels" also imports their adapters and reads their secrets.
    """
    path = None if config_scope == "none" else find_config_path()
    config: ConfigSource = path
    if config_scope == "settings" and path is not None:
        config = read_config_without_channels(path)
    return Ledger(options.db, config, create=create)


def open_ledger_for_address(to: object, *, create: bool = False) -> Ledger:
    """Open the ledger with its channels if `to` is set, because a channel may normalize the address.

    If the channels fail to load, as when a secret is missing, open it without them. The ledger then rejects only
    addresses that it cannot normalize by itself.
    """
    with suppress(ConfigError):
        return open_ledger("channels" if to else "none", create=create)
    return open_ledger(create=create)


def open_ledger_for_sending() -> Ledger:
    return Ledger(options.db, require_config_path(), create=True)


def query_ledger[T](query: Callable[[Ledger], T], *, create: bool = False) -> T:
    """Return the result of `query`, loading the channels and their secrets only if it fails without them.

    They are needed only for a row that is still in the inbox, or for a channel that has never been used.
    """
    try:
        with open_ledger(create=create) as ledger:
            return query(ledger)
    except (NotFound, UnknownChannel) as lookup_error:
        try:
            with open_ledger("channels") as ledger:
                return query(ledger)
        except ConfigError as config_error:
            raise (lookup_error if isinstance(lookup_error, NotFound) else config_error) from None


def is_create_allowed() -> bool:
    """Return whether a pause or suppression may create a ledger. In the wrong directory, it must not seem to work."""
    return find_config_path() is not None


def require_confirmation(preview: str) -> None:
    """Show `preview` and prompt the user. Raise if they decline, or if stdin is not a terminal."""
    if not sys.stdin.isatty():
        raise InvalidInput(f"{preview} Nothing was changed. Add --yes to go ahead.")
    typer.confirm(f"{output.format_value(preview)} Go ahead?", abort=True, err=True)


def require_server_extra() -> None:
    """Raise ConfigError if a dependency of the HTTP service is missing. Call this before using a lazy import of it."""
    try:
        import_module("sendbook.web.server")
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"this command needs the module {error.name}, which is not installed. "
            'In a clone of Sendbook, run: pip install ".[server]"'
        ) from None


@contextmanager
def freeze_heap() -> Iterator[None]:
    """Exclude existing objects from garbage collection during long work: those made at start-up live until exit."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
