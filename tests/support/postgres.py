"""A PostgreSQL server for tests and benchmarks: a temporary one, or the one that the environment names."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, urlencode
lazy import pwd

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tests.support.ports import reserve_port

DSN_VARIABLE = "SENDBOOK_TEST_POSTGRES"
_NON_DURABLE_SETTINGS = frozendict(fsync="off", full_page_writes="off")


class PostgresNotInstalled(Exception):
    def __init__(self):
        super().__init__(f"PostgreSQL not found: put initdb on PATH, or set {DSN_VARIABLE} to a DSN")


def find_bin_directory():
    """Return the directory that contains initdb, pg_ctl and pg_dump, or None."""
    candidates = []
    if initdb := shutil.which("initdb"):
        candidates.append(Path(initdb).resolve().parent)
    if shutil.which("pg_config"):
        pg_config = subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True)
        candidates.append(Path(pg_config.stdout.strip()))
    candidates += sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
    return next((path for path in candidates if (path / "initdb").exists() and (path / "pg_ctl").exists()), None)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Postgres:
    """A running server, on which the user of `dsn` may create databases."""

    def __init__(self, dsn):
        self.dsn = dsn

    def create_database(self):
        """Create an empty database and return its DSN, as a URL."""
        name = f"sendbook_{secrets.token_hex(6)}"
        self.execute_sql(f"CREATE DATABASE {name} TEMPLATE template0")
        parts = conninfo_to_dict(self.dsn)
        parts.pop("dbname", None)
        user, password, host, port = (parts.pop(part, "") for part in ("user", "password", "host", "port"))
        if set(host + port) & set("/:,"):  # A socket directory, an IPv6 address or several hosts need query parameters.
            parts, host, port = parts | {"host": host, "port": port}, "", ""
        credentials = quote(user, safe="") + (password and f":{quote(password, safe='')}")
        query = urlencode(parts, quote_via=quote)
        authority = f"{credentials and credentials + '@'}{host}{port and ':' + port}"
        return f"postgresql://{authority}/{name}{query and '?' + query}"

    def drop_database(self, dsn):
        self.execute_sql(f"DROP DATABASE IF EXISTS {conninfo_to_dict(dsn)['dbname']} WITH (FORCE)")

    @contextmanager
    def open_database(self):
        """Yield the DSN of an empty database, and drop it afterwards."""
        dsn = self.create_database()
        try:
            yield dsn
        finally:
            self.drop_database(dsn)

    def execute_sql(self, statement):
        with psycopg.connect(self.dsn, autocommit=True) as connection:
            connection.execute(statement)


class TemporaryPostgres(Postgres):
    """A context manager that creates and starts a server on a loopback port, and deletes it on exit."""

    def __init__(self, *, durable=True, **settings):
        self.bin_directory = find_bin_directory()
        if self.bin_directory is None:
            raise PostgresNotInstalled
        self.port = find_free_port()
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "port": self.port,
            "max_connections": 200,
            **({} if durable else _NON_DURABLE_SETTINGS),
            **settings,
        }
        self.user_options = _get_user_options()
        self._port_reservation = None
        super().__init__(f"postgresql://postgres@127.0.0.1:{self.port}/postgres")

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="sendbook-postgres-"))
        self._data_directory, self.log_path = self.directory / "data", self.directory / "log"
        try:
            if self.user_options:
                os.chown(self.directory, self.user_options["user"], self.user_options["group"])
            self._initialize_cluster()
            with (self._data_directory / "postgresql.conf").open("a") as config:
                config.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.stop("immediate")
        finally:
            self._release_port()
            shutil.rmtree(self.directory)

    def start(self):
        """Start the server, and wait until it accepts connections."""
        self._release_port()
        self._run_program("pg_ctl", "start", "--wait", f"--log={self.log_path}")

    def stop(self, mode="fast"):
        """Stop the server. `mode` is "smart", "fast" or "immediate", which causes crash recovery at the next start."""
        if (self._data_directory / "postmaster.pid").exists():
            self._run_program("pg_ctl", "stop", "--wait", f"--mode={mode}")
            # Clients that reconnect must be refused, and must not reach another process that binds the port.
            self._port_reservation = reserve_port(self.port)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def _release_port(self):
        if self._port_reservation:
            self._port_reservation.close()

    def _initialize_cluster(self):
        self._run_program(
            "initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"
        )

    def _run_program(self, program, *arguments):
        command = [self.bin_directory / program, f"--pgdata={self._data_directory}", *arguments]
        process = subprocess.run(command, cwd=self.directory, capture_output=True, text=True, **self.user_options)
        if process.returncode:
            log = self.log_path.read_text() if self.log_path.exists() else ""
            raise RuntimeError(f"{program} exited with status {process.returncode}: {process.stderr}{log[-2000:]}")


def _get_user_options():
    """Return the `subprocess.run` options for an unprivileged user, because PostgreSQL does not run as root."""
    if os.name != "posix" or os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@contextmanager
def open_postgres(*, durable=True):
    """Yield the server that DSN_VARIABLE names, or a temporary one. Raise PostgresNotInstalled if neither exists."""
    if dsn := os.environ.get(DSN_VARIABLE):
        yield Postgres(dsn)
    else:
        with TemporaryPostgres(durable=durable) as server:
            yield server
