import pytest

from sendbook import Outcome
from sendbook.commands import erase
from sendbook.ledger.store import snapshot
from tests.audit.helpers import (
    deliver_all,
    edit_event,
    enqueue_emails,
    execute_tampering_sql,
    get_event_position,
    list_problems,
    run_background_traffic,
    run_on_other_thread,
    send_email,
    sqlite_only,
)
from tests.support.internals import get_store, get_view_runner


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(snapshot, "PAGE_ROWS", 7)


def test_empty_ledger_verifies_with_empty_root(ledger):
    report = ledger.verify()
    assert (report.ok, report.events, report.root) == (True, 0, "47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU=")


def test_report_is_independent_of_page_size(populated_ledger, request):
    report = populated_ledger.verify()
    assert report.problems == []
    assert report.events == len(list(populated_ledger.events()))
    assert {"deliveries", "suppressions", "gates"} <= set(report.views)
    request.getfixturevalue("small_pages")
    assert populated_ledger.verify() == report


def test_lagging_views_verify_and_are_not_modified(populated_ledger, small_pages):
    database = get_store(populated_ledger).database
    before = database.fetch_rows("SELECT name, position FROM sendbook_views ORDER BY name")
    enqueue_emails(populated_ledger, 10)
    populated_ledger.cancel("later")
    assert populated_ledger.verify().problems == []
    assert database.fetch_rows("SELECT name, position FROM sendbook_views ORDER BY name") == before
    assert not database.has_table("sendbook_tree")


def test_ledger_verifies_after_each_erasure_of_shared_message(populated_ledger):
    populated_ledger.suppress("eve@example.com", tenant="acme", reason="one tenant's note")
    populated_ledger.suppress("eve@example.com", reason="another note")
    for to, tenant in [("eve", "acme"), ("eve", None), ("fay", None), ("gus", None), ("later", None)]:
        populated_ledger.erase(f"{to}@example.com", tenant=tenant)
        assert populated_ledger.verify().problems == []
    assert populated_ledger.message("both") is None


def test_verify_reads_one_snapshot_despite_concurrent_changes(populated_ledger, small_pages, monkeypatch):
    monkeypatch.setattr(erase, "SCRUB_TIMEOUT_SECONDS", 0)
    before = populated_ledger.verify()
    steps = [
        populated_ledger.rebuild,
        lambda: deliver_all(populated_ledger),
        lambda: populated_ledger.erase("later@example.com"),
    ]
    assert populated_ledger.verify(progress=lambda *_: steps and run_on_other_thread(steps.pop())) == before
    assert not steps
    assert populated_ledger.verify().events > before.events


def test_verify_reports_no_problems_under_traffic(ledger):
    with run_background_traffic(ledger) as wait_for_iteration:
        for _ in range(4):
            wait_for_iteration()
            assert ledger.verify().problems == []


def test_delivery_in_flight_verifies(ledger):
    send_email(ledger, "ann")
    [claim] = ledger.claim("email")
    assert ledger.verify().problems == []
    ledger.report(claim, Outcome.uncertain("timeout"))
    assert ledger.verify().problems == []


def test_corrupt_content_is_reported_with_its_position(populated_ledger):
    ann, bob, cat, both = (
        get_event_position(populated_ledger, key, "intent-recorded") for key in ("ann", "bob", "cat", "both")
    )
    acknowledged = get_event_position(populated_ledger, "ann", "acknowledged")
    populated_ledger.erase("eve@example.com")
    execute_tampering_sql(
        populated_ledger,
        f"UPDATE sendbook_content SET message = 'Dear someone else' WHERE position = {ann}",
        f"UPDATE sendbook_content SET personal_data = '0123456789abcdef{{}}' WHERE position = {bob}",
        f"UPDATE sendbook_content SET personal_data = NULL WHERE position = {cat}",
        f"UPDATE sendbook_content SET message = NULL WHERE position = {both}",
        f"INSERT INTO sendbook_content (position, personal_data) VALUES ({acknowledged}, 'extra'), (9999, 'extra')",
    )
    report = populated_ledger.verify()
    assert list_problems(report) == [("content", position) for position in (ann, bob, cat, both, acknowledged, 9999)]
    assert str(report.problems[0]) == f"The message of event {ann} doesn't match its digest."


def test_content_stored_after_erasure_is_reported(populated_ledger):
    [(_, personal_data, message)] = get_store(populated_ledger).content.select_rows([1]).values()
    populated_ledger.erase("ann@example.com")
    execute_tampering_sql(
        populated_ledger,
        ("UPDATE sendbook_content SET personal_data = $1, message = $2 WHERE position = 1", personal_data, message),
    )
    assert [str(problem) for problem in populated_ledger.verify().problems] == [
        f"The {blob_name} of event 1 is still stored, although it was erased." for blob_name in ("content", "message")
    ]


def test_illegal_event_is_reported_once(populated_ledger, small_pages):
    started = get_event_position(populated_ledger, "ann", "attempt-started")
    edit_event(populated_ledger, started, b'"attempt":1', b'"attempt":2')
    assert list_problems(populated_ledger.verify()) == [("rules", started)]


@sqlite_only
def test_undecodable_event_is_reported(populated_ledger):
    execute_tampering_sql(populated_ledger, ("UPDATE sendbook_log SET data = $1 WHERE position = 2", b"nonsense"))
    assert list_problems(populated_ledger.verify()) == [("rules", 2)]


@sqlite_only
def test_event_stored_as_sqlite_text_is_reported(populated_ledger, small_pages):
    populated_ledger.erase("ann@example.com")
    erased = populated_ledger.verify().events
    execute_tampering_sql(
        populated_ledger, f"UPDATE sendbook_log SET data = CAST(data AS text) WHERE position IN (1, {erased})"
    )
    assert {("log", 1), ("log", erased)} <= set(list_problems(populated_ledger.verify()))


@pytest.mark.parametrize(
    "assignment", ["recorded_at_ms = recorded_at_ms - 5000", "version = version + 1", "stream_id = 'another stream!!'"]
)
def test_wrong_time_version_or_stream_is_reported(populated_ledger, assignment):
    last_position = get_event_position(populated_ledger, "unwanted", "cancelled")
    execute_tampering_sql(populated_ledger, f"UPDATE sendbook_log SET {assignment} WHERE position = {last_position}")
    assert set(list_problems(populated_ledger.verify())) == {("log", last_position)}


@sqlite_only
def test_changed_secret_is_reported(populated_ledger, open_ledger):
    execute_tampering_sql(populated_ledger, ("UPDATE sendbook_ledger SET secret = $1", b"another"))
    assert list_problems(open_ledger().verify()) == [("log", None)]


def test_corrupt_views_and_schedule_are_reported_and_fixed_by_rebuild(populated_ledger):
    bob, later = (get_event_position(populated_ledger, key, "intent-recorded") for key in ("bob", "later"))
    suppression_positions = [suppression.cursor for suppression in populated_ledger.suppressions()]
    execute_tampering_sql(
        populated_ledger,
        f"UPDATE sendbook_deliveries SET status = 'delivered' WHERE first_position = {bob}",
        f"DELETE FROM sendbook_deliveries WHERE first_position = {later}",
        "INSERT INTO sendbook_holds (first_position, position) VALUES (1, 1)",
        "DELETE FROM sendbook_suppressions",
        f"UPDATE sendbook_schedule SET first_position = 1 WHERE first_position = {later}",
    )
    view_problems = [("view", position) for position in (bob, later, 1, *sorted(suppression_positions))]
    assert list_problems(populated_ledger.verify()) == [*view_problems, ("schedule", 1), ("schedule", later)]
    populated_ledger.rebuild()
    assert populated_ledger.verify().problems == []


def test_dropped_derived_tables_are_rebuilt_without_sending(populated_ledger, provider, public_key):
    enqueue_emails(populated_ledger, 300)
    checkpoint, sent_count = populated_ledger.checkpoint(), len(provider.messages)

    def query_ledger():
        ledger = populated_ledger
        return list(ledger.list()), list(ledger.suppressions()), ledger.totals(), ledger.prove("ann")

    before = query_ledger()
    tables = [table for view in get_view_runner(populated_ledger).views.values() for table in view.tables]
    execute_tampering_sql(
        populated_ledger, *(f"DROP TABLE sendbook_{table}" for table in (*tables, "schedule", "tree"))
    )
    assert {check for check, _ in list_problems(populated_ledger.verify())} == {"view", "schedule"}
    populated_ledger.rebuild()
    assert get_store(populated_ledger).database.has_table("sendbook_tree")
    assert (query_ledger(), len(provider.messages)) == (before, sent_count)
    assert populated_ledger.verify(checkpoint).problems == []


@sqlite_only
def test_problems_beyond_limit_are_counted_but_not_listed(ledger):
    enqueue_emails(ledger, 150)
    execute_tampering_sql(ledger, "UPDATE sendbook_content SET personal_data = NULL")
    report = ledger.verify()
    assert (len(report.problems), report.unlisted, bool(report)) == (100, 50, False)
