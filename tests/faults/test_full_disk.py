"""A full disk, simulated by a small tmpfs. Mounting it requires root."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from psycopg.conninfo import make_conninfo

from sendbook import Ledger, StoreUnavailable
from sendbook.testing import HANG
from tests.faults.load import wait_until_drained
from tests.support.invariants import assert_invariants, make_webhook, make_webhook_config

pytestmark = pytest.mark.slow


@pytest.fixture
def small_disk():
    with tempfile.TemporaryDirectory(prefix="sendbook-disk-") as directory:
        command = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", directory]
        process = subprocess.run(command, capture_output=True)
        if process.returncode:
            pytest.skip(f"cannot mount a tmpfs: {process.stderr.decode().strip()}")
        yield Path(directory)
        subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, small_disk):
    """On PostgreSQL, only the tables are on `small_disk`. A full WAL disk causes a crash, which is tested elsewhere."""
    if request.param == "sqlite":
        return str(small_disk / "sendbook.db")
    server = request.getfixturevalue("own_postgres")
    (tablespace_directory := small_disk / "tables").mkdir()
    os.chown(tablespace_directory, server.directory.stat().st_uid, -1)
    server.execute_sql(f"CREATE TABLESPACE small LOCATION '{tablespace_directory}'")
    server.execute_sql("CREATE DATABASE on_small_disk TABLESPACE small")
    return make_conninfo(server.dsn, dbname="on_small_disk")


@contextmanager
def fill_disk(disk):
    with (disk / "filler").open("wb", buffering=0) as filler, suppress(OSError):
        while filler.write(bytes(65536)):
            pass
    yield
    (disk / "filler").unlink()


def test_full_disk_rejects_sends_and_worker_recovers_after_space_is_freed(db, small_disk, sink, children):
    config, confirmed_keys = make_webhook_config(sink, lease="2s", timeout="5m"), list(range(50))
    with Ledger(db, config) as ledger:
        sink.script(*[HANG] * 50)
        ledger.send_many(map(make_webhook, confirmed_keys))
        worker = children.start_worker(db, config)
        sink.wait_for(50)
        with fill_disk(small_disk):
            with pytest.raises(StoreUnavailable, match=r"disk is full|No space left") as raised:
                while True:
                    ledger.send(rejected_webhook := make_webhook(len(confirmed_keys), body=os.urandom(4000).hex()))
                    confirmed_keys.append(len(confirmed_keys))
            assert raised.value.retryable and ledger.status("0").status == "sending"
            sink.release()
            time.sleep(3)  # The worker has its results, and cannot record them before the leases expire.
        assert not ledger.send(rejected_webhook).duplicate
        wait_until_drained(ledger)
        assert worker.stop() == 0
        assert len(sink.requests) == len(confirmed_keys) + 1
        assert_invariants(ledger, sink, confirmed_keys)
