"""Copies a ledger from one snapshot of the source, in one transaction of the target. The copy starts paused."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.mark_restored import RESTORE_PAUSE_REASON, mark_open_work
from sendbook.commands.moved_ledger import set_global_pause
from sendbook.commands.pause import lift_pause
from sendbook.ledger.domain.errors import InvalidInput, StoreError
from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.ledger.proofs.keys import to_base64
from sendbook.ledger.proofs.leaves import compute_leaf_hashes
from sendbook.ledger.proofs.merkle import TreeBuilder, compute_root
from sendbook.ledger.store import ledger_copy, schema
from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.merkle_tree import MIN_STORED_LEVEL, MerkleTreeStore
from sendbook.ledger.store.snapshot import iter_content_pages, iter_log_pages
from sendbook.ledger.store.store import Store
from sendbook.ledger.store.worker_registry import WorkerRegistry
from sendbook.projections.engine.runner import ProgressCallback

# The target's transaction is idle while each page is read from the source.
_TARGET_IDLE_TIMEOUT_MS = 600_000
_MOVED_REASON = "This ledger was moved to another database."
_MOVE_TARGET_REASON = "This ledger was moved here from another database."
_FAILED_MOVE_REASON = "The move to another database failed."


class Copied(NamedTuple):
    """`root` is the Merkle root of the first `events` events in both ledgers. The copy's own events follow them."""

    target: str
    events: int
    root: str
    open_deliveries: int
    inbox_rows: int


def copy_ledger(
    source: Store, target: Database, audit_info: AuditInfo, progress: ProgressCallback | None, *, move: bool = False
) -> Copied:
    """Copy `source` into `target`. Raise InvalidInput if `target` is in use.

    The copy's open work is marked as possibly sent, unless `move` has first stopped `source` from sending.
    """
    actor = audit_info.actor
    with (
        _create_target_ledger(source, target) as target_store,
        _stop_source(source, actor) if move else nullcontext(False) as is_sole_copy,
        source.database.open_snapshot(),
    ):
        tree = _copy_log(source, target, progress)
        inbox_ids = _copy_inbox(source, target)
        ledger_copy.copy_verbatim_tables(source.database, target)
        _verify_copied_log(target_store, tree)
        open_delivery_count = ledger_copy.count_schedule_rows(target)
        last_rows = target_store.recorder.select_at([tree.size])
        since_ms = last_rows[0].recorded_at_ms if last_rows else 0
        if not is_sole_copy:
            mark_open_work(target_store, actor, since_ms)
        reason = _MOVE_TARGET_REASON if is_sole_copy else RESTORE_PAUSE_REASON
        set_global_pause(target_store, AuditInfo(actor=actor, reason=reason), restored=not is_sole_copy)
    if move:
        source.inbox.mark_copied(inbox_ids, since_ms)
    return Copied(target.display_name, tree.size, to_base64(tree.compute_root()), open_delivery_count, len(inbox_ids))


@contextmanager
def _stop_source(source: Store, actor: str) -> Iterator[bool]:
    """Mark `source` as moved. Yield False if it already was, since the earlier copy may then have sent its open work.

    An error undoes the mark. The target's commit is outside this block, because it may succeed and still raise.
    """
    previous_pause = set_global_pause(source, AuditInfo(actor=actor, reason=_MOVED_REASON), moved=True)
    if previous_pause and previous_pause.moved:
        yield False
        return
    try:
        yield True
    except BaseException:
        audit_info = AuditInfo(actor=actor, reason=_FAILED_MOVE_REASON)
        set_global_pause(source, audit_info)
        if previous_pause is None:
            lift_pause(source, ALL_CHANNELS, audit_info)
        raise


@contextmanager
def _create_target_ledger(source: Store, target: Database) -> Iterator[Store]:
    """Yield an empty ledger with the ID and secret of `source`, inside a transaction.

    The transaction also creates the tables, so an interrupted copy leaves no ledger that could be opened.
    """
    _require_unused_target(target, source.id)
    target.initialize_storage()
    with target.transaction():
        target.set_idle_timeout(_TARGET_IDLE_TIMEOUT_MS)
        schema.migrate_schema(target, source.secret)
        ledger_copy.lock_empty_tables(target)
        _require_unused_target(target, source_id=None)
        ledger_copy.replace_ledger_identity(target, source.id, source.secret)
        yield Store(target, source.random, create=False)


def _require_unused_target(target: Database, source_id: str | None) -> None:
    if not schema.get_stored_format(target):
        return
    name = target.display_name
    if not ledger_copy.is_ledger_empty(target):
        raise InvalidInput(f"{name} holds a ledger that isn't empty. Copy to a new file or an empty database.")
    if source_id is not None and ledger_copy.has_ledger_id(target, source_id):
        raise InvalidInput(f"{name} is the ledger that is being copied. Specify a different target.")
    if WorkerRegistry(target).list_live_workers(target.get_time_ms()):
        raise InvalidInput(f"a worker is running on {name}, and would keep its old secret. Stop it first.")


def _copy_log(source: Store, target: Database, progress: ProgressCallback | None) -> TreeBuilder:
    """Copy the events and their content. Return the Merkle tree of the events as they were read."""
    tree, head_position = TreeBuilder(), source.recorder.get_head_position()
    for log_rows in iter_log_pages(source.database):
        after, until = tree.size, tree.size + len(log_rows)
        if (log_rows[0].position, log_rows[-1].position) != (after + 1, until):
            raise StoreError(f"the log has a gap after event {after}, so nothing was copied. Run `sendbook verify`.")
        tree.append_leaves(compute_leaf_hashes(log_rows), MIN_STORED_LEVEL)
        ledger_copy.insert_log_rows(target, log_rows)
        for content_rows in iter_content_pages(source.database, after, until):
            ledger_copy.insert_content_rows(target, content_rows)
        if progress:
            progress(until, head_position)
    return tree


def _copy_inbox(source: Store, target: Database) -> list[int]:
    """Copy the pending rows and then the rejected rows. Return their IDs in `source`."""
    ids: list[int] = []
    for rejected in (False, True):
        for rows in source.inbox.iter_pages(rejected=rejected):
            ledger_copy.insert_inbox_rows(target, rows)
            ids += (row.id for row in rows)
    return ids


def _verify_copied_log(target_store: Store, source_tree: TreeBuilder) -> None:
    """Build the target's Merkle tree from its stored events, and compare its root with that of `source_tree`."""
    target_tree, size = MerkleTreeStore(target_store.recorder), source_tree.size
    target_tree.extend_tree(size)
    if compute_root(size, target_tree.build_hash_lookup(size)) != source_tree.compute_root():
        name = target_store.database.display_name
        raise StoreError(f"the Merkle root of the events in {name} differs from the source's, so nothing was copied.")
