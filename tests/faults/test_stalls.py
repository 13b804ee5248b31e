"""Suspended processes, stalled connections and long-held locks."""

import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from sendbook import Ledger, StoreUnavailable
from sendbook.ledger.store.backends import postgres, sqlite_file
from sendbook.ledger.store.tracking_recorder import ViewTrackingRecorder
from sendbook.testing import HANG
from tests.faults.load import wait_until_drained
from tests.support.internals import get_store
from tests.support.invariants import assert_invariants, make_webhook, make_webhook_config
from tests.support.processes import patch_after_call, suspend_self
from tests.support.waiting import wait_until


def test_worker_resumed_after_lease_expiry_records_result_without_new_attempt(db, open_ledger, sink, children):
    clock_offset_seconds = 0
    ledger = open_ledger(make_webhook_config(sink), clock=lambda: time.time() + clock_offset_seconds)
    sent = ledger.send(make_webhook("k"))
    sink.script(HANG)
    worker = children.start_worker(db, make_webhook_config(sink, timeout="5m"))
    sink.wait_for(1)
    # On SQLite, this prevents suspending the worker while it holds the write lock, which is tested separately.
    with get_store(ledger).database.transaction():
        worker.send_signal(signal.SIGSTOP)
        wait_until(lambda: worker.is_stopped)
    clock_offset_seconds = 60
    ledger.work(drain=True)
    assert [attempt.outcome for attempt in ledger.status("k").attempt_log] == ["uncertain", "accepted"]
    sink.release()
    worker.send_signal(signal.SIGCONT)
    assert worker.stop() == 0
    assert [attempt.outcome for attempt in ledger.status("k").attempt_log] == ["accepted", "accepted"]
    assert sink.accepted == [sent.id] * 2
    assert_invariants(ledger, sink, ["k"])


def test_postgres_client_stalled_during_append_blocks_no_other_client(postgres_dsn, proxy, sink):
    config = make_webhook_config(sink)
    with Ledger(proxy.dsn, config) as proxied_ledger, Ledger(postgres_dsn, config) as ledger:
        with ThreadPoolExecutor(1) as executor:
            proxy.pause_request(b"stall-marker")
            webhook = make_webhook("stalled", body="x" * 9000 + "stall-marker" + "x" * 9000)
            stalled_send = executor.submit(proxied_ledger.send, webhook)
            try:
                assert proxy.fault_injected.wait(60)
                ledger.send(make_webhook("other"))
                ledger.work(drain=True)
                assert len(sink.accepted) == 1 and not stalled_send.done()
            finally:
                proxy.resumed.set()
        assert not stalled_send.result().duplicate
        ledger.work(drain=True)
        assert_invariants(ledger, sink, ["stalled", "other"])


def suspend_during_view_update(marker_path):
    postgres._STALLED_CLIENT_TIMEOUT = "1s"
    patch_after_call(ViewTrackingRecorder, "insert_tracking", lambda *_: suspend_self(marker_path))


@pytest.mark.slow
def test_postgres_releases_locks_of_worker_suspended_in_transaction(postgres_dsn, sink, children, tmp_path):
    config, marker_path = make_webhook_config(sink, lease="1s"), tmp_path / "suspended"
    with Ledger(postgres_dsn, config) as ledger:
        assert not list(ledger.list())
        ledger.send(make_webhook("before"))
        prepare = partial(suspend_during_view_update, marker_path)
        worker = children.start_worker(postgres_dsn, config, prepare=prepare)
        wait_until(marker_path.exists)
        ledger.send(make_webhook("during"))
        ledger.work(drain=True)
        assert len(list(ledger.list(status="sent-to-provider"))) == 2
        worker.send_signal(signal.SIGCONT)
        ledger.send(make_webhook("after"))
        wait_until_drained(ledger)
        assert worker.stop() == 0
        assert_invariants(ledger, sink, ["before", "during", "after"])


def suspend_during_append(marker_path):
    def check_statement(database, connection, sql, *_):
        if "INSERT INTO sendbook_log" in sql:
            suspend_self(marker_path)

    patch_after_call(sqlite_file.SqliteFile, "execute_statement", check_statement)


@pytest.mark.parametrize("signal_number", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
def test_worker_suspended_in_sqlite_append_gives_other_writers_retryable_error(
    tmp_path, sink, children, monkeypatch, signal_number
):
    db, marker_path = tmp_path / "sendbook.db", tmp_path / "suspended"
    config = make_webhook_config(sink, lease="500ms")
    with Ledger(db, config) as ledger:
        ledger.send(make_webhook("before"))
        worker = children.start_worker(db, config, prepare=partial(suspend_during_append, marker_path))
        wait_until(lambda: marker_path.exists() and worker.is_stopped)
        assert ledger.status("before").status == "queued"
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable, match="locked"):
            patch.setattr(sqlite_file, "LOCK_TIMEOUT_SECONDS", 0.6)
            ledger.send(make_webhook("during"))
        worker.send_signal(signal_number)
        assert not ledger.send(make_webhook("during")).duplicate
        ledger.work(drain=True)
        assert_invariants(ledger, sink, ["before", "during"])


@pytest.mark.slow
def test_sqlite_write_lock_held_for_ten_seconds_causes_no_extra_attempt(tmp_path, sink, children):
    db, config = tmp_path / "sendbook.db", make_webhook_config(sink, lease="3s", timeout="5m", concurrency=2)
    with Ledger(db, config) as ledger, ThreadPoolExecutor(1) as executor:
        sink.script(*[HANG] * 4)
        ledger.send_many(map(make_webhook, range(4)))
        workers = [children.start_worker(db, config) for _ in range(2)]
        sink.wait_for(4)
        with closing(sqlite3.connect(db, timeout=60)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            blocked_send = executor.submit(ledger.send, make_webhook("waiting"))
            time.sleep(10)
            assert not blocked_send.done()
        assert not blocked_send.result().duplicate
        time.sleep(3)  # Every lease has expired. A worker that wrongly reaps the other's would do so now.
        sink.release()
        wait_until_drained(ledger)
        assert [worker.stop() for worker in workers] == [0, 0]
        assert [delivery.attempts for delivery in ledger.list()] == [1] * 5
