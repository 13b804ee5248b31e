"""Fork handlers that keep a child process from inheriting open connections or held locks."""

import os
import threading
import weakref
from typing import Protocol

import pydantic.main


class ForkAwarePool(Protocol):
    def prepare_for_fork(self) -> None: ...

    def discard_after_fork(self) -> None: ...


# Held during a fork. A pool takes it before handing out a connection.
FORK_LOCK = threading.RLock()
_POOLS = weakref.WeakSet[ForkAwarePool]()
# pydantic builds our models on first use under this lock. A child that inherited it locked would deadlock.
_MODEL_BUILD_LOCK = getattr(pydantic.main, "_rebuild_lock", threading.RLock())


def register_pool(pool: ForkAwarePool) -> None:
    with FORK_LOCK:
        _POOLS.add(pool)


def _prepare_fork() -> None:
    FORK_LOCK.acquire()
    for pool in _POOLS:
        pool.prepare_for_fork()
    # Acquired last, because a thread may need it before it can release its connection.
    _MODEL_BUILD_LOCK.acquire()


def _release_locks() -> None:
    _MODEL_BUILD_LOCK.release()
    FORK_LOCK.release()


def _reset_child() -> None:
    for pool in _POOLS:
        pool.discard_after_fork()
    _release_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_parent=_release_locks, after_in_child=_reset_child)
