"""Verifies a ledger in one read-only pass over one snapshot."""

from collections.abc import Sequence

from sendbook.audit.verify_content import check_content, check_content_past_head
from sendbook.audit.verify_log import LogCheck, replay_rows
from sendbook.audit.verify_schedule import ScheduleCheck
from sendbook.audit.verify_tree import TreeCheck
from sendbook.audit.verify_views import ViewCheck
from sendbook.ledger.proofs.notes import Checkpoint
from sendbook.ledger.proofs.report import Check, Verification
from sendbook.ledger.store.backends.scratch import open_scratch_database
from sendbook.ledger.store.snapshot import iter_log_pages
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ProgressCallback
from sendbook.projections.engine.view import View

# Views and the schedule are derived from the log and content. If one of these checks fails, theirs are skipped.
_SOURCE_DATA_CHECKS: tuple[Check, ...] = ("log", "rules", "content")


def verify_ledger(
    store: Store, views: Sequence[View], trusted_checkpoint: Checkpoint | None, progress: ProgressCallback | None
) -> Verification:
    """Check the log, content, Merkle tree, `views` and schedule, and that the log extends `trusted_checkpoint`."""
    report = Verification()
    with open_scratch_database() as scratch:
        view_check = ViewCheck(store, views, scratch, report)
        schedule_check = ScheduleCheck(store, scratch, report)
        with store.database.open_snapshot():
            view_check.copy_live_views()
            head = store.recorder.get_head_position()
            log_check, tree_check = LogCheck(store, report), TreeCheck(store, trusted_checkpoint, report)
            for rows in iter_log_pages(store.database):
                log_check.check_rows(rows)
                tree_check.check_rows(rows)
                batch = replay_rows(store, rows, report)
                check_content(batch, report)
                if not report.has_problems(*_SOURCE_DATA_CHECKS):
                    view_check.apply_batch(batch)
                    schedule_check.apply_batch(batch)
                if progress:
                    progress(report.events, head)
            tree_check.finish_tree()
            check_content_past_head(store, head, report)
            if not report.has_problems(*_SOURCE_DATA_CHECKS):
                view_check.compare_tables()
                schedule_check.compare_rows()
    return report
