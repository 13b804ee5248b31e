"""Signs checkpoints, verifies and builds proofs with a ledger's [checkpoints] settings."""

import os

from sendbook.config import CheckpointSettings
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.proofs.files import PathLike, prefix_errors_with_path, read_text
from sendbook.ledger.proofs.report import SignedCheckpoint, Verification
from sendbook.ledger.store.checkpoints import CheckpointStore
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ProgressCallback
from sendbook.projections.engine.view import View
lazy from sendbook.audit.checkpoint import CheckpointSigner, to_signed_checkpoint
lazy from sendbook.audit.prove import build_proof
lazy from sendbook.audit.verify import verify_ledger
lazy from sendbook.ledger.proofs.key_files import read_adjacent_verifier, read_verifier
lazy from sendbook.ledger.proofs.notes import Checkpoint
lazy from sendbook.ledger.proofs.proof import Proof


class Auditor:
    """Wherever `key_path` or `public_key` is None, the configured key is used."""

    def __init__(self, store: Store, settings: CheckpointSettings) -> None:
        self._store = store
        self._settings = settings

    def create_signer(self, key_path: PathLike | None) -> CheckpointSigner:
        return CheckpointSigner(self._store, key_path or self._settings.key, self._settings.folder)

    def sign_checkpoint(self, key_path: PathLike | None) -> SignedCheckpoint:
        return to_signed_checkpoint(self.create_signer(key_path).sign_checkpoint())

    def get_latest_checkpoint(self) -> SignedCheckpoint | None:
        row = CheckpointStore(self._store.database).get_latest()
        return to_signed_checkpoint(row) if row else None

    def verify_ledger(
        self,
        views: list[View],
        checkpoint: SignedCheckpoint | PathLike | None,
        public_key: PathLike | None,
        progress: ProgressCallback | None,
    ) -> Verification:
        trusted_checkpoint = None if checkpoint is None else self._load_checkpoint(checkpoint, public_key)
        return verify_ledger(self._store, views, trusted_checkpoint, progress)

    def build_proof(
        self, deliveries: list[Delivery], key_path: PathLike | None, include_content: bool, sign: bool = True
    ) -> Proof:
        """Return a proof of `deliveries`. Without `sign` and a readable key, an existing checkpoint must cover them."""
        can_sign = sign and (key_path is not None or os.access(self._settings.key, os.R_OK))
        signer = self.create_signer(key_path) if can_sign else None
        return build_proof(self._store, deliveries, signer, include_content)

    def _load_checkpoint(self, source: SignedCheckpoint | PathLike, public_key: PathLike | None) -> Checkpoint:
        """Parse a checkpoint, its text or its file, and verify its signature."""
        verifier = read_verifier(public_key) if public_key else read_adjacent_verifier(self._settings.key)
        if isinstance(source, SignedCheckpoint) or (isinstance(source, str) and "\n" in source):
            return Checkpoint.parse_verified(str(source), verifier)
        with prefix_errors_with_path(source):
            return Checkpoint.parse_verified(read_text(source), verifier)
