"""Recomputes the Merkle tree from the events, and compares it with the stored nodes and with checkpoints."""

from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.proofs.keys import to_base64
from sendbook.ledger.proofs.leaves import compute_leaf_hashes
from sendbook.ledger.proofs.merkle import Subtree, TreeBuilder
from sendbook.ledger.proofs.notes import Checkpoint
from sendbook.ledger.proofs.report import Verification
from sendbook.ledger.store.checkpoints import CheckpointStore, get_checkpoint_origin
from sendbook.ledger.store.merkle_tree import MIN_STORED_LEVEL, MerkleTreeStore
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.store import Store


class TreeCheck:
    """`trusted_checkpoint` was stored outside the database, and its signature is already verified."""

    def __init__(self, store: Store, trusted_checkpoint: Checkpoint | None, report: Verification) -> None:
        self._report = report
        self._tree = MerkleTreeStore(store.recorder)
        self._stored_tree_size = self._tree.get_size()
        self._checkpoints = CheckpointStore(store.database)
        self._builder = TreeBuilder()
        self._last_matching_size = 0
        self._has_diverged = False
        self._trusted_checkpoint = trusted_checkpoint
        origin = get_checkpoint_origin(store.id)
        if trusted_checkpoint and trusted_checkpoint.origin != origin:
            text = f"The checkpoint is of the ledger {quote_value(trusted_checkpoint.origin)}, and this is {origin}."
            report.add_problem("checkpoint", None, text)
            self._trusted_checkpoint = None

    def check_rows(self, rows: list[LogRow]) -> None:
        """Hash the next page of the log, and compare each checkpoint and stored node that ends within it."""
        builder, trusted, leaves = self._builder, self._trusted_checkpoint, compute_leaf_hashes(rows)
        start, end = builder.size, builder.size + len(rows)
        stored_notes = {stored.size: stored.note for stored in self._checkpoints.list_between(start, end)}
        trusted_sizes = [trusted.size] if trusted and start < trusted.size <= end else []
        subtrees = []
        for size in sorted({*stored_notes, *trusted_sizes, end}):
            subtrees += builder.append_leaves(leaves[builder.size - start : size - start], MIN_STORED_LEVEL)
            if trusted and size in trusted_sizes:
                self._check_trusted_checkpoint(trusted)
            if size in stored_notes:
                self._check_stored_checkpoint(stored_notes[size])
        # After a gap every node differs, and the gap is already reported.
        if rows[-1].position == end:
            self._check_nodes(subtrees)

    def finish_tree(self) -> None:
        """Set the report's root, and report a checkpoint or stored tree that is longer than the log."""
        report, size = self._report, self._builder.size
        report.root = to_base64(self._builder.compute_root())
        latest = self._checkpoints.get_latest()
        if self._trusted_checkpoint and self._trusted_checkpoint.size > size:
            self._report_short_log("The checkpoint", self._trusted_checkpoint.size)
        elif latest and latest.size > size:
            self._report_short_log("A checkpoint in the database", latest.size)
        if self._stored_tree_size > size:
            text = f"The stored tree covers {self._stored_tree_size} events, and the log has {size}."
            report.add_problem("tree", None, text)

    def _report_short_log(self, checkpoint_name: str, checkpoint_size: int) -> None:
        size = self._builder.size
        text = f"{checkpoint_name} covers {checkpoint_size} events, and the log has only {size}."
        if self._report.has_problems("log"):
            self._report.add_problem("checkpoint", None, text)
        else:
            self._report.add_problem("checkpoint", size + 1, f"{text} It was cut off before event {size + 1}.")

    def _check_trusted_checkpoint(self, checkpoint: Checkpoint) -> None:
        if checkpoint.root == self._builder.compute_root():
            self._report.checkpointed = checkpoint.size
        else:
            # Stored checkpoints cannot narrow the range, because whoever modified the log could modify them too.
            text = f"The log doesn't extend the checkpoint: at least one of events 1 to {checkpoint.size} has changed."
            self._report.add_problem("checkpoint", None, text)

    def _check_stored_checkpoint(self, note: str) -> None:
        size = self._builder.size
        try:
            checkpoint = Checkpoint.parse_unverified(note)
        except InvalidInput, TypeError:
            self._report.add_problem("checkpoint", None, f"The database's checkpoint of {size} events is damaged.")
            return
        if (checkpoint.size, checkpoint.root) == (size, self._builder.compute_root()):
            self._last_matching_size = size
        elif not self._has_diverged:
            self._has_diverged, first = True, self._last_matching_size + 1
            text = f"At least one of events {first} to {size} has changed"
            self._report.add_problem("checkpoint", first, f"{text} since a checkpoint in the database was signed.")

    def _check_nodes(self, subtrees: list[Subtree]) -> None:
        expected_hashes = {
            (level, index): hash for level, index, hash in subtrees if (index + 1) << level <= self._stored_tree_size
        }
        stored_hashes = self._tree.load_hashes(expected_hashes)
        for (level, index), expected_hash in expected_hashes.items():
            if stored_hashes.get((level, index)) == expected_hash:
                continue
            # A modified block also changes its ancestors, which are reported only if there is no other mismatch.
            if level == MIN_STORED_LEVEL or not self._report.has_problems("tree"):
                first, last = (index << level) + 1, (index + 1) << level
                text = f"Events {first} to {last} don't match the stored tree"
                self._report.add_problem("tree", first, f"{text}: one of them has changed, or the tree has.")
