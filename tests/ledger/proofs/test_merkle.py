import json
from base64 import b64decode
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.proofs.merkle import (
    TreeBuilder,
    build_consistency_proof,
    build_inclusion_proof,
    compute_root,
    hash_leaf,
    verify_consistency,
    verify_inclusion,
)

ENTRIES = [str(number).encode() for number in range(300)]
LEAVES = [hash_leaf(entry) for entry in ENTRIES]


def compute_builder_root(leaves):
    builder = TreeBuilder()
    builder.append_leaves(list(leaves), 3)
    return builder.compute_root()


def compute_reference_root(entries):
    """Return the root by the RFC's recursive definition, independently of the code under test."""
    if len(entries) < 2:
        return sha256(b"\0" + entries[0] if entries else b"").digest()
    split = max(2**power for power in range(20) if 2**power < len(entries))
    return sha256(b"\1" + compute_reference_root(entries[:split]) + compute_reference_root(entries[split:])).digest()


def build_hash_lookup(min_level):
    completed = TreeBuilder().append_leaves(LEAVES, level=min_level)
    stored_hashes = {(level, index): node for level, index, node in completed}
    assert min(stored_hashes)[0] == min_level

    def get_hash(level, index):
        if level >= min_level:
            return stored_hashes[level, index]
        return compute_builder_root(LEAVES[index << level : (index + 1) << level])

    return get_hash


def load_test_vectors(directory, file_name):
    vectors = [json.loads(line) for line in (directory / "merkle" / file_name).read_text().splitlines()]
    assert {case["wantErr"] for case in vectors} == {True, False}
    return [(case, [b64decode(encoded) for encoded in case["proof"] or []]) for case in vectors]


def test_verify_inclusion_matches_public_test_vectors(shared_data):
    for case, proof in load_test_vectors(shared_data, "inclusion.jsonl"):
        leaf, root = b64decode(case["leafHash"]), b64decode(case["root"])
        assert verify_inclusion(case["leafIdx"], case["treeSize"], leaf, proof, root) != case["wantErr"], case


def test_verify_consistency_matches_public_test_vectors(shared_data):
    for case, proof in load_test_vectors(shared_data, "consistency.jsonl"):
        old_root, root = b64decode(case["root1"]), b64decode(case["root2"])
        assert verify_consistency(case["size1"], case["size2"], old_root, proof, root) != case["wantErr"], case


@pytest.mark.parametrize("min_level", [0, 3])
def test_every_proof_in_small_trees_verifies_against_reference_root(min_level):
    get_hash = build_hash_lookup(min_level)
    roots = [compute_reference_root(ENTRIES[:size]) for size in range(36)]
    for size, root in enumerate(roots):
        assert compute_root(size, get_hash) == compute_builder_root(LEAVES[:size]) == root
        for index in range(size):
            assert verify_inclusion(index, size, LEAVES[index], build_inclusion_proof(index, size, get_hash), root)
            old_size = index + 1
            proof = build_consistency_proof(old_size, size, get_hash)
            assert verify_consistency(old_size, size, roots[old_size], proof, root)


@given(st.integers(0, 300), st.integers(0, 8))
def test_resumed_builder_matches_uninterrupted_builder(resume_size, level):
    first, resumed = TreeBuilder(), TreeBuilder.from_subtrees(resume_size, build_hash_lookup(level))
    completed = first.append_leaves(LEAVES[:resume_size]) + resumed.append_leaves(LEAVES[resume_size:])
    assert completed == TreeBuilder().append_leaves(LEAVES)
    assert (resumed.size, resumed.compute_root()) == (300, compute_reference_root(ENTRIES))


@given(st.integers(1, 299), st.data())
def test_proof_with_modified_removed_or_added_hash_is_invalid(index, data):
    get_hash = build_hash_lookup(2)
    old_root, root = compute_root(index, get_hash), compute_root(300, get_hash)
    for proof, is_valid in [
        (build_inclusion_proof(index, 300, get_hash), lambda p: verify_inclusion(index, 300, LEAVES[index], p, root)),
        (build_consistency_proof(index, 300, get_hash), lambda p: verify_consistency(index, 300, old_root, p, root)),
    ]:
        hash_index = data.draw(st.integers(0, len(proof) - 1))
        assert is_valid(proof)
        for replacement in ([], [hash_leaf(b"other")], [proof[hash_index]] * 2):
            assert not is_valid(proof[:hash_index] + replacement + proof[hash_index + 1 :])


def test_consistency_proof_is_invalid_for_rewritten_prefix():
    rewritten_root = compute_builder_root([hash_leaf(b"edited"), *LEAVES[1:100]])
    proof = build_consistency_proof(100, 300, build_hash_lookup(0))
    assert not verify_consistency(100, 300, rewritten_root, proof, compute_builder_root(LEAVES))


def test_inclusion_proof_in_trillion_leaves_reads_logarithmic_subtree_count():
    reads = []
    build_inclusion_proof(123_456_789, 10**12, lambda *subtree: reads.append(subtree) or bytes(32))
    assert 40 <= len(reads) <= 80


@pytest.mark.parametrize(
    ("build_proof", "index_or_size"),
    [
        (build_inclusion_proof, -1),
        (build_inclusion_proof, 5),
        (build_consistency_proof, 0),
        (build_consistency_proof, 6),
    ],
)
def test_out_of_range_index_or_size_is_rejected(build_proof, index_or_size):
    with pytest.raises(InvalidInput, match="leaves"):
        build_proof(index_or_size, 5, build_hash_lookup(0))
