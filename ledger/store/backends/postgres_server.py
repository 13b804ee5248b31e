"""Connections to a PostgreSQL server, direct or through a transaction pooler."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from sendbook.ledger.domain.errors import ConfigError, StoreUnavailable
from sendbook.ledger.store.backends.base import Row
from sendbook.ledger.store.backends.postgres_arrays import BinaryArray, BinaryArrayDumper

Connection = psycopg.Connection[Row]

# The schedule's size changes faster than its statistics, and every query of the store has an index to use.
PLANNER_SETTINGS = frozendict(
    enable_seqscan="off",
    enable_bitmapscan="off",
    enable_hashjoin="off",
    enable_mergejoin="off",
    jit="off",
    plan_cache_mode="force_generic_plan",
)
_CONNECTION_DEFAULTS = frozendict(
    connect_timeout="10",
    application_name="sendbook",
    keepalives_idle="10",
    keepalives_interval="5",
    keepalives_count="3",
    tcp_user_timeout="30000",
)
_SESSION_SETTINGS = {
    **PLANNER_SETTINGS,
    "default_transaction_isolation": "'read committed'",
    # With the server's default, an unreachable client would keep its locks for two hours.
    **{f"tcp_{name}": value for name, value in _CONNECTION_DEFAULTS.items() if name.startswith("keepalives_")},
}
# After an unescaped @ or / in a password, libpq reads the rest as the host or database, which error messages show.
_UNESCAPED_AT_SIGN = re.compile(r"postgres(ql)?://([^/@]*@[^/?]*@|[^/]*/[^?]*@)")


class PostgresServer:
    """`is_pooled` is known once a connection has been opened."""

    def __init__(self, dsn: str) -> None:
        options = _parse_dsn(dsn)
        self._options: dict[str, Any] = {**_CONNECTION_DEFAULTS, **options, "client_encoding": "UTF8"}
        if "," in options.get("host", ""):
            self._options.setdefault("target_session_attrs", "read-write")
        address = ":".join(options[name] for name in ("host", "port") if name in options)
        self.display_name = f"PostgreSQL at {address or 'the default host'}/{options.get('dbname', '')}"
        self.is_pooled = False

    def open_connection(self) -> Connection:
        try:
            connection = Connection.connect(autocommit=True, prepare_threshold=None, **self._options)
            connection.adapters.register_dumper(BinaryArray, BinaryArrayDumper)
            # A pooler reports a process ID of its own. Behind one, session settings would leak to other clients.
            self.is_pooled = connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,)
            if not self.is_pooled:
                connection.execute("".join(f"SET {name} = {value};" for name, value in _SESSION_SETTINGS.items()))
                connection.prepare_threshold = 0
        except psycopg.Error as error:
            raise StoreUnavailable(f"can't reach {self.display_name}: {summarize_error(error)}.") from None
        return connection


def summarize_error(error: psycopg.Error) -> str:
    """Return the first line of the error, without a final full stop."""
    return (error.diag.message_primary or str(error)).strip().partition("\n")[0].rstrip(".")


def _parse_dsn(dsn: str) -> dict[str, Any]:
    if _UNESCAPED_AT_SIGN.match(dsn):
        raise ConfigError("the PostgreSQL URL has an unescaped @. In a password, write @ as %40 and / as %2F.")
    try:
        return conninfo_to_dict(dsn)
    except psycopg.Error, UnicodeError:
        # libpq's message may quote the password.
        raise ConfigError("the PostgreSQL address is not a valid URL or keyword=value string.") from None
