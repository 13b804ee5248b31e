"""Group commit for threads: concurrent sends share a transaction."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence

from sendbook.commands.send import Intent, Sent, prepare_commit
from sendbook.commands.send_many import pop_batch
from sendbook.ledger.domain.errors import StoreUnavailable
from sendbook.ledger.store.store import Store

_INTERRUPTED_MESSAGE = "the commit was interrupted, and may or may not have succeeded. Send again with the same key."


def drain_queue[T](queue: deque[T]) -> Iterator[T]:
    while queue:
        yield queue.popleft()


def commit_intents(store: Store, intents: list[Intent]) -> Sequence[Sent | Exception]:
    """Return a result for each intent. If the commit fails, its exception is the result of all of them."""
    try:
        return prepare_commit(store, intents).commit()
    except Exception as error:
        return [error] * len(intents)


class _Caller:
    """A thread in `submit_intent`. `wakeup` is released when it has a result or becomes the leader."""

    __slots__ = ("result", "wakeup")

    def __init__(self) -> None:
        self.result: Sent | Exception | None = None
        self.wakeup = threading.Lock()
        self.wakeup.acquire()


class ThreadGroupCommit:
    """The first caller is the leader, and commits one batch from the queue. The next queued caller then leads."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.reset_state()
        _INSTANCES.add(self)

    def reset_state(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[tuple[_Caller, Intent]] = deque()
        self._leader: _Caller | None = None

    def submit_intent(self, intent: Intent) -> Sent:
        """Return once `intent` is committed, or raise its error."""
        caller = _Caller()
        try:
            with self._lock:
                self._queue.append((caller, intent))
                self._leader = self._leader or caller
            if self._leader is not caller:
                caller.wakeup.acquire()
            if caller.result is None:
                self._commit_batch()
        finally:
            self._remove_caller(caller)
        if isinstance(caller.result, Sent):
            return caller.result
        raise caller.result or StoreUnavailable(_INTERRUPTED_MESSAGE)

    def _commit_batch(self) -> None:
        with self._lock:
            batch = pop_batch(drain_queue(self._queue))
        results: Sequence[Sent | Exception] = [StoreUnavailable(_INTERRUPTED_MESSAGE)] * len(batch)
        try:
            results = commit_intents(self._store, list(batch.values()))
        finally:
            for caller, result in zip(batch, results, strict=True):
                caller.result = result
                if caller is not self._leader:
                    caller.wakeup.release()

    def _remove_caller(self, caller: _Caller) -> None:
        """Dequeue `caller` if it was interrupted, and promote the next caller if it was the leader."""
        with self._lock:
            if caller.result is None:
                self._queue = deque((other, intent) for other, intent in self._queue if other is not caller)
            if self._leader is caller:
                self._leader = self._queue[0][0] if self._queue else None
                if self._leader:
                    self._leader.wakeup.release()


_INSTANCES: weakref.WeakSet[ThreadGroupCommit] = weakref.WeakSet()


def _reset_after_fork() -> None:
    """Discard the queued callers and the lock, since the parent's threads do not exist in the child."""
    for group_commit in _INSTANCES:
        group_commit.reset_state()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
