"""The connection pool of both backends."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

from sendbook.ledger.store.backends.base import Row
from sendbook.ledger.store.backends.fork import FORK_LOCK, register_pool

_MAX_IDLE_CONNECTIONS = 8


class Closable(Protocol):
    def close(self) -> None: ...


# In a forked child, the parent's connections stay referenced here, because finalizing them would close them.
_INHERITED_CONNECTIONS: list[Closable] = []


class ConnectionPool[Connection: Closable]:
    """A thread that has pinned a connection runs all its statements on it, which is how transactions nest.

    A fork waits up to `fork_timeout_seconds` for the other threads to release their connections.
    """

    def __init__(
        self,
        connect: Callable[[], Connection],
        is_reusable: Callable[[Connection], bool],
        *,
        fork_timeout_seconds: float,
    ) -> None:
        self._connect = connect
        self._is_reusable = is_reusable
        self._fork_timeout_seconds = fork_timeout_seconds
        self._idle: list[Connection] = []
        self._pinned_by_thread: dict[int, Connection] = {}
        self._active_thread_ids: list[int] = []
        register_pool(self)

    @property
    def pinned_connection(self) -> Connection | None:
        return self._pinned_by_thread.get(threading.get_ident())

    def acquire_connection(self) -> Connection:
        thread_id = threading.get_ident()
        # A fork waits for a thread that has a pinned connection, so that thread must not wait for the fork.
        with nullcontext() if thread_id in self._pinned_by_thread else FORK_LOCK:
            self._active_thread_ids.append(thread_id)
        try:
            return self._idle.pop()
        except IndexError:
            pass
        try:
            return self._connect()
        except BaseException:
            self._active_thread_ids.remove(thread_id)
            raise

    def release_connection(self, connection: Connection) -> None:
        try:
            if self._is_reusable(connection) and len(self._idle) < _MAX_IDLE_CONNECTIONS:
                self._idle.append(connection)
            else:
                connection.close()
        finally:
            self._active_thread_ids.remove(threading.get_ident())

    def run_statement(
        self, execute: Callable[[Connection, str, Sequence[Any]], list[Row]], sql: str, params: Sequence[Any]
    ) -> list[Row]:
        """Call `execute` with this thread's pinned connection, or with one acquired for this statement."""
        if (pinned := self.pinned_connection) is not None:
            return execute(pinned, sql, params)
        connection = self.acquire_connection()
        try:
            return execute(connection, sql, params)
        finally:
            self.release_connection(connection)

    @contextmanager
    def pin_connection(self) -> Iterator[Connection]:
        connection = self._pinned_by_thread[threading.get_ident()] = self.acquire_connection()
        try:
            yield connection
        finally:
            del self._pinned_by_thread[threading.get_ident()]
            self.release_connection(connection)

    def close_idle(self) -> None:
        while True:
            try:
                self._idle.pop().close()
            except IndexError:
                return

    def prepare_for_fork(self) -> None:
        deadline = time.monotonic() + self._fork_timeout_seconds
        while set(self._active_thread_ids) - {threading.get_ident()} and time.monotonic() < deadline:
            time.sleep(0.001)
        self.close_idle()

    def discard_after_fork(self) -> None:
        """In the child, drop the parent's connections without closing them."""
        _INHERITED_CONNECTIONS.extend((*self._idle, *self._pinned_by_thread.values()))
        self._idle, self._pinned_by_thread, self._active_thread_ids = [], {}, []
