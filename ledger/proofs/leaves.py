"""Encodes events as Merkle tree leaves. Existing proofs depend on this encoding, so it can never change."""

from collections.abc import Iterable
from struct import Struct

from sendbook.ledger.proofs.merkle import hash_leaf
from sendbook.ledger.store.rows import LogRow

# The row's four integers, then the lengths of its three byte strings.
_pack_header = Struct(">qqqqIII").pack


def compute_leaf_hashes(rows: Iterable[LogRow]) -> list[bytes]:
    hashes = []
    for position, first_position, recorded_at_ms, version, stream_id, event_type, data in rows:
        name = event_type.encode()
        header = _pack_header(position, first_position, recorded_at_ms, version, len(stream_id), len(name), len(data))
        hashes.append(hash_leaf(header + stream_id + name + data))
    return hashes
