"""The `serve` command."""

import sys
from functools import partial
from ipaddress import ip_address
from typing import Annotated, Literal

import typer

from sendbook.cli import context, output
from sendbook.cli.parameters import DEFAULT_PORT
lazy from sendbook.client import Ledger
lazy from sendbook.web.logs import configure_json_logging
lazy from sendbook.web.server import build_sign_in_link, run_server


def serve_http(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = DEFAULT_PORT,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    worker: Annotated[bool, typer.Option(help="Also deliver, as `sendbook work` does.")] = True,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], typer.Option(help="At debug, every request is logged.")
    ] = "info",
) -> None:
    """Serve the HTTP API, the receipt endpoints and the console, and deliver."""
    context.require_server_extra()
    with context.open_ledger("channels", create=True) as ledger, context.freeze_heap():
        configure_json_logging(log_level)
        run_server(ledger, host=host, port=port, work=worker, on_ready=partial(_print_server_url, ledger, host))


def _print_server_url(ledger: Ledger, host: str, url: str) -> None:
    # A sign-in link makes an admin of anyone who can read the output and reach the server.
    is_private = sys.stdout.isatty() or _is_loopback(host)
    if not is_private or any(key.state == "active" and key.kind != "link" for key in ledger.api_keys()):
        link = None
        instructions = "`sendbook keys sign-in` prints a link to the console."
    else:
        link = build_sign_in_link(ledger, url)
        instructions = f"Sign in with this link, which works once and for 15 minutes: {link}"
    output.print_result({"url": url, "sign_in": link}, f"Sendbook is at {url}", instructions)
    sys.stdout.flush()


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
