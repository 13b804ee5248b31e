"""Creates and reads a signing key's file, and the adjacent file of its public key."""

import os
from pathlib import Path

from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.proofs.files import PathLike, prefix_errors_with_path, read_text
from sendbook.ledger.proofs.keys import SignerKey, VerifierKey


def get_public_key_path(signing_key_path: PathLike) -> Path:
    return Path(f"{os.fspath(signing_key_path)}.pub")


def create_key(path: PathLike, name: str) -> VerifierKey:
    """Write a new signing key to `path` and its public key to `path`.pub. Return the public key."""
    key = SignerKey.generate_key(name)
    with prefix_errors_with_path(path):
        if os.path.lexists(path):
            raise InvalidInput("it exists already, and a key is never overwritten. Choose another file.")
        with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(f"{key.serialize_private_key()}\n")
            file.flush()
            os.fsync(file.fileno())
    with prefix_errors_with_path(get_public_key_path(path)):
        get_public_key_path(path).write_text(f"{key.verifier}\n", "utf-8")
    return key.verifier


def read_signer(path: PathLike) -> SignerKey:
    if os.fspath(path).startswith("PRIVATE+KEY+"):
        raise InvalidInput("key: must be the path of the signing key's file, and not the key itself.")
    with prefix_errors_with_path(path):
        if not os.path.exists(path):
            raise InvalidInput("there is no signing key here. `sendbook keygen` makes one.")
        return SignerKey.parse(read_text(path))


def read_verifier(line_or_path: PathLike) -> VerifierKey:
    """Parse a public key, given as its text or as the path of its file."""
    if isinstance(line_or_path, str) and "+" in line_or_path and not os.path.exists(line_or_path):
        return VerifierKey.parse(line_or_path)
    with prefix_errors_with_path(line_or_path):
        return VerifierKey.parse(read_text(line_or_path))


def read_adjacent_verifier(signing_key_path: PathLike) -> VerifierKey:
    """Return the public key of the local signing key, for an operator who verifies without specifying one."""
    public_key_path = get_public_key_path(signing_key_path)
    if public_key_path.exists():
        return read_verifier(public_key_path)
    if os.path.exists(signing_key_path):
        return read_signer(signing_key_path).verifier
    raise InvalidInput(f"there is no {public_key_path} to check the signature with. Give the public key.")
