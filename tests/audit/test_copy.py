import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest

from sendbook import InvalidInput, Ledger, NotALedger, StoreError, migrate
from sendbook.commands import erase
from sendbook.ledger.store import snapshot
from tests.audit.helpers import (
    deliver_all,
    enqueue_emails,
    execute_tampering_sql,
    run_background_traffic,
    run_on_other_thread,
    send_email,
    sqlite_only,
)
from tests.support.internals import get_store
from tests.support.ledgers import FakeProvider


@pytest.fixture(params=["to sqlite", "to postgres"])
def target(request):
    if request.param == "to sqlite":
        yield "copy.db"
    else:
        with request.getfixturevalue("postgres").open_database() as dsn:
            yield dsn


def send_through_inbox(ledger, db, key):
    with closing(sqlite3.connect(db) if db.endswith(".db") else psycopg.connect(db)) as connection:
        send_email(ledger, key, connection=connection)
        connection.commit()


def test_copy_has_all_data_and_sends_nothing_until_resumed(populated_ledger, db, target, clock, public_key):
    populated_ledger.erase("eve@example.com")
    enqueue_emails(populated_ledger, 300)
    api_key, checkpoint = populated_ledger.create_key("auditor", ["read"]), populated_ledger.checkpoint()
    send_through_inbox(populated_ledger, db, "waiting")
    execute_tampering_sql(
        populated_ledger, "INSERT INTO sendbook_inbox (notification, refusal) VALUES ('not JSON', 'not valid JSON')"
    )
    copied = populated_ledger.copy(target)
    assert copied[1:] == (checkpoint.size, checkpoint.root, 302, 2)
    provider = FakeProvider()
    with Ledger(target, channels={"email": provider.make_channel()}, clock=clock, create=False) as copy:
        assert copy.verify(checkpoint).problems == []
        events = list(copy.events())
        assert events[: copied.events] == list(populated_ledger.events())
        assert [event.type for event in events[copied.events :]] == ["delivery-restored"] * 302 + ["channel-paused"]
        assert (copy.history("both"), copy.message("ann").body) == (populated_ledger.history("both"), "Dear ann")
        assert (copy.latest_checkpoint(), copy.authenticate(api_key).name) == (checkpoint, "auditor")
        assert list(copy.suppressions()) == list(populated_ledger.suppressions())
        assert send_email(copy, "ann").duplicate
        assert [(hold.kind, hold.channel) for hold in copy.holds()] == [("pause", "*")]
        copy.work(drain=True)
        assert provider.keys == []
        copy.resume("*")
        copy.work(drain=True)
        assert sorted(provider.keys) == sorted(["waiting", *(f"bulk-{n}" for n in range(300))])
        assert len(list(copy.set_aside())) == 1
    assert "pause" not in [hold.kind for hold in populated_ledger.holds()]


def test_copy_is_consistent_snapshot_despite_concurrent_erasure_and_inbox_drain(ledger, db, target, monkeypatch):
    monkeypatch.setattr(snapshot, "PAGE_ROWS", 2)
    monkeypatch.setattr(erase, "SCRUB_TIMEOUT_SECONDS", 0)
    enqueue_emails(ledger, 4)
    send_email(ledger, "ann")
    send_through_inbox(ledger, db, "waiting")
    steps = [lambda: deliver_all(ledger), lambda: ledger.erase("ann@example.com")]
    copied = ledger.copy(target, progress=lambda *_: steps and run_on_other_thread(steps.pop()))
    assert (copied.events, copied.inbox_rows, steps) == (5, 1, [])
    with Ledger(target) as copy:
        assert copy.verify().problems == []
        assert (copy.status("ann").to, copy.status("waiting").attempts) == ("ann@example.com", 0)


@pytest.mark.slow
def test_copies_taken_under_traffic_verify(ledger):
    with run_background_traffic(ledger) as wait_for_iteration:
        for number in range(3):
            wait_for_iteration()
            ledger.copy(f"{number}.db")
            with Ledger(f"{number}.db") as copy:
                assert copy.verify().problems == []


@sqlite_only
def test_attempt_in_flight_becomes_uncertain_in_copy(ledger, provider, clock):
    send_email(ledger, "ann")
    ledger.claim("email")
    ledger.copy("copy.db")
    clock.advance("5m")
    with Ledger("copy.db", channels={"email": provider.make_channel()}, clock=clock) as copy:
        copy.work(drain=True)
        assert (copy.status("ann").status, provider.keys) == ("uncertain", [])


@sqlite_only
@pytest.mark.slow
def test_killed_copy_leaves_no_ledger_and_can_be_rerun(ledger, db, target):
    enqueue_emails(ledger, 50)
    script = (
        "import os, sys, sendbook; sendbook.Ledger().copy(sys.argv[1], progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script, target], check=False).returncode == -signal.SIGKILL
    with pytest.raises(NotALedger):
        Ledger(target, create=False)
    assert ledger.copy(target).events == 50


@sqlite_only
def test_copy_accepts_only_empty_target(ledger, provider, db, target):
    with pytest.raises(InvalidInput, match="is the ledger that is being copied"):
        ledger.copy(db)
    send_email(ledger, "ann")
    migrate(target)
    ledger.copy(target)
    for location in (target, db):
        with pytest.raises(InvalidInput, match="holds a ledger that isn't empty"):
            ledger.copy(location)
    with Ledger(target) as copy:
        assert (copy.status("ann").id, copy.verify().events) == (ledger.status("ann").id, 3)


@sqlite_only
def test_target_with_inbox_row_or_worker_is_rejected(ledger, provider, clock):
    with Ledger("copy.db", channels={"email": provider.make_channel()}, clock=clock) as other:
        other.claim("email")
        with pytest.raises(InvalidInput, match="a worker is running"):
            ledger.copy("copy.db")
        send_through_inbox(other, "copy.db", "waiting")
        with pytest.raises(InvalidInput, match="isn't empty"):
            ledger.copy("copy.db")


@sqlite_only
def test_log_with_gap_is_not_copied(ledger):
    enqueue_emails(ledger, 3)
    execute_tampering_sql(ledger, "DELETE FROM sendbook_log WHERE position = 2")
    with pytest.raises(StoreError, match="has a gap"):
        ledger.copy("copy.db")
    with pytest.raises(NotALedger):
        Ledger("copy.db", create=False)


def test_content_pages_are_limited_by_size(ledger, monkeypatch):
    monkeypatch.setattr(snapshot, "_MAX_PAGE_BYTES", 15_000)
    for number in range(5):
        send_email(ledger, f"large-{number}", body="x" * 10_000)
    assert [len(page) for page in snapshot.iter_content_pages(get_store(ledger).database, 0, 5)] == [2, 2, 1]
    ledger.copy("copy.db")
    with Ledger("copy.db") as copy:
        assert copy.verify().problems == []
