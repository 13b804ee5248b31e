import sqlite3
import stat
import traceback
from contextlib import closing

import pytest
from psycopg.conninfo import make_conninfo

import sendbook
from sendbook import ConfigError, Ledger, NotALedger, SendbookError, StoreUnavailable
from sendbook.ledger.store import schema
from sendbook.ledger.store.backends.connect import connect_database
from tests.support.internals import get_store, is_behind_pooler
from tests.support.ports import reserve_port


def test_newer_format_is_rejected_and_not_modified(db, store):
    store.database.execute_write("UPDATE sendbook_ledger SET format = format + 1")
    for open_database in (Ledger, sendbook.migrate):
        with pytest.raises(NotALedger, match=f"has format {schema.CURRENT_FORMAT + 1}.*Upgrade"):
            open_database(db)
    assert store.database.fetch_rows("SELECT format FROM sendbook_ledger") == [(schema.CURRENT_FORMAT + 1,)]


def test_migrate_is_idempotent(db, store):
    assert sendbook.migrate(db) == (schema.CURRENT_FORMAT, schema.CURRENT_FORMAT)
    assert store.database.fetch_rows("SELECT id, secret FROM sendbook_ledger") == [(store.id, store.secret)]


def test_open_with_create_false_creates_no_ledger(db, tmp_path):
    for _ in range(2):
        with pytest.raises(NotALedger):
            Ledger(db, create=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "content", [b"key,channel\n" * 200, b"SQLite format 3\0" + b"x" * 5000], ids=["csv", "corrupt"]
)
def test_non_ledger_file_is_rejected_and_not_modified(tmp_path, content):
    (path := tmp_path / "orders.csv").write_bytes(content)
    with pytest.raises(NotALedger, match=r"orders\.csv is not a Sendbook ledger"):
        Ledger(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", [".", "missing/sendbook.db"])
def test_invalid_path_raises_single_line_error(tmp_path, name):
    with pytest.raises(SendbookError, match=f"^[^\n]*{tmp_path}[^\n]*$"):
        Ledger(tmp_path / name)


def test_ledger_can_share_sqlite_file_with_application(tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db")) as connection:
        connection.execute("CREATE TABLE orders AS SELECT 1042")
        Ledger(tmp_path / "app.db").close()
        assert connection.execute("SELECT * FROM orders").fetchall() == [(1042,)]


def test_sqlite_uses_full_sync_and_owner_only_file_permissions(tmp_path):
    with Ledger(tmp_path / "a b?#%.db") as ledger:
        fetch_rows = get_store(ledger).database.fetch_rows
        assert [fetch_rows(f"PRAGMA {name}") for name in ("journal_mode", "synchronous")] == [[("wal",)], [(2,)]]
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


def test_postgres_append_overrides_synchronous_commit_off(postgres_dsn, provider):
    with Ledger(postgres_dsn, channels={"email": provider.make_channel()}) as ledger:
        database = get_store(ledger).database
        with database.transaction(durable=False):
            assert database.fetch_rows("SHOW synchronous_commit") == [("off",)]
            ledger.send(key="k", channel="email", body="b")
            assert database.fetch_rows("SHOW synchronous_commit") == [("on",)]


def test_ledgers_in_two_schemas_of_one_database_are_separate(postgres_dsn):
    ids = set()
    with closing(connect_database(postgres_dsn, create=True)) as database:
        database.fetch_rows("SELECT 1")
        if is_behind_pooler(database):
            pytest.skip("a pooler does not forward search_path")
        for name in ("first", "second"):
            database.execute_ddl(f"CREATE SCHEMA {name}")
            with Ledger(make_conninfo(postgres_dsn, options=f"-c search_path={name}")) as ledger:
                ids.add(get_store(ledger).id)
    assert len(ids) == 2


@pytest.mark.parametrize(
    ("dsn", "error_type"),
    [
        ("postgresql://app:{a}{b}@127.0.0.1:{port}/shop", StoreUnavailable),
        ("postgresql://app:{a}%40%2F{b}@127.0.0.1:{port}/shop", StoreUnavailable),
        ("postgresql://127.0.0.1:{port}/shop?user=app@corp&password={a}{b}", StoreUnavailable),
        ("host=127.0.0.1 port={port} password='{a} {b}'", StoreUnavailable),
        ("host=127.0.0.1 port={port} password={a} {b}", ConfigError),
        ("postgresql://app:{a}@{b}@127.0.0.1:{port}/shop", ConfigError),
        ("postgresql://app:{a}/{b}@127.0.0.1:{port}/shop", ConfigError),
        ("postgresql://app:{a}%{b}@127.0.0.1:{port}/shop", ConfigError),
        ("postgresql://app:{a}%ff{b}@127.0.0.1:{port}/shop", ConfigError),
        ("mysql://app:{a}{b}@127.0.0.1:{port}/shop", ConfigError),
    ],
)
def test_connection_error_contains_no_part_of_password(dsn, error_type):
    password_parts = {"a": "sesame", "b": "opens"}
    with reserve_port() as reservation, pytest.raises(error_type) as raised:
        Ledger(dsn.format(**password_parts, port=reservation.getsockname()[1]))
    output = "".join(traceback.format_exception(raised.value))
    assert not any(part in output for part in password_parts.values())
    assert "\n" not in str(raised.value)
