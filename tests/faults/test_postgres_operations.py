"""PostgreSQL in production: restarts, crashes, failover, a pooler, and a long-running snapshot."""

import os
import subprocess
import sys
from functools import partial
from itertools import batched
from pathlib import Path

import psycopg
import pytest

from sendbook import Ledger, Outcome, StoreUnavailable, diagnostics
from sendbook.testing import HANG
from tests.faults.load import generate_load, wait_for_more, wait_until_drained
from tests.support.internals import get_store
from tests.support.invariants import assert_invariants, make_webhook, make_webhook_config
from tests.support.ledgers import list_event_types
from tests.support.postgres import DSN_VARIABLE
from tests.support.processes import CONTEXT
from tests.support.topologies import SynchronousStandby, run_pgbouncer
from tests.support.waiting import TIMEOUT_SECONDS, wait_for_status

pytestmark = pytest.mark.slow


def start_workers(children, dsn, config, count):
    """Return `count` workers that have opened the ledger. Opening fails, with no retry, if the server is down."""
    opened = CONTEXT.Semaphore(0)
    workers = [children.start_worker(dsn, config, prepare=partial(release_semaphore, opened)) for _ in range(count)]
    assert all(opened.acquire(timeout=TIMEOUT_SECONDS) for _ in workers)
    return workers


def release_semaphore(semaphore):
    semaphore.release()


def test_worker_survives_postgres_restart_while_idle_and_during_send(own_postgres, sink, children):
    config = make_webhook_config(sink, timeout="5m")
    with Ledger(own_postgres.dsn, config) as ledger:
        worker = children.start_worker(own_postgres.dsn, config)
        ledger.send(make_webhook("first"))
        wait_for_status(ledger, "first", "sent-to-provider")
        own_postgres.restart()
        sink.script(HANG)
        assert not ledger.send(make_webhook("mid-send")).duplicate
        sink.wait_for(2)
        own_postgres.stop()
        sink.release()
        with pytest.raises(StoreUnavailable):
            ledger.send(make_webhook("refused"))
        own_postgres.start()
        wait_until_drained(ledger)
        assert worker.stop() == 0
        expected_types = ["intent-recorded", "attempt-started", "sink-accepted", "acknowledged"]
        assert list_event_types(ledger, "mid-send") == expected_types
        assert len(sink.requests) == 2


def test_postgres_crash_under_load_loses_no_confirmed_send(own_postgres, sink, children):
    # With these settings, a crash loses acknowledged commits unless the ledger overrides synchronous_commit.
    for setting in ("synchronous_commit = off", "wal_writer_delay = '10s'"):
        own_postgres.execute_sql(f"ALTER SYSTEM SET {setting}")
    own_postgres.restart()
    config = make_webhook_config(sink, lease="2s")
    with Ledger(own_postgres.dsn, config) as ledger:
        workers = start_workers(children, own_postgres.dsn, config, 2)
        with generate_load(ledger) as confirmed_keys:
            for _ in range(3):
                wait_for_more(sink.requests, 300)
                own_postgres.restart("immediate")
            wait_for_more(confirmed_keys)
        wait_until_drained(ledger)
        assert [worker.stop() for worker in workers] == [0, 0]
        assert_invariants(ledger, sink, confirmed_keys)


def test_failover_to_synchronous_standby_loses_no_confirmed_send(own_postgres, sink, children):
    config = make_webhook_config(sink, lease="2s")
    with SynchronousStandby(own_postgres) as standby:
        dsn = f"postgresql://postgres@127.0.0.1:{standby.port},127.0.0.1:{own_postgres.port}/postgres"
        with Ledger(dsn, config) as ledger:
            workers = start_workers(children, dsn, config, 2)
            with generate_load(ledger) as confirmed_keys:
                wait_for_more(sink.requests, 400)
                own_postgres.stop("immediate")
                standby.promote_to_primary()
                wait_for_more(confirmed_keys, 200)
            wait_until_drained(ledger)
            assert [worker.stop() for worker in workers] == [0, 0]
            assert_invariants(ledger, sink, confirmed_keys)


def test_workers_share_two_pooled_connections_without_leaking_session_state(own_postgres, sink, children):
    config = make_webhook_config(sink, lease="2s")
    with run_pgbouncer(own_postgres) as dsn, Ledger(dsn, config) as ledger:
        workers = [children.start_worker(dsn, config) for _ in range(3)]
        with generate_load(ledger) as confirmed_keys:
            while workers[1:]:
                wait_for_more(sink.requests, 300)
                workers.pop().kill()
        wait_until_drained(ledger)
        assert_invariants(ledger, sink, confirmed_keys)
        query = """SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'
            UNION SELECT name FROM pg_prepared_statements"""
        with psycopg.connect(dsn) as first, psycopg.connect(dsn) as second:
            for connection in (first, second):
                assert connection.execute(query).fetchall() == []


def test_store_and_worker_suites_pass_through_pgbouncer(own_postgres):
    suites = ["ledger/store", "commands/test_group_commit.py", "worker"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", "postgres", *suites]
    with run_pgbouncer(own_postgres) as dsn:
        environment = os.environ | {DSN_VARIABLE: dsn}
        process = subprocess.run(
            command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
        )
    assert process.returncode == 0, process.stdout


def send_and_accept(ledger, keys):
    for chunk in batched(keys, 1000, strict=False):
        ledger.send_many(map(make_webhook, chunk))
        ledger.report_many((claim, Outcome.accepted()) for claim in ledger.claim("hooks", 1000))


def count_pages_for_delivery(ledger, key):
    query = "SELECT sum(pg_stat_get_xact_blocks_fetched(oid))::bigint FROM pg_class WHERE relname LIKE 'sendbook%'"
    database = get_store(ledger).database
    with database.transaction():
        [(before,)] = database.fetch_rows(query)
        send_and_accept(ledger, [key])
        [(after,)] = database.fetch_rows(query)
        return after - before


def test_doctor_reports_old_snapshot_and_claim_cost_recovers_after_it_ends(own_postgres, sink, monkeypatch):
    monkeypatch.setattr(diagnostics, "_MAX_SNAPSHOT_AGE_SECONDS", 1)
    with Ledger(own_postgres.dsn, make_webhook_config(sink, concurrency=1000)) as ledger:
        send_and_accept(ledger, range(1000))
        own_postgres.execute_sql("VACUUM sendbook_schedule")
        initial_pages = count_pages_for_delivery(ledger, -1)
        with psycopg.connect(own_postgres.dsn) as idle_connection:
            idle_connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            [(pid,)] = idle_connection.execute("SELECT pg_backend_pid()")
            send_and_accept(ledger, range(1000, 101_000))
            assert not ledger.claim("hooks")
            [finding] = (finding for finding in ledger.doctor().findings if finding.check == "old-snapshot")
            assert f"process ID {pid} " in finding.text
            bloated_pages = count_pages_for_delivery(ledger, -2)
        own_postgres.execute_sql("VACUUM sendbook_schedule")  # Autovacuum would do this within a minute.
        recovered_pages = min(count_pages_for_delivery(ledger, key) for key in (-3, -4))
        assert recovered_pages < 2 * initial_pages < bloated_pages
