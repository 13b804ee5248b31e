"""The Merkle tree over the log. Only its upper levels are stored, and lower nodes are recomputed on demand."""

import struct
from collections.abc import Iterable
from functools import cache

from sendbook.ledger.domain.errors import StoreError
from sendbook.ledger.proofs.leaves import compute_leaf_hashes
from sendbook.ledger.proofs.merkle import HASH_BYTES, Subtree, SubtreeHash, TreeBuilder, compute_perfect_root
from sendbook.ledger.store.backends.base import BulkColumns
from sendbook.ledger.store.recorder import LogRecorder

MIN_STORED_LEVEL = 8
BLOCK_SIZE = 1 << MIN_STORED_LEVEL

_PAGE_SIZE = 16 * BLOCK_SIZE
_NODE_ROWS = BulkColumns("node bigint, hash bytea")
_NODE_IDS = BulkColumns("node bigint")
_UPSERT_NODES = """INSERT INTO sendbook_tree (node, hash) SELECT node, hash FROM input_rows WHERE true
    ON CONFLICT (node) DO UPDATE SET hash = excluded.hash"""


def _compute_node_id(level: int, index: int) -> int:
    """Return twice the midpoint of the node's leaves. IDs are unique, and the last block has the highest."""
    return (2 * index + 1) << level


class MerkleTreeStore:
    """Several processes may extend the tree concurrently, because they all write the same hashes."""

    def __init__(self, recorder: LogRecorder) -> None:
        self._recorder = recorder
        self._database = recorder.database

    def get_size(self) -> int:
        """Return the number of events that the stored nodes cover."""
        if not self._database.has_table("sendbook_tree"):
            return 0
        [(last_node_id,)] = self._database.fetch_rows("SELECT max(node) FROM sendbook_tree")
        return (last_node_id + BLOCK_SIZE) // 2 if last_node_id else 0

    def load_hashes(self, subtrees: Iterable[tuple[int, int]]) -> dict[tuple[int, int], bytes]:
        """Return the stored hash of each (level, index) that has one."""
        by_node_id = {_compute_node_id(*subtree): subtree for subtree in subtrees}
        sql = "SELECT t.node, t.hash FROM input_rows CROSS JOIN sendbook_tree t WHERE t.node = input_rows.node"
        rows = self._database.fetch_bulk(_NODE_IDS, [(node_id,) for node_id in by_node_id], sql)
        return {by_node_id[node_id]: hash for node_id, hash in rows}

    def extend_tree(self, until: int, event_limit: int | None = None) -> bool:
        """Store the complete blocks up to `until`, hashing at most `event_limit` events. Return True if none remain."""
        size, target_size = self.get_size(), until - until % BLOCK_SIZE
        new_size = target_size if event_limit is None else min(target_size, size + event_limit)
        if size < new_size:
            self._hash_events(TreeBuilder.from_subtrees(size, self.build_hash_lookup(size)), new_size)
        return new_size == target_size

    def rebuild_tree(self) -> None:
        """Hash every event again. Nodes are updated in place, so proofs can be built meanwhile."""
        size, head = self.get_size(), self._recorder.get_head_position()
        target_size = head - head % BLOCK_SIZE
        if size > target_size:
            # The lowest set bit of a node's ID is its number of leaves.
            self._database.execute_write("DELETE FROM sendbook_tree WHERE node + (node & -node) > $1", 2 * target_size)
        self._hash_events(TreeBuilder(), target_size)

    def build_hash_lookup(self, size: int) -> SubtreeHash:
        """Return a cached lookup of the subtrees of the first `size` events. Call `extend_tree(size)` first."""

        @cache
        def hash_block(block_index: int) -> list[bytes]:
            return self._hash_leaves(block_index * BLOCK_SIZE, min(size, (block_index + 1) * BLOCK_SIZE))

        @cache
        def get_subtree_hash(level: int, index: int) -> bytes:
            if level < MIN_STORED_LEVEL:
                block_index, offset = divmod(index << level, BLOCK_SIZE)
                return compute_perfect_root(hash_block(block_index)[offset : offset + (1 << level)])
            hash = self.load_hashes([(level, index)]).get((level, index))
            if not isinstance(hash, bytes) or len(hash) != HASH_BYTES:
                raise StoreError("the stored Merkle tree is damaged. Run `sendbook rebuild tree`.")
            return hash

        return get_subtree_hash

    def _hash_events(self, builder: TreeBuilder, until: int) -> None:
        if builder.size < until:
            self._create_table()
        while builder.size < until:
            leaves = self._hash_leaves(builder.size, min(until, builder.size + _PAGE_SIZE))
            self._save_subtrees(builder.append_leaves(leaves, MIN_STORED_LEVEL))

    def _hash_leaves(self, after: int, until: int) -> list[bytes]:
        rows = self._recorder.select_page(after, until - after)
        try:
            if len(rows) == until - after:
                return compute_leaf_hashes(rows)
        except TypeError, AttributeError, struct.error:
            pass
        raise StoreError(f"one of events {after + 1} to {until} is missing or damaged. Run `sendbook verify`.")

    def _save_subtrees(self, subtrees: list[Subtree]) -> None:
        rows = sorted((_compute_node_id(level, index), hash) for level, index, hash in subtrees)
        with self._database.transaction(durable=False):
            self._database.execute_bulk(_NODE_ROWS, rows, _UPSERT_NODES)

    def _create_table(self) -> None:
        database = self._database
        if not database.has_table("sendbook_tree"):
            with database.transaction():
                database.lock_schema()
                database.execute_ddl(
                    "CREATE TABLE IF NOT EXISTS sendbook_tree (node bigint PRIMARY KEY, hash bytea NOT NULL)"
                )
