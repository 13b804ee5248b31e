"""Production topologies of PostgreSQL: a transaction pooler and a synchronous standby."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from typing import override

import psycopg
import pytest

from tests.support.ports import is_port_listening
from tests.support.postgres import TemporaryPostgres, find_free_port
from tests.support.waiting import wait_until

_PGBOUNCER_CONFIG = """
[databases]
* = host=127.0.0.1 port={server_port} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
max_client_conn = 500
"""


@contextmanager
def run_pgbouncer(server):
    """Run a transaction pooler with two connections to `server` for each database, and yield its DSN."""
    if not (program := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("pgbouncer is not installed")
    port = find_free_port()
    config_path = server.directory / f"pgbouncer-{port}.ini"
    config_path.write_text(_PGBOUNCER_CONFIG.format(server_port=server.port, port=port))
    config_path.chmod(0o644)
    with subprocess.Popen([program, config_path], stderr=subprocess.DEVNULL, **server.user_options) as process:
        try:
            wait_until(lambda: is_port_listening(port))
            yield f"postgresql://postgres@127.0.0.1:{port}/postgres"
        finally:
            process.kill()


class SynchronousStandby(TemporaryPostgres):
    """A streaming replica of `primary`. After it starts, every commit on `primary` waits for it."""

    def __init__(self, primary):
        super().__init__(durable=False)
        self._primary = primary

    @override
    def __enter__(self):
        super().__enter__()
        self._primary.execute_sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self._primary.execute_sql("SELECT pg_reload_conf()")
        with psycopg.connect(self._primary.dsn, autocommit=True) as primary:
            wait_until(lambda: primary.execute("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'").rowcount)
        return self

    @override
    def _initialize_cluster(self):
        options = ("--write-recovery-conf", "--checkpoint=fast", "--no-sync")
        self._run_program("pg_basebackup", f"--dbname={self._primary.dsn}", *options)

    def promote_to_primary(self):
        self._run_program("pg_ctl", "promote", "--wait")
