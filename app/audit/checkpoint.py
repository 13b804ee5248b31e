"""Signs checkpoints, each consistent with those signed before."""

from pathlib import Path

from sendbook.ledger.domain.errors import InvalidInput, StoreError
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.proofs.files import PathLike, prefix_errors_with_path, read_text, write_atomically
from sendbook.ledger.proofs.key_files import read_signer
from sendbook.ledger.proofs.keys import to_base64
from sendbook.ledger.proofs.merkle import SubtreeHash, build_consistency_proof, compute_root, verify_consistency
from sendbook.ledger.proofs.notes import Checkpoint
from sendbook.ledger.proofs.report import InconsistentLog, SignedCheckpoint
from sendbook.ledger.store.checkpoints import CheckpointStore, StoredCheckpoint, get_checkpoint_origin
from sendbook.ledger.store.merkle_tree import MerkleTreeStore
from sendbook.ledger.store.store import Store


class CheckpointSigner:
    """Also writes its latest checkpoint to a file, because restoring a backup rolls back those in the database.

    The file is in `directory`, which also gets a copy of every checkpoint, or else next to `key_path`.
    """

    def __init__(self, store: Store, key_path: PathLike, directory: str | None) -> None:
        self.key = read_signer(key_path)
        self._store = store
        self._directory = Path(directory) if directory else None
        self._file_prefix = f"{store.id[:12]}-{self.key.verifier.id.hex()}"
        self._latest_path = (self._directory or Path(key_path).parent) / f"{self._file_prefix}-latest.checkpoint"

    def sign_checkpoint(self, size: int = 0) -> StoredCheckpoint:
        """Sign and store a checkpoint of at least the first `size` events, or of all events if `size` is 0.

        Raise InconsistentLog if the log does not extend the latest checkpoint in the file or in the database.
        """
        store = self._store
        checkpoints, tree = CheckpointStore(store.database), MerkleTreeStore(store.recorder)
        # Read these before the head, or a concurrent signer's checkpoint could make the log appear truncated.
        latest = checkpoints.get_latest()
        previous_checkpoints = self._read_latest_file()
        if latest:
            previous_checkpoints.append(parse_stored_checkpoint(latest))
        head = store.recorder.get_head_position()
        size = min(head, max([size or head, *(previous.size for previous in previous_checkpoints)]))
        tree.extend_tree(size)
        get_hash = tree.build_hash_lookup(size)
        checkpoint = Checkpoint(get_checkpoint_origin(store.id), size, compute_root(size, get_hash))
        for previous in previous_checkpoints:
            _require_extension(previous, checkpoint, get_hash)
        signed = StoredCheckpoint(size, store.database.get_time_ms(), checkpoint.to_signed_note(self.key))
        _write_checkpoint_file(self._latest_path, signed.note)
        if self._directory:
            _write_checkpoint_file(self._directory / f"{self._file_prefix}-{size:012}.checkpoint", signed.note)
        checkpoints.save_checkpoint(signed)
        return signed

    def _read_latest_file(self) -> list[Checkpoint]:
        """Return a list of the checkpoint that this key signed last, or [] if there is no file."""
        with prefix_errors_with_path(self._latest_path):
            if not self._latest_path.exists():
                return []
            return [Checkpoint.parse_verified(read_text(self._latest_path), self.key.verifier)]


def parse_stored_checkpoint(stored: StoredCheckpoint) -> Checkpoint:
    """Parse `stored` without verifying its signature. Raise StoreError if it is malformed."""
    try:
        return Checkpoint.parse_unverified(stored.note)
    except InvalidInput, TypeError:
        raise StoreError(
            f"the database's checkpoint of {stored.size} events is damaged. Run `sendbook verify`."
        ) from None


def to_signed_checkpoint(stored: StoredCheckpoint) -> SignedCheckpoint:
    checkpoint = parse_stored_checkpoint(stored)
    root, signed_at = to_base64(checkpoint.root), to_datetime(stored.signed_at_ms)
    return SignedCheckpoint(origin=checkpoint.origin, size=checkpoint.size, root=root, at=signed_at, note=stored.note)


def _require_extension(old: Checkpoint, new: Checkpoint, get_hash: SubtreeHash) -> None:
    if not old.size:
        return
    if old.size <= new.size:
        proof = build_consistency_proof(old.size, new.size, get_hash)
        if verify_consistency(old.size, new.size, old.root, proof, new.root):
            return
    raise InconsistentLog(
        f"the log doesn't extend the checkpoint of {old.size} events that was signed before, so nothing was signed."
        " Run `sendbook verify`. A ledger that was restored from an older copy needs a new key."
    )


def _write_checkpoint_file(path: Path, note: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            file.write(note)
        path.chmod(0o644)
    except OSError as error:
        raise InvalidInput(
            f"can't write the checkpoint to {path.parent}: {error.strerror}."
            " Set checkpoints.folder to a writable directory."
        ) from None
