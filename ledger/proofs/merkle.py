"""The Merkle tree of RFC 9162, section 2.1: hashing, and building and verifying proofs.

A perfect subtree is identified by (level, index). It covers 2**level leaves starting at leaf `index << level`, and its
hash is constant once the log contains all of them. Every other node is computed from perfect subtrees.
"""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import batched
from typing import Self

from sendbook.ledger.domain.errors import InvalidInput

HASH_BYTES = 32
EMPTY_ROOT = sha256().digest()

# Returns the hash of the perfect subtree (level, index). A store of only the upper levels computes the lower ones.
SubtreeHash = Callable[[int, int], bytes]
# The level, index and hash of a perfect subtree.
Subtree = tuple[int, int, bytes]


def hash_leaf(entry: bytes) -> bytes:
    return sha256(b"\x00" + entry).digest()


def hash_node(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


class TreeBuilder:
    """Builds a tree incrementally. It stores only the frontier: one hash for each set bit of `size`."""

    def __init__(self) -> None:
        self.size = 0
        self._frontier: list[bytes] = []

    @classmethod
    def from_subtrees(cls, size: int, get_hash: SubtreeHash) -> Self:
        """Return a builder that resumes after the first `size` leaves."""
        builder = cls()
        builder.size = size
        builder._frontier = _get_subtree_hashes(0, size, get_hash)
        return builder

    def append_leaves(self, leaf_hashes: Sequence[bytes], level: int = 0) -> list[Subtree]:
        """Append leaves, and return each perfect subtree that they complete at `level` or above."""
        block_size = 1 << level
        blocks_start = min(-self.size % block_size, len(leaf_hashes))
        blocks_end = len(leaf_hashes) - (len(leaf_hashes) - blocks_start) % block_size
        blocks = batched(leaf_hashes[blocks_start:blocks_end], block_size, strict=True)
        roots = [compute_perfect_root(block) for block in blocks]
        return [
            *self._append_nodes(leaf_hashes[:blocks_start], 0, level),
            *self._append_nodes(roots, level, level),
            *self._append_nodes(leaf_hashes[blocks_end:], 0, level),
        ]

    def _append_nodes(self, nodes: Iterable[bytes], node_level: int, min_level: int) -> list[Subtree]:
        completed = []
        for node in nodes:
            level, index = node_level, self.size >> node_level
            while True:
                if level >= min_level:
                    completed.append((level, index, node))
                if not index & 1:
                    break
                level, index, node = level + 1, index >> 1, hash_node(self._frontier.pop(), node)
            self._frontier.append(node)
            self.size += 1 << node_level
        return completed

    def compute_root(self) -> bytes:
        return _combine_hashes(self._frontier)


def compute_perfect_root(hashes: Sequence[bytes]) -> bytes:
    """Return the root of `hashes`, whose length must be a power of two."""
    while len(hashes) > 1:
        hashes = list(map(hash_node, hashes[::2], hashes[1::2], strict=True))
    return hashes[0]


def compute_root(size: int, get_hash: SubtreeHash) -> bytes:
    """Return the root of the first `size` leaves."""
    return _combine_hashes(_get_subtree_hashes(0, size, get_hash))


def build_inclusion_proof(index: int, size: int, get_hash: SubtreeHash) -> list[bytes]:
    """Return the proof that the leaf at the 0-based `index` is in the tree of `size` leaves."""
    if not 0 <= index < size:
        raise InvalidInput(f"a tree of {size} leaves has no leaf {index}.")
    return [
        _combine_hashes(_get_subtree_hashes(start, end, get_hash))
        for start, end in _get_sibling_ranges(index, index + 1, size)
    ]


def build_consistency_proof(old_size: int, size: int, get_hash: SubtreeHash) -> list[bytes]:
    """Return the proof that the tree of `old_size` leaves is a prefix of the tree of `size` leaves."""
    if not 0 < old_size <= size:
        raise InvalidInput(f"there is no consistency proof from {old_size} leaves to {size}.")
    if old_size == size:
        return []
    start = _get_last_subtree_start(old_size)
    # If the old tree is a perfect subtree, the verifier already has its hash.
    ranges = ([(start, old_size)] if start else []) + _get_sibling_ranges(start, old_size, size)
    return [_combine_hashes(_get_subtree_hashes(start, end, get_hash)) for start, end in ranges]


def verify_inclusion(index: int, size: int, leaf: bytes, proof: Sequence[bytes], root: bytes) -> bool:
    if not 0 <= index < size:
        return False
    roots = _compute_path_roots(index, index + 1, size, [leaf, *proof])
    return roots is not None and roots[1] == root


def verify_consistency(old_size: int, size: int, old_root: bytes, proof: Sequence[bytes], root: bytes) -> bool:
    """Return True if `proof` is valid. As in the RFC, return False for an empty old tree, which needs no proof."""
    if not 0 < old_size <= size:
        return False
    if old_size == size:
        return not proof and old_root == root
    start = _get_last_subtree_start(old_size)
    return _compute_path_roots(start, old_size, size, proof if start else [old_root, *proof]) == (old_root, root)


def _compute_path_roots(start: int, end: int, size: int, hashes: Sequence[bytes]) -> tuple[bytes, bytes] | None:
    """Return the roots of the first `end` and the first `size` leaves, or None if `hashes` is malformed.

    `hashes` is the hash of the subtree [start, end), followed by those of its siblings.
    """
    if size >= 2**64:
        return None
    siblings = _get_sibling_ranges(start, end, size)
    if len(hashes) != len(siblings) + 1 or any(len(hash) != HASH_BYTES for hash in hashes):
        return None
    old_root = root = hashes[0]
    for (sibling_start, _), sibling in zip(siblings, hashes[1:], strict=True):
        if sibling_start < start:
            old_root, root = hash_node(sibling, old_root), hash_node(sibling, root)
        else:
            root = hash_node(root, sibling)
    return old_root, root


def _get_sibling_ranges(start: int, end: int, size: int) -> list[tuple[int, int]]:
    """Return the leaf range of each sibling on the path from the subtree [start, end) to the root, lowest first."""
    low, high, siblings = 0, size, []
    while (low, high) != (start, end):
        middle = low + (1 << (high - low - 1).bit_length() - 1)
        if start < middle:
            siblings.append((middle, high))
            high = middle
        else:
            siblings.append((low, middle))
            low = middle
    return siblings[::-1]


def _get_last_subtree_start(size: int) -> int:
    return size & (size - 1)


def _get_subtree_hashes(start: int, end: int, get_hash: SubtreeHash) -> list[bytes]:
    """Return the hashes of the perfect subtrees that make up the node [start, end), largest first."""
    hashes = []
    while start < end:
        level = (end - start).bit_length() - 1
        hashes.append(get_hash(level, start >> level))
        start += 1 << level
    return hashes


def _combine_hashes(hashes: Sequence[bytes]) -> bytes:
    root = hashes[-1] if hashes else EMPTY_ROOT
    for left in reversed(hashes[:-1]):
        root = hash_node(left, root)
    return root
