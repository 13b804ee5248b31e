"""A pool of idle, authenticated SMTP connections."""

import asyncio
import socket
import time
from collections import deque
from contextlib import ExitStack
from typing import NamedTuple, cast

from aiosmtplib import SMTP

from sendbook.channels.threads import run_in_thread

# A firewall may silently drop an idle connection, and a send on it would block for the whole timeout.
MAX_IDLE_SECONDS = 30


class IdleConnection(NamedTuple):
    client: SMTP
    needs_reset: bool
    idle_since: float


class ConnectionPool:
    """Has no size limit: the channel's concurrency bounds the connection count, so a send never waits here."""

    def __init__(self) -> None:
        self._connections: deque[IdleConnection] = deque()

    def acquire_connection(self) -> IdleConnection | None:
        """Close expired connections, and return the most recently used one that is still usable, or None."""
        while self._connections and time.monotonic() - self._connections[0].idle_since > MAX_IDLE_SECONDS:
            _close_gracefully(self._connections.popleft().client)
        while self._connections:
            connection = self._connections.pop()
            if _is_usable(connection.client):
                return connection
        return None

    def release_connection(self, client: SMTP, *, needs_reset: bool) -> None:
        self._connections.append(IdleConnection(client, needs_reset, time.monotonic()))

    def close(self) -> None:
        while self._connections:
            _close_gracefully(self._connections.pop().client)


async def open_socket(host: str, port: int) -> socket.socket:
    """Connect to the first reachable address of `host`, or raise OSError.

    The event loop's own resolver would queue behind any other work in its small, shared thread pool.
    """
    records = await run_in_thread(socket.getaddrinfo, host, port, socket.AF_UNSPEC, socket.SOCK_STREAM)
    last_error = OSError("the host name has no address")
    for family, socket_type, protocol, _, address in records:
        with ExitStack() as cleanup:
            try:
                new_socket = cleanup.enter_context(socket.socket(family, socket_type, protocol))
                new_socket.setblocking(False)
                await asyncio.get_running_loop().sock_connect(new_socket, address)
            except OSError as error:
                last_error = error
            else:
                cleanup.pop_all()
                return new_socket
    raise last_error


def abort_connection(client: SMTP) -> None:
    """Close the connection and discard its write buffer."""
    if client.transport:
        cast(asyncio.Transport, client.transport).abort()
    client.close()


def _is_usable(client: SMTP) -> bool:
    return client.is_connected and client.loop is asyncio.get_running_loop()


def _close_gracefully(client: SMTP) -> None:
    """Send QUIT and close. The reply cannot affect any outcome, so it is not awaited."""
    if client.protocol and _is_usable(client):
        client.protocol.write(b"QUIT\r\n")
        client.close()
