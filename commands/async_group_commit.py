"""Group commit for asyncio: concurrent sends on one event loop share a transaction."""

import asyncio
from collections import deque
from typing import NamedTuple

from sendbook.commands.group_commit import commit_intents, drain_queue
from sendbook.commands.send import Intent, Sent
from sendbook.commands.send_many import pop_batch
from sendbook.ledger.store.store import Store

type _IntentQueue = deque[tuple[asyncio.Future[Sent], Intent]]


class _Committer(NamedTuple):
    queue: _IntentQueue
    task: asyncio.Task[None]


class AsyncGroupCommit:
    """Runs one committer for each event loop, since a future may only be used on its loop's thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._committers: dict[asyncio.AbstractEventLoop, _Committer] = {}

    async def submit_intent(self, intent: Intent) -> Sent:
        """Return once `intent` is committed, or raise its error."""
        loop = asyncio.get_running_loop()
        committer = self._committers.get(loop)
        # A task that was cancelled before it started has not removed its entry.
        if committer is None or committer.task.done():
            queue: _IntentQueue = deque()
            committer = self._committers[loop] = _Committer(queue, loop.create_task(self._commit_queue(queue)))
        future: asyncio.Future[Sent] = loop.create_future()
        committer.queue.append((future, intent))
        return await future

    async def _commit_queue(self, queue: _IntentQueue) -> None:
        try:
            while batch := pop_batch(drain_queue(queue)):
                results = await asyncio.to_thread(commit_intents, self._store, list(batch.values()))
                for future, result in zip(batch, results, strict=True):
                    if future.done():
                        continue
                    if isinstance(result, Sent):
                        future.set_result(result)
                    else:
                        future.set_exception(result)
        finally:
            del self._committers[asyncio.get_running_loop()]
