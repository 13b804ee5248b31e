"""Receives the NOTIFY that an append sends for new work. It only reduces latency: workers also poll."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import psycopg

from sendbook.ledger.domain.errors import StoreError
from sendbook.ledger.store.backends.postgres_append import NOTIFY_CHANNEL
from sendbook.ledger.store.backends.postgres_server import Connection, PostgresServer

_RECONNECT_DELAY_SECONDS = 1


async def listen_for_notifications(server: PostgresServer, on_notification: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    while True:
        with suppress(psycopg.Error, StoreError), await asyncio.to_thread(_open_listener, server) as connection:
            readable, socket_fd = asyncio.Event(), connection.fileno()
            loop.add_reader(socket_fd, readable.set)
            try:
                while await readable.wait():
                    readable.clear()
                    connection.pgconn.consume_input()
                    while connection.pgconn.notifies():
                        on_notification()
            finally:
                loop.remove_reader(socket_fd)
        await asyncio.sleep(_RECONNECT_DELAY_SECONDS)


def _open_listener(server: PostgresServer) -> Connection:
    connection = server.open_connection()
    connection.execute(f"LISTEN {NOTIFY_CHANNEL}".encode())
    return connection
