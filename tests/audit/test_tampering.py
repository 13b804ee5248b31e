"""A self-consistent rewrite of the log is detectable only with a checkpoint that is stored externally."""

import pytest

from tests.audit.helpers import (
    edit_event,
    enqueue_emails,
    execute_tampering_sql,
    list_problems,
    rebuild_derived_data,
    sqlite_only,
)

EVENT_COUNT = 600


@pytest.fixture
def trusted_checkpoint(ledger, public_key):
    enqueue_emails(ledger, EVENT_COUNT)
    return ledger.checkpoint()


def build_move_statements(start, end, offset):
    """Return SQL that moves the single-event streams from `start` to `end`, and their content, by `offset`."""
    return [
        statement
        for low, high, step in ((start, end, 10_000), (start + 10_000, end + 10_000, offset - 10_000))
        for statement in (
            f"""UPDATE sendbook_log SET position = position + {step}, first_position = first_position + {step}
            WHERE position BETWEEN {low} AND {high}""",
            f"UPDATE sendbook_content SET position = position + {step} WHERE position BETWEEN {low} AND {high}",
        )
    ]


def build_delete_statements(condition):
    return [f"DELETE FROM sendbook_{table} WHERE position {condition}" for table in ("log", "content")]


REWRITES = {
    "edited": lambda ledger: edit_event(ledger, 300, b'"channel":"email"', b'"channel":"other"'),
    "redated": lambda ledger: execute_tampering_sql(
        ledger, "UPDATE sendbook_log SET recorded_at_ms = recorded_at_ms - 1 WHERE position = 1"
    ),
    "reordered": lambda ledger: execute_tampering_sql(
        ledger,
        *build_move_statements(5, 5, 1000),
        *build_move_statements(6, 6, -1),
        *build_move_statements(1005, 1005, -999),
    ),
    "deleted": lambda ledger: execute_tampering_sql(
        ledger, *build_delete_statements("= 300"), *build_move_statements(301, EVENT_COUNT, -1)
    ),
    "truncated": lambda ledger: execute_tampering_sql(ledger, *build_delete_statements("> 500")),
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_self_consistent_rewrite_fails_trusted_checkpoint(ledger, trusted_checkpoint, rewrite):
    REWRITES[rewrite](ledger)
    rebuild_derived_data(ledger)
    assert ledger.verify().problems == []
    report = ledger.verify(trusted_checkpoint)
    assert [check for check, _ in list_problems(report)] == ["checkpoint"]
    assert report.checkpointed == 0


@sqlite_only
def test_truncated_log_reports_first_missing_position_and_still_fails_after_appends(ledger, trusted_checkpoint):
    REWRITES["truncated"](ledger)
    rebuild_derived_data(ledger)
    assert list_problems(ledger.verify(trusted_checkpoint)) == [("checkpoint", 501)]
    enqueue_emails(ledger, 200, "filler")
    assert list_problems(ledger.verify(trusted_checkpoint)) == [("checkpoint", None)]


def test_gap_is_reported_with_its_position(ledger, trusted_checkpoint):
    execute_tampering_sql(ledger, *build_delete_statements("= 300"))
    assert list_problems(ledger.verify(trusted_checkpoint))[0] == ("log", 300)


@sqlite_only
def test_stored_tree_locates_edit_within_one_block(ledger, trusted_checkpoint):
    REWRITES["edited"](ledger)
    [problem] = [problem for problem in ledger.verify().problems if problem.check == "tree"]
    assert str(problem).startswith("Events 257 to 512 don't match the stored tree")


def test_edited_content_is_reported_with_its_position(ledger, trusted_checkpoint):
    execute_tampering_sql(ledger, "UPDATE sendbook_content SET message = 'Goodbye' WHERE position = 77")
    rebuild_derived_data(ledger)
    assert list_problems(ledger.verify(trusted_checkpoint)) == [("content", 77)]


@sqlite_only
def test_edit_after_checkpoint_is_undetected_and_report_gives_covered_size(ledger, trusted_checkpoint):
    enqueue_emails(ledger, 10, "later")
    edit_event(ledger, EVENT_COUNT + 5, b'"channel":"email"', b'"channel":"other"')
    rebuild_derived_data(ledger)
    report = ledger.verify(trusted_checkpoint)
    assert (report.ok, report.checkpointed, report.events) == (True, EVENT_COUNT, EVENT_COUNT + 10)
