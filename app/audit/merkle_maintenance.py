"""The maintenance tasks that extend the Merkle tree and sign periodic checkpoints."""

from collections.abc import Callable
from time import monotonic

from sendbook.ledger.store.checkpoints import CheckpointStore
from sendbook.ledger.store.merkle_tree import BLOCK_SIZE, MerkleTreeStore
from sendbook.ledger.store.store import Store

TREE_UPDATE_INTERVAL_SECONDS = 1.0
# Hashing an event costs a tenth as much as sending it. While the log grows by more than this in an interval, only
# this many events are hashed, and the rest wait for an idle period.
_MAX_EVENTS_WHEN_BUSY = 8 * BLOCK_SIZE
_MAX_EVENTS_WHEN_IDLE = 128 * BLOCK_SIZE


class MerkleTreeUpdater:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_head = 0
        self._last_run_at = monotonic()

    def run_once(self) -> bool:
        """Extend the tree at most once per interval. Return False, so that a draining worker does not wait for it."""
        if monotonic() - self._last_run_at >= TREE_UPDATE_INTERVAL_SECONDS:
            head = self._store.recorder.get_head_position()
            is_busy = head - self._last_head > _MAX_EVENTS_WHEN_BUSY
            self._last_head, self._last_run_at = head, monotonic()
            event_limit = _MAX_EVENTS_WHEN_BUSY if is_busy else _MAX_EVENTS_WHEN_IDLE
            MerkleTreeStore(self._store.recorder).extend_tree(head, event_limit)
        return False


class CheckpointScheduler:
    """Calls `sign_checkpoint` with the size of the log, at most once per `interval_ms` and only if the log grew."""

    def __init__(self, store: Store, interval_ms: int, sign_checkpoint: Callable[[int], object]) -> None:
        self._store = store
        self._interval_ms = interval_ms
        self._sign_checkpoint = sign_checkpoint
        self._target_size = 0
        # Later checkpoints by others are ignored, because one that is signed for a proof may not reach the head.
        self._signed_size, self._signed_at_ms, _ = CheckpointStore(store.database).get_latest() or (0, 0, "")

    def run_once(self) -> bool:
        """Return True if it did work. Each call hashes a bounded number of events, so that other tasks can run."""
        store = self._store
        is_idle = self._target_size <= self._signed_size
        if is_idle and store.database.get_time_ms() - self._signed_at_ms >= self._interval_ms:
            self._target_size = store.recorder.get_head_position()
        if self._target_size <= self._signed_size:
            return False
        if MerkleTreeStore(store.recorder).extend_tree(self._target_size, _MAX_EVENTS_WHEN_IDLE):
            size, self._target_size, self._signed_at_ms = self._target_size, 0, store.database.get_time_ms()
            self._sign_checkpoint(size)
            self._signed_size = size
        return True
