"""Runs the app under uvicorn."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import override

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sendbook.client import Ledger
from sendbook.ledger.domain.errors import ConfigError, SendbookError
from sendbook.signals import handle_signals
from sendbook.web.app import create_app
from sendbook.web.limits import Limits
from sendbook.web.state import AppState

_MAX_HEADER_BYTES = 64 * 1024
_SHUTDOWN_TIMEOUT_SECONDS = 10
# Longer than the usual idle timeout of a proxy, so that it never reuses a connection that this server is closing.
_KEEP_ALIVE_SECONDS = 75


def run_server(
    ledger: Ledger,
    *,
    host: str = "127.0.0.1",
    port: int = 8025,
    work: bool = True,
    limits: Limits | None = None,
    on_ready: Callable[[str], object] = lambda url: None,
    stop: threading.Event | None = None,
) -> None:
    """Serve until SIGTERM, SIGINT or `stop`. `port` 0 selects a free port. `on_ready` is called with the base URL."""
    app = create_app(ledger, work=work, limits=limits)
    state: AppState = app.state.sendbook
    config = uvicorn.Config(
        app,
        http=_HeaderLimitProtocol,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,  # Paths and queries can contain tokens and addresses.
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    with _open_listener(host, port) as listener:
        url = _build_base_url(host, listener.getsockname()[1])
        _Server(config, state, lambda: on_ready(url), stop or threading.Event()).run([listener])
    if state.has_worker_failed:
        raise SendbookError("the worker failed, so the server has stopped. The log has the cause.")


def build_sign_in_link(ledger: Ledger, base_url: str, token: str | None = None) -> str:
    """Return a one-time sign-in URL for the console. If `token` is None, create one with the admin scope."""
    return f"{base_url.rstrip('/')}/console/sign-in?token={token or ledger.sign_in_token()}"


def _build_base_url(host: str, port: int) -> str:
    """Return the URL of a server that is bound to `host`, with the loopback address in place of a wildcard."""
    url_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{url_host}]:{port}" if ":" in url_host else f"http://{url_host}:{port}"


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise ConfigError(f"can't listen on {host} port {port}: {cause}. Choose another host or port.") from None


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, state: AppState, on_ready: Callable[[], object], stop: threading.Event
    ) -> None:
        super().__init__(config)
        self._state = state
        self._on_ready = on_ready
        self._stop_event = stop

    @override
    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop_event.is_set() or self._state.has_worker_failed

    @override
    async def main_loop(self) -> None:
        self._on_ready()
        await super().main_loop()

    @override
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Replace uvicorn's handlers, so that the exit status is 0 and in-flight attempts are always recorded."""
        with handle_signals(self._on_signal):
            yield

    def _on_signal(self, *_: object) -> None:
        """Start a graceful shutdown. A second signal also aborts the in-flight attempts of the worker."""
        if self.should_exit and self._state.worker:
            self._state.worker.stopping.set()
            self._state.worker.aborting.set()
        self.should_exit = True


class _HeaderLimitProtocol(HttpToolsProtocol):
    """Limits the size of the request headers, which httptools would buffer without bound."""

    _bytes_since_body = 0

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        self._bytes_since_body += len(data)
        super().data_received(data)
        if self._bytes_since_body > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are over the limit of 64 KiB.")

    @override
    def on_body(self, body: bytes) -> None:
        self._bytes_since_body = 0
        super().on_body(body)

    @override
    def on_message_complete(self) -> None:
        self._bytes_since_body = 0
        super().on_message_complete()
