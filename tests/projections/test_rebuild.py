"""Rebuilding views, and swapping them in under concurrent readers and writers."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from sendbook import Ledger, Outcome, StoreError
from sendbook.projections.engine import custom_runner, runner
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.views.catalog import create_built_in_views
from sendbook.projections.views.holds import HoldsView
from tests.projections.samples import ByType, count_log_events, get_counts, get_view_state, run_query, send_emails
from tests.support.internals import get_store
from tests.support.ledgers import drain_with_retries
from tests.support.raw_database import is_postgres, open_raw_connection

SOURCE_TABLES = {f"sendbook_{table}" for table in ("ledger", "log", "content", "inbox", "checkpoints", "keys")}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for module in (runner, custom_runner):
        monkeypatch.setattr(module, "EVENT_BATCH_SIZE", 50)


def drop_tables(db, tables):
    with open_raw_connection(db) as connection:
        for table in tables:
            connection.execute(f"DROP TABLE {table}")


def list_derived_tables(db):
    sqlite_sql = "SELECT name FROM sqlite_master WHERE type = 'table'"
    rows = run_query(db, "SELECT tablename FROM pg_tables" if is_postgres(db) else sqlite_sql)
    return {name for (name,) in rows if name.startswith("sendbook_")} - SOURCE_TABLES


def run_all_queries(ledger):
    listings = (ledger.list(), ledger.list(to="3@example.test"), ledger.suppressions(), ledger.unmatched_receipts())
    return [*map(list, listings), ledger.holds(), ledger.dead_letters(), get_counts(ledger), ledger.verify().root]


def test_rebuild_after_dropping_all_derived_tables_gives_the_same_results(ledger, provider, clock, db):
    provider.script_outcomes("k1", Outcome.transient("503"))
    provider.script_outcomes("k9", Outcome.invalid_address("550"))
    send_emails(ledger, 70)
    ledger.work(drain=True)
    ledger.erase("4@example.test")
    ledger.receipt(kind="delivered", provider_id="unknown")
    send_emails(ledger, 3, "queued")
    [claim] = ledger.claim("email")
    ledger.pause("email")
    ledger.rebuild("tree")
    tree_sql = "SELECT * FROM sendbook_tree ORDER BY 1"
    expected, tables, tree = run_all_queries(ledger), list_derived_tables(db), run_query(db, tree_sql)

    drop_tables(db, tables)
    with pytest.raises(StoreError, match="sendbook rebuild"):
        ledger.list()
    rebuilt = ledger.rebuild()

    assert (list_derived_tables(db), run_query(db, tree_sql)) == (tables, tree)
    assert (run_all_queries(ledger), rebuilt.schedule_rows_restored, len(provider.keys)) == (expected, 4, 70)
    assert (ledger.renew([claim]), ledger.verify().problems) == ([claim], [])
    ledger.report(claim, Outcome.accepted())
    ledger.resume("email")
    drain_with_retries(ledger, clock, 1)
    assert sorted(provider.keys[70:]) == sorted({"k1", "queued0", "queued1", "queued2"} - {claim.message.key})


def test_rebuilding_one_view_also_restores_a_dropped_schedule(ledger, provider, db):
    send_emails(ledger, 2)
    drop_tables(db, ["sendbook_schedule"])
    ledger.rebuild("gates")
    ledger.work(drain=True)
    assert len(provider.keys) == 2


def test_rebuild_repairs_a_view_position_beyond_the_head(ledger, db):
    ledger.holds()
    send_emails(ledger, 2)
    run_query(db, "UPDATE sendbook_views SET position = 999 RETURNING 1")
    ledger.rebuild()
    assert len(list(ledger.list())) == 2


def test_dropped_view_tables_are_recreated_on_the_next_read(ledger, open_ledger, db):
    send_emails(ledger, 3)
    list(ledger.list())
    get_counts(ledger)
    drop_tables(db, ["sendbook_aliases", "sendbook_deliveries", "sendbook_projection_by_type"])
    send_emails(ledger, 1, "later")
    assert (len(list(ledger.list())), get_counts(ledger)) == (4, {"intent-recorded": 4})
    drop_tables(db, ["sendbook_deliveries"])
    assert len(list(open_ledger().list())) == 4


def rebuild_and_crash_halfway(db, name):
    def crash_at_position_100(position, head):
        if position >= 100:
            os.kill(os.getpid(), signal.SIGKILL)

    runner.EVENT_BATCH_SIZE = custom_runner.EVENT_BATCH_SIZE = 50
    with Ledger(db) as ledger:
        ledger.register(ByType)
        ledger.rebuild(name, progress=crash_at_position_100)


@pytest.mark.parametrize("name", ["deliveries", "by_type"])
def test_killed_rebuild_keeps_the_old_view_serving_and_resumes(ledger, provider, db, name):
    send_emails(ledger, 200)
    expected = run_all_queries(ledger)
    process = multiprocessing.get_context("spawn").Process(target=rebuild_and_crash_halfway, args=(db, name))
    process.start()
    process.join()
    assert (process.exitcode, run_all_queries(ledger)) == (-signal.SIGKILL, expected)
    reported_positions = []
    ledger.rebuild(name, progress=lambda position, head: reported_positions.append(position))
    assert (reported_positions[0], reported_positions[-1]) == (100, 200)
    assert (run_all_queries(ledger), provider.keys) == (expected, [])


def test_concurrent_builds_apply_each_event_once(ledger, open_ledger):
    send_emails(ledger, 300)
    ledgers, barrier = [open_ledger() for _ in range(6)], threading.Barrier(6)

    def rebuild_and_read(number, thread_ledger):
        barrier.wait()
        if number % 3 == 0:
            thread_ledger.register(ByType)
            thread_ledger.rebuild()
        return len(list(thread_ledger.list())), get_counts(thread_ledger)

    with ThreadPoolExecutor(6) as executor:
        assert list(executor.map(rebuild_and_read, range(6), ledgers)) == [(300, {"intent-recorded": 300})] * 6
    assert ledger.verify().problems == []


def test_readers_see_their_own_writes_during_concurrent_swaps(db, provider):
    stop = threading.Event()
    with Ledger(db, channels={"email": provider.make_channel()}) as ledger, Ledger(db) as other_ledger:

        def send_and_read():
            sent_count = 0
            while not stop.is_set():
                sent_count += 1
                ledger.send(key=f"{sent_count}", channel="email", to="a@example.test", body="x", ref=f"{sent_count}")
                assert len(list(ledger.list(to="a@example.test", ref=f"{sent_count}"))) == 1
                assert ledger.row(ByType, "intent-recorded").events == 50 + sent_count
            return sent_count

        send_emails(ledger, 50)
        ledger.register(ByType)
        other_ledger.register(ByType)
        with ThreadPoolExecutor(2) as executor:
            worker, sender = executor.submit(ledger.work, stop=stop), executor.submit(send_and_read)
            try:
                for _ in range(4):
                    other_ledger.rebuild()
            finally:
                stop.set()
        worker.result()
        ledger.work(drain=True)
        assert len(provider.keys) == len(set(provider.keys)) == 50 + sender.result()
        assert (get_counts(ledger), ledger.verify().problems) == (count_log_events(ledger), [])


def test_replacement_catches_up_with_the_live_view_before_the_swap(ledger, open_ledger, db, monkeypatch):
    send_emails(ledger, 3)
    list(ledger.list())
    view_runner = ViewRunner(get_store(open_ledger()), create_built_in_views())
    lock_views = view_runner._table_manager.lock_views

    def advance_live_views_then_lock(views):
        send_emails(ledger, 2, "later")
        list(ledger.list())
        return lock_views(views)

    monkeypatch.setattr(view_runner._table_manager, "lock_views", advance_live_views_then_lock)
    view_runner.rebuild_views(view_runner.views.values())
    assert run_query(db, "SELECT count(*) FROM sendbook_deliveries") == [(5,)]


def test_older_process_does_not_modify_a_newer_view_version(ledger, db):
    def create_runner(version):
        return ViewRunner(get_store(ledger), [type("VersionedHoldsView", (HoldsView,), {"version": version})()])

    send_emails(ledger, 120)
    ledger.holds()
    old_version, new_version = HoldsView.version, HoldsView.version + 2
    create_runner(new_version).apply_next_batch(120)
    create_runner(new_version).apply_next_batch(120)
    assert [hold.kind for hold in ledger.holds()] == ["worker"]
    with pytest.raises(StoreError, match="newer code"):
        create_runner(new_version - 1).advance_to_head()
    replacement = get_view_state(db, "gates (next)")
    assert (replacement.version, replacement.position) == (new_version, 50)
    assert get_view_state(db, "gates").version == old_version
    create_runner(new_version).advance_to_head()
    with pytest.raises(StoreError, match="newer code"):
        ledger.holds()


def test_swap_does_not_deadlock_with_a_reader_that_locks_in_reverse_order(postgres_dsn):
    blocked_lock_sql = "SELECT 1 FROM pg_locks WHERE relation = 'sendbook_aliases'::regclass AND NOT granted"
    with Ledger(postgres_dsn) as ledger, ThreadPoolExecutor(1) as executor:
        ledger.rebuild("deliveries")
        with psycopg.connect(postgres_dsn) as reader:
            reader.execute("SELECT * FROM sendbook_aliases")
            rebuild_future = executor.submit(ledger.rebuild, "deliveries")
            while not (reader.execute(blocked_lock_sql).fetchall() or rebuild_future.done()):
                pass
            assert reader.execute("SELECT * FROM sendbook_deliveries").fetchall() == []
        assert rebuild_future.result().views == ["deliveries"]
