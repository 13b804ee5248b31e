"""The AsyncLedger class: Ledger's methods for asyncio programs, run in threads so as not to block the event loop."""

import asyncio
import inspect
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from itertools import batched
from typing import Any, Concatenate, Self, Unpack

from sendbook.client import Ledger
from sendbook.commands.async_group_commit import AsyncGroupCommit
from sendbook.commands.drain_inbox import to_inbox_values
from sendbook.commands.send import Sent
from sendbook.config import ConfigSource
from sendbook.keywords import LedgerOptions, NotificationFields, NotificationLike
lazy from sendbook.projections.queries.feed import LogEntry
lazy from sendbook.worker.entry_points import run_worker_async
lazy from sendbook.worker.worker import WorkSummary

_CHUNK_SIZE = 500
_FOLLOW_POLL_INTERVAL_SECONDS = 0.05


def _wrap_method[**P, T](
    method: Callable[Concatenate[Ledger, P], T],
) -> Callable[Concatenate[AsyncLedger, P], Coroutine[Any, Any, T]]:
    """Return a coroutine method that runs the Ledger's `method` in a thread."""

    async def call_in_thread(self: AsyncLedger, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, self.sync, *args, **kwargs)

    call_in_thread.__doc__ = method.__doc__
    return call_in_thread


def _wrap_iterator[**P, T](
    method: Callable[Concatenate[Ledger, P], Iterator[T]],
) -> Callable[Concatenate[AsyncLedger, P], AsyncIterator[T]]:
    """Return an async generator method that reads the iterator of the Ledger's `method` in a thread, in chunks."""

    async def iterate_in_thread(self: AsyncLedger, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        chunks = batched(await asyncio.to_thread(method, self.sync, *args, **kwargs), _CHUNK_SIZE, strict=False)
        while chunk := await asyncio.to_thread(next, chunks, ()):
            for item in chunk:
                yield item

    iterate_in_thread.__doc__ = method.__doc__
    return iterate_in_thread


class AsyncLedger:
    """Takes Ledger's arguments, or an existing Ledger as `db`. `sync` is the underlying Ledger."""

    def __init__(
        self,
        db: Ledger | str | os.PathLike[str] = "sendbook.db",
        config: ConfigSource = None,
        **options: Unpack[LedgerOptions],
    ) -> None:
        self.sync = db if isinstance(db, Ledger) else Ledger(db, config, **options)
        self._group_commit = AsyncGroupCommit(self.sync._store)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def send(
        self,
        notification: NotificationLike | None = None,
        /,
        *,
        connection: Any = None,
        **fields: Unpack[NotificationFields],
    ) -> Sent:
        """Record a notification as Ledger.send does. `connection` may also be an async one of psycopg or SQLAlchemy."""
        intent = self.sync._parse_send_arguments(notification, fields)
        if connection is None:
            return await self._group_commit.submit_intent(intent)
        if inspect.iscoroutinefunction(getattr(connection, "execute", None)):
            await self.sync._store.inbox.insert_row_async(connection, *to_inbox_values(intent))
        else:
            self.sync._store.inbox.insert_row(connection, *to_inbox_values(intent))
        return Sent(intent.id, False)

    async def work(self, *, drain: bool = False, stop: threading.Event | None = None) -> WorkSummary:
        """Deliver on this event loop until cancelled. With `drain`, return once nothing is due or in flight."""
        return await run_worker_async(self.sync._create_worker(stop), drain)

    async def events(self, after: int = 0, *, follow: bool = False) -> AsyncIterator[LogEntry]:
        """Stream the events after the position `after`. With `follow`, poll for new events until cancelled."""
        while True:
            async for entry in self._iter_events(after):
                after = entry.position
                yield entry
            if not follow:
                return
            await asyncio.sleep(_FOLLOW_POLL_INTERVAL_SECONDS)

    _iter_events = _wrap_iterator(Ledger.events)
    close = _wrap_method(Ledger.close)
    send_many = _wrap_method(Ledger.send_many)
    set_aside = _wrap_iterator(Ledger.set_aside)
    status = _wrap_method(Ledger.status)
    deliveries = _wrap_method(Ledger.deliveries)
    history = _wrap_method(Ledger.history)
    list = _wrap_iterator(Ledger.list)
    cancel = _wrap_method(Ledger.cancel)
    retry = _wrap_method(Ledger.retry)
    suppress = _wrap_method(Ledger.suppress)
    unsuppress = _wrap_method(Ledger.unsuppress)
    suppressions = _wrap_iterator(Ledger.suppressions)
    pause = _wrap_method(Ledger.pause)
    resume = _wrap_method(Ledger.resume)
    holds = _wrap_method(Ledger.holds)
    dead_letters = _wrap_method(Ledger.dead_letters)
    retry_all = _wrap_method(Ledger.retry_all)
    cancel_all = _wrap_method(Ledger.cancel_all)
    receipt = _wrap_method(Ledger.receipt)
    receipts = _wrap_method(Ledger.receipts)
    unmatched_receipts = _wrap_iterator(Ledger.unmatched_receipts)
    unsubscribe = _wrap_method(Ledger.unsubscribe)
    claim = _wrap_method(Ledger.claim)
    renew = _wrap_method(Ledger.renew)
    report = _wrap_method(Ledger.report)
    report_many = _wrap_method(Ledger.report_many)
    rebuild = _wrap_method(Ledger.rebuild)
    check = _wrap_method(Ledger.check)
    message = _wrap_method(Ledger.message)
    event_page = _wrap_method(Ledger.event_page)
    bounces = _wrap_method(Ledger.bounces)
    stats = _wrap_method(Ledger.stats)
    alerts = _wrap_method(Ledger.alerts)
    doctor = _wrap_method(Ledger.doctor)
    checkpoint = _wrap_method(Ledger.checkpoint)
    latest_checkpoint = _wrap_method(Ledger.latest_checkpoint)
    verify = _wrap_method(Ledger.verify)
    prove = _wrap_method(Ledger.prove)
    export = _wrap_method(Ledger.export)
    totals = _wrap_method(Ledger.totals)
    copy = _wrap_method(Ledger.copy)
    mark_restored = _wrap_method(Ledger.mark_restored)
    erase = _wrap_method(Ledger.erase)
    register = _wrap_method(Ledger.register)
    row = _wrap_method(Ledger.row)
    create_key = _wrap_method(Ledger.create_key)
    api_keys = _wrap_method(Ledger.api_keys)
    grant_channels = _wrap_method(Ledger.grant_channels)
    revoke_channels = _wrap_method(Ledger.revoke_channels)
    revoke_key = _wrap_method(Ledger.revoke_key)
    record_bounces = _wrap_iterator(Ledger.record_bounces)
    person = _wrap_iterator(Ledger.person)
    rows = _wrap_iterator(Ledger.rows)
