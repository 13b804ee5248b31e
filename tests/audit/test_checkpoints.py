import struct
import threading
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from sendbook import InvalidInput, Ledger, StoreError, keygen
from sendbook.audit import merkle_maintenance
from sendbook.ledger.proofs.report import InconsistentLog
from sendbook.ledger.store.merkle_tree import BLOCK_SIZE, MerkleTreeStore
from tests.audit.helpers import (
    edit_event,
    enqueue_emails,
    execute_tampering_sql,
    list_problems,
    rebuild_derived_data,
    send_email,
    sqlite_only,
)
from tests.ledger.proofs.test_merkle import compute_reference_root
from tests.support.internals import get_store
from tests.support.waiting import wait_until


def encode_documented_leaf(position, first_position, recorded_at_ms, version, stream_id, event_type, data):
    strings = (stream_id, event_type.encode(), data)
    header = struct.pack(">4Q3I", position, first_position, recorded_at_ms, version, *map(len, strings))
    return header + b"".join(strings)


def test_checkpoint_matches_documented_format_at_every_size(ledger, public_key):
    verifier = Ed25519PublicKey.from_public_bytes(b64decode(public_key.split("+", 2)[2])[1:])
    for step, message_count in enumerate((0, 1, 254, 1, 1, 520)):
        enqueue_emails(ledger, message_count, f"step-{step}")
        text, _, signature = ledger.checkpoint().note.partition("\n\n")
        origin, size, root = text.split("\n")
        entries = [encode_documented_leaf(*row) for row in get_store(ledger).recorder.select_page(0, 1000)]
        assert (origin, int(size)) == (f"sendbook/{get_store(ledger).id}", len(entries))
        assert b64decode(root) == compute_reference_root(entries)
        verifier.verify(b64decode(signature.split()[2])[4:], f"{text}\n".encode())
    assert ledger.verify().root == root == ledger.latest_checkpoint().root


@sqlite_only
def test_log_extends_each_earlier_checkpoint(ledger, public_key):
    checkpoints = []
    for step in range(3):
        checkpoints.append(ledger.checkpoint())
        enqueue_emails(ledger, 150, f"step-{step}")
    reports = [ledger.verify(checkpoint.note, public_key=public_key) for checkpoint in checkpoints]
    assert [(report.ok, report.checkpointed) for report in reports] == [(True, 0), (True, 150), (True, 300)]


@pytest.mark.parametrize("deleted_copy", ["database", "file"])
@sqlite_only
def test_rewritten_log_is_not_signed(ledger, public_key, deleted_copy):
    enqueue_emails(ledger, 10)
    ledger.checkpoint()
    edit_event(ledger, 3, b'"email"', b'"other"')
    if deleted_copy == "database":
        rebuild_derived_data(ledger)
    else:
        next(Path().glob("*.checkpoint")).unlink()
    enqueue_emails(ledger, 5, "more")
    before = ledger.latest_checkpoint()
    with pytest.raises(InconsistentLog, match="doesn't extend the checkpoint of 10 events"):
        ledger.checkpoint()
    assert ledger.latest_checkpoint() == before


@sqlite_only
@pytest.mark.parametrize("lost_count", [5, 20], ids=["backup log is longer", "backup log is shorter"])
def test_restored_backup_requires_new_key(ledger, public_key, lost_count):
    enqueue_emails(ledger, 10)
    ledger.copy("backup.db")
    enqueue_emails(ledger, lost_count, "lost")
    ledger.checkpoint()
    with Ledger("backup.db") as restored:
        # The copy marks each open delivery as possibly sent, and pauses all channels.
        event_count = 10 + 10 + 1
        with pytest.raises(InconsistentLog, match="needs a new key"):
            restored.checkpoint()
        keygen("new.key")
        assert restored.verify(restored.checkpoint("new.key"), public_key="new.key.pub").checkpointed == event_count


def test_concurrent_signers_and_sends_give_consistent_checkpoints(ledger, public_key):
    def send_and_sign(number):
        enqueue_emails(ledger, 90, f"signer-{number}")
        return ledger.checkpoint()

    with ThreadPoolExecutor(4) as threads:
        checkpoints = list(threads.map(send_and_sign, range(8)))
    assert ledger.verify(min(checkpoints, key=lambda checkpoint: checkpoint.size)).problems == []


@sqlite_only
def test_checkpoint_of_other_ledger_or_key_is_rejected(ledger, public_key):
    with Ledger("other.db") as other:
        assert list_problems(ledger.verify(other.checkpoint())) == [("checkpoint", None)]
    with pytest.raises(InvalidInput, match="not by the key"):
        ledger.verify(ledger.checkpoint(), public_key=keygen("other.key"))


def test_missing_tree_node_is_reported_and_restored_by_rebuild(ledger, public_key):
    enqueue_emails(ledger, 3 * BLOCK_SIZE)
    root = ledger.checkpoint().root
    execute_tampering_sql(ledger, f"DELETE FROM sendbook_tree WHERE node = {2 * BLOCK_SIZE}")
    assert list_problems(ledger.verify()) == [("tree", 1)]
    with pytest.raises(StoreError, match="sendbook rebuild tree"):
        ledger.checkpoint()
    ledger.rebuild("tree")
    assert (ledger.verify().problems, ledger.checkpoint().root) == ([], root)


@sqlite_only
def test_tree_stores_two_rows_per_block(ledger, public_key):
    enqueue_emails(ledger, 4 * BLOCK_SIZE + 9)
    ledger.checkpoint()
    assert get_store(ledger).database.fetch_rows("SELECT count(*) FROM sendbook_tree") == [(7,)]


@sqlite_only
def test_tree_updater_throttles_when_busy_and_catches_up_when_idle(ledger, monkeypatch):
    monkeypatch.setattr(merkle_maintenance, "TREE_UPDATE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(merkle_maintenance, "_MAX_EVENTS_WHEN_BUSY", BLOCK_SIZE)
    updater, tree = merkle_maintenance.MerkleTreeUpdater(get_store(ledger)), MerkleTreeStore(get_store(ledger).recorder)
    enqueue_emails(ledger, 4 * BLOCK_SIZE)
    list(ledger.list(limit=1))
    assert tree.get_size() == 0
    assert (updater.run_once(), tree.get_size()) == (False, BLOCK_SIZE)
    assert (updater.run_once(), tree.get_size()) == (False, 4 * BLOCK_SIZE)


@sqlite_only
def test_running_worker_extends_tree(ledger):
    ledger.pause("*")
    enqueue_emails(ledger, BLOCK_SIZE)
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(ledger.work, stop=stop)
        try:
            wait_until(lambda: MerkleTreeStore(get_store(ledger).recorder).get_size() == BLOCK_SIZE)
        finally:
            stop.set()
    future.result()


def test_worker_signs_periodic_checkpoints_and_writes_copies(open_ledger, provider, clock, public_key):
    settings = {"checkpoints": {"every": "1h", "folder": "external/checkpoints"}}
    ledger, sizes = open_ledger(settings, channels={"email": provider.make_channel()}), []
    for key, duration in (("ann", "59m"), ("bob", "1m"), ("cat", "2h"), (None, "0s")):
        if key:
            send_email(ledger, key)
        ledger.work(drain=True)
        sizes.append(ledger.latest_checkpoint().size)
        clock.advance(duration)
    assert sizes == [4, 4, 12, 12]
    files = sorted(Path("external/checkpoints").glob("*-0*[0-9].checkpoint"))
    assert {ledger.verify(file).checkpointed for file in files} == {4, 12}


@sqlite_only
def test_worker_with_checkpoint_interval_fails_to_start_without_key(open_ledger):
    with pytest.raises(InvalidInput, match="sendbook keygen"):
        open_ledger({"checkpoints": {"every": "1h"}}).work(drain=True)
