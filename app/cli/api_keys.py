"""The `keys` commands: API keys, and sign-in links for the console."""

from typing import Annotated

import typer

from sendbook.cli import context, output, parameters
from sendbook.cli.parameters import DEFAULT_PORT, build_option
lazy from sendbook.web.server import build_sign_in_link

keys_group = typer.Typer(help="Manage the keys of the HTTP API and the console.", no_args_is_help=True)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="Who or what holds it. Events show this as their actor.")]
_Tenant = Annotated[str | None, build_option("Restrict it to this tenant's data.", "NAME")]
_SCOPE_OPTION = build_option(
    "send, read, content, retry, operate or admin. Repeat it, or use commas.", "SCOPE", "--scope"
)
_CHANNEL_OPTION = build_option("A channel that the tenant may use. Repeat it, or use commas.", "NAME", "--channel")
_Channels = Annotated[list[str] | None, _CHANNEL_OPTION]


@keys_group.command("create")
def create_key(
    name: _Name,
    scopes: Annotated[list[str], _SCOPE_OPTION],
    tenant: _Tenant = None,
    channels: _Channels = None,
    expires_in: Annotated[str | None, build_option("Its lifetime, as in 90d.", "DURATION")] = None,
) -> None:
    """Print a new key. Only its hash is stored, so it can't be shown again."""
    scopes, channels = _split_values(scopes), channels and _split_values(channels)
    with context.open_ledger_for_address(channels, create=True) as ledger:
        key = ledger.create_key(name, scopes, tenant=tenant, channels=channels or None, expires_in=expires_in)
    output.print_result({"name": name, "key": key, "scopes": scopes, "tenant": tenant, "channels": channels}, key)
    output.print_stderr("Keep this key now. It can't be shown again.")


@keys_group.command("list")
def list_keys(limit: parameters.Limit = None) -> None:
    """Show the keys and the console's sessions, without their secrets."""
    with context.open_ledger() as ledger:
        output.print_listing(
            ledger.api_keys(),
            lambda key: {
                "Name": key.name,
                "Kind": key.kind,
                "Scopes": ", ".join(key.scopes),
                "Tenant": key.tenant,
                "Channels": "all" if key.channels is None else ", ".join(key.channels),
                "State": key.state,
                "Created": key.created_at,
                "Expires": key.expires_at,
            },
            "There are no keys. `sendbook keys create` makes one.",
            limit,
        )


@keys_group.command("grant")
def grant_channels(name: _Name, channels: Annotated[list[str], _CHANNEL_OPTION]) -> None:
    """Let a tenant's key use more channels. The key itself stays the same."""
    with context.open_ledger_for_address(channels) as ledger:
        _print_grants(name, ledger.grant_channels(name, _split_values(channels)))


def _print_grants(name: str, channels: tuple[str, ...]) -> None:
    output.print_result({"name": name, "channels": channels}, f"{name} may use: {', '.join(channels) or 'no channel'}.")


@keys_group.command("revoke")
def revoke_key(
    name: _Name,
    channels: Annotated[
        list[str] | None, build_option("Revoke only this channel, and keep the key.", "NAME", "--channel")
    ] = None,
) -> None:
    """End a key and its sessions. Running servers refuse it within a second."""
    with context.open_ledger_for_address(channels) as ledger:
        if channels:
            _print_grants(name, ledger.revoke_channels(name, _split_values(channels)))
            return
        result = ledger.revoke_key(name)
    output.print_result({"name": name, "result": result}, f"{name}: {result.replace('-', ' ')}.")


@keys_group.command("sign-in")
def print_sign_in_link(
    name: _Name = "console",
    scopes: Annotated[list[str] | None, _SCOPE_OPTION] = None,
    tenant: _Tenant = None,
    channels: _Channels = None,
    url: Annotated[str | None, build_option("Where the server is. Else public_url, or loopback.", "URL")] = None,
) -> None:
    """Print a link to the console that works once and for 15 minutes. Without --scope it signs in as an admin."""
    context.require_server_extra()
    with context.open_ledger_for_address(channels) as ledger:
        scopes, channels = _split_values(scopes or ["admin"]), _split_values(channels or [])
        token = ledger.sign_in_token(name, scopes, tenant=tenant, channels=channels)
    with context.open_ledger("settings") as ledger:
        base_url = url or ledger.config.public_url or f"http://127.0.0.1:{DEFAULT_PORT}"
        link = build_sign_in_link(ledger, base_url, token)
    output.print_result({"sign_in": link}, link)


def _split_values(option_values: list[str]) -> list[str]:
    return [item.strip() for value in option_values for item in value.split(",")]
