"""Builds the inclusion proof of one notification's events."""

from sendbook.audit.checkpoint import CheckpointSigner, parse_stored_checkpoint
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.identity import get_delivery_id, get_notification_id
from sendbook.ledger.proofs.keys import to_base64
from sendbook.ledger.proofs.merkle import SubtreeHash, build_inclusion_proof
from sendbook.ledger.proofs.notes import has_signature_from
from sendbook.ledger.proofs.proof import Proof, ProvenEvent
from sendbook.ledger.proofs.report import InconsistentLog, NotCheckpointed
from sendbook.ledger.store.checkpoints import CheckpointStore, StoredCheckpoint
from sendbook.ledger.store.merkle_tree import MerkleTreeStore
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.store import Store

# An idempotency key can be reused any number of times.
_MAX_PROVEN_REPEATS = 100


def build_proof(store: Store, deliveries: list[Delivery], signer: CheckpointSigner | None, with_content: bool) -> Proof:
    """Return the proof for `deliveries`, which belong to one notification.

    If no stored checkpoint covers their events, sign one with `signer`, or raise NotCheckpointed if that is None.
    """
    first_delivery = deliveries[0]
    rows = store.recorder.select_streams(delivery.id for delivery in deliveries)
    repeats_stream_id = store.id_factory.compute_repeats_stream_id(first_delivery.id)
    repeat_rows = store.recorder.select_streams([repeats_stream_id], last=_MAX_PROVEN_REPEATS)
    signed = _get_covering_checkpoint(store, max(rows + repeat_rows if signer else rows).position, signer)
    checkpoint, tree = parse_stored_checkpoint(signed), MerkleTreeStore(store.recorder)
    rows = sorted(rows + [row for row in repeat_rows if row.position <= checkpoint.size])
    tree.extend_tree(checkpoint.size)
    get_hash = tree.build_hash_lookup(checkpoint.size)
    blobs = store.content.select_personal_data_blobs(row.position for row in rows) if with_content else {}
    proof = Proof(
        id=(first_delivery.id if len(deliveries) == 1 else get_notification_id(first_delivery.id)).hex(),
        checkpoint=signed.note,
        events=[_to_proven_event(row, checkpoint.size, get_hash, blobs.get(row.position)) for row in rows],
        # The shared message may remain for other targets, but an erased delivery's proof must not include it.
        message=_load_message_base64(store, first_delivery) if blobs else None,
    )
    if error := next(proof.iter_errors(checkpoint), None):
        raise InconsistentLog(f"no proof can be made: {error}. Run `sendbook verify`.")
    return proof


def _get_covering_checkpoint(store: Store, position: int, signer: CheckpointSigner | None) -> StoredCheckpoint:
    """Return a checkpoint that covers `position` and, if there is a `signer`, has its signature."""
    latest = CheckpointStore(store.database).get_latest()
    covers_position = latest is not None and parse_stored_checkpoint(latest).size >= position
    if latest and covers_position and (not signer or has_signature_from(latest.note, signer.key.verifier)):
        return latest
    if not signer:
        raise NotCheckpointed(
            "no checkpoint covers all of its events yet, and there is no signing key here that this request may use."
            " Run `sendbook checkpoint` where the key is, after `sendbook keygen` if there is none."
            " With checkpoints.every, workers sign one periodically."
        )
    # Sign no more than needed. A backup shares this prefix with its original, and signing more would fork the two.
    return signer.sign_checkpoint(position)


def _to_proven_event(row: LogRow, size: int, get_hash: SubtreeHash, salted_blob: bytes | None) -> ProvenEvent:
    return ProvenEvent(
        position=row.position,
        origin=row.first_position,
        at=row.recorded_at_ms,
        version=row.version,
        stream=row.stream_id.hex(),
        type=row.type,
        data=row.data.decode(),
        path=[to_base64(hash) for hash in build_inclusion_proof(row.position - 1, size, get_hash)],
        content=to_base64(salted_blob) if salted_blob else None,
    )


def _load_message_base64(store: Store, delivery: Delivery) -> str | None:
    [first_delivery] = store.repository.get_deliveries([get_delivery_id(delivery.id, 0)]).values()
    message = store.content.select_message_blob(first_delivery.first_position)
    return to_base64(message) if message else None
