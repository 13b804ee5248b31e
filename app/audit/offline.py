"""The audit functions that need no ledger: generating a signing key and checking a proof."""

from sendbook.ledger.proofs.files import PathLike, prefix_errors_with_path, read_text
from sendbook.ledger.proofs.key_files import create_key, read_verifier
lazy from sendbook.audit.check_proof import CheckedProof, build_checked_proof
lazy from sendbook.ledger.proofs.proof import MAX_PROOF_MIB, Proof


def keygen(path: PathLike = "sendbook.key", name: str = "sendbook") -> str:
    """Write a new signing key to `path` and its public key to `path` + ".pub". Return the public key."""
    return str(create_key(path, name))


def check_proof(proof: Proof | PathLike, public_key: PathLike) -> CheckedProof:
    """Verify `proof`, which is a Proof, its JSON or a file path. Raise InvalidInput if any part of it is invalid."""
    verifier = read_verifier(public_key)
    if isinstance(proof, Proof):
        return build_checked_proof(proof, verifier)
    if isinstance(proof, str) and proof.lstrip().startswith("{"):
        return build_checked_proof(Proof.parse(proof), verifier)
    with prefix_errors_with_path(proof):
        return build_checked_proof(Proof.parse(read_text(proof, MAX_PROOF_MIB)), verifier)
