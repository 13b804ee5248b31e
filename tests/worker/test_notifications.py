import pytest

from sendbook import Ledger
from tests.support.internals import get_store, is_behind_pooler
from tests.support.waiting import run_worker, wait_for_status, wait_until

LISTENERS = "pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%' AND state = 'idle'"


def test_idle_worker_is_notified_after_losing_listen_connection(postgres_dsn, provider, override_tuning):
    override_tuning(listening_poll_interval_seconds=3600)
    with Ledger(postgres_dsn, channels={"email": provider.make_channel()}) as ledger, run_worker(ledger):
        database = get_store(ledger).database
        if is_behind_pooler(database):
            pytest.skip("behind a pooler a worker only polls")
        initial_pids = wait_until(lambda: database.fetch_rows(f"SELECT pid FROM {LISTENERS}"))
        database.fetch_rows(f"SELECT pg_terminate_backend(pid) FROM {LISTENERS}")
        wait_until(lambda: database.fetch_rows(f"SELECT pid FROM {LISTENERS}") not in ([], initial_pids))
        ledger.send(key="k", channel="email", body="b")
        wait_for_status(ledger, "k", "sent-to-provider")
