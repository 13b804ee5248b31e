"""The transactional outbox: sends inside the caller's transaction, and the move of their rows to the log."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from sendbook import AsyncLedger, InvalidInput, Ledger, NotFound, Retry
from tests.support.mails import list_keys, make_mail, send_and_drain

DJANGO_SCRIPT = """
import json, sys
import django
from django.conf import settings
from sendbook import Channel, Ledger

settings.configure(DATABASES={"default": json.loads(sys.argv[2])})
django.setup()
from django.db import connection, transaction

ledger = Ledger(sys.argv[1], channels={"email": Channel()})
with transaction.atomic():
    ledger.send(key="committed", channel="email", body="100% %s", connection=connection)
    with transaction.atomic():
        ledger.send(key="rolled-back", channel="email", body="Hello", connection=connection)
        transaction.set_rollback(True)
"""


class Rollback(Exception):
    pass


def is_sqlite(db):
    return db.endswith(".db")


def open_connection(db):
    return closing(sqlite3.connect(db) if is_sqlite(db) else psycopg.connect(db))


def insert_inbox_rows(db, *rows, columns="notification"):
    with open_connection(db) as connection:
        for row in rows:
            placeholders = ", ".join("?" if is_sqlite(db) else "%s" for _ in row)
            connection.execute(f"INSERT INTO sendbook_inbox ({columns}) VALUES ({placeholders})", row)
        connection.commit()


def test_commit_sends_and_rollback_does_not(db, ledger, provider):
    with open_connection(db) as connection:
        ledger.send(make_mail("rolled-back"), connection=connection)
        connection.rollback()
        sent = ledger.send(
            make_mail("committed", data={"_type_": "\0"}, attachments=[{"filename": "a", "content": b"\xff"}]),
            connection=connection,
        )
        connection.commit()
    ledger.work(drain=True)
    [message] = provider.messages
    assert (message.id, message.data, message.attachments[0].content) == (sent.id, {"_type_": "\0"}, b"\xff")
    with pytest.raises(NotFound):
        ledger.status("rolled-back")


def test_send_joins_sqlalchemy_session_and_connection_transactions(db, ledger, provider):
    engine = (
        create_engine(f"sqlite:///{db}")
        if is_sqlite(db)
        else create_engine("postgresql+psycopg://", connect_args=conninfo_to_dict(db))
    )
    with Session(engine) as session, session.begin():
        ledger.send(make_mail("session", body=":a 100%"), connection=session)
    with suppress(Rollback), Session(engine) as session, session.begin():
        ledger.send(make_mail("rolled-back"), connection=session)
        raise Rollback
    with engine.begin() as connection:
        ledger.send(make_mail("connection"), connection=connection)
    with pytest.raises(InvalidInput, match="connection: must be"):
        ledger.send(make_mail("engine"), connection=engine)
    engine.dispose()
    ledger.work(drain=True)
    assert provider.keys == ["session", "connection"]


def test_send_joins_async_session_and_connection_transactions(postgres_dsn, provider):
    async def main():
        engine = create_async_engine("postgresql+psycopg://", connect_args=conninfo_to_dict(postgres_dsn))
        async with AsyncLedger(postgres_dsn, channels={"email": provider.make_channel()}) as ledger:
            async with (
                AsyncSession(engine) as session,
                await psycopg.AsyncConnection.connect(postgres_dsn) as psycopg_connection,
            ):
                for key, connection in {"sqlalchemy": session, "psycopg": psycopg_connection}.items():
                    await ledger.send(make_mail("rolled-back"), connection=connection)
                    await connection.rollback()
                    await ledger.send(make_mail(key), connection=connection)
                    await connection.commit()
                    with pytest.raises(InvalidInput, match="AsyncLedger"):
                        ledger.sync.send(make_mail("never"), connection=connection)
            await engine.dispose()
            await ledger.work(drain=True)

    asyncio.run(main())
    assert provider.keys == ["sqlalchemy", "psycopg"]


def test_send_joins_django_atomic_block(db, ledger, provider):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": db}
    if not is_sqlite(db):
        options = conninfo_to_dict(db)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
    subprocess.run([sys.executable, "-c", DJANGO_SCRIPT, db, json.dumps(database)], check=True)
    ledger.work(drain=True)
    assert [(message.key, message.body) for message in provider.messages] == [("committed", "100% %s")]


def test_long_postgres_transaction_blocks_no_other_row_and_is_not_skipped(postgres_dsn, provider):
    with (
        Ledger(postgres_dsn, channels={"email": provider.make_channel()}) as ledger,
        open_connection(postgres_dsn) as slow_connection,
    ):
        ledger.send(make_mail("slow"), connection=slow_connection)
        ledger.send(make_mail("both"), connection=slow_connection)
        insert_inbox_rows(postgres_dsn, [json.dumps(make_mail("quick"))])
        send_and_drain(ledger, make_mail("both"))
        assert sorted(provider.keys) == ["both", "quick"]
        slow_connection.commit()
        ledger.work(drain=True)
    assert provider.keys[2:] == ["slow"]


def test_committed_row_can_be_cancelled_before_worker_runs(db, ledger, provider):
    insert_inbox_rows(db, [json.dumps(make_mail("a"))])
    assert ledger.cancel("a") == "stopped"
    assert ledger.work(drain=True).attempts == 0


def test_conflicting_row_is_rejected_and_reported(db, ledger, provider):
    ledger.send(make_mail("a"))
    insert_inbox_rows(db, [json.dumps(make_mail("a", body="Other"))])
    ledger.work(drain=True)
    [row] = ledger.set_aside()
    assert ("Other" in row.notification, "other content" in row.reason) == (True, True)
    assert "was refused" in str(ledger.history("a"))
    assert [finding.check for finding in ledger.doctor().findings if finding.severity == "problem"] == ["set-aside"]


def test_malformed_row_is_rejected_with_reason_and_blocks_no_other(db, ledger, provider):
    rows = {
        "{": "not valid JSON",
        "[" * 5000: "not valid JSON",
        '{"key": "\\ud83d"}': "not valid JSON",
        '{"key": "a", "channel": "email", "data": NaN}': "not valid JSON",
        "[]": "must be an object",
        json.dumps(make_mail("a", bdy="")): 'Did you mean "body"',
        json.dumps(make_mail("a", channel="emial")): 'Did you mean "email"',
        json.dumps(make_mail("a\0")): "key:",
    }
    if is_sqlite(db):
        rows[json.dumps(make_mail("a", body="?")).encode().replace(b"?", b"\xff")] = "not valid JSON"
    insert_inbox_rows(db, *([row] for row in rows))
    routings = ["[]", "x", '[["email", 1, 2, [1, 1, 1, 1, 1, 1]]]', '[["sms", null, null, [1, 1, 1, 1, 1, 1]]]']
    routings.append('[{"channel": "email", "to": null, "destination": null, "retry_profile": [1, 1, 1, 1, 1, 1]}]')
    notification = json.dumps(make_mail("a"))
    insert_inbox_rows(db, *([notification, routing] for routing in routings), columns="notification, routing")
    insert_inbox_rows(db, [json.dumps(make_mail("good"))])
    ledger.work(drain=True)
    assert list_keys(ledger.list()) == provider.keys == ["good"]
    for row, reason in zip(ledger.set_aside(), [*rows.values(), *["routing:"] * len(routings)], strict=True):
        assert reason in row.reason


def test_connection_to_other_database_is_rejected(ledger, tmp_path, postgres):
    Ledger(tmp_path / "other.db").close()
    with postgres.open_database() as empty_db:
        for other_db in (str(tmp_path / "other.db"), str(tmp_path / "empty.db"), empty_db):
            with (
                open_connection(other_db) as connection,
                pytest.raises(InvalidInput, match="doesn't reach this ledger"),
            ):
                ledger.send(make_mail("a"), connection=connection)


def test_inbox_row_stays_pending_while_its_worker_restarts(tmp_path, provider):
    db = tmp_path / "sendbook.db"
    with Ledger(db, channels={"email": provider.make_channel()}) as email, Ledger(db, channels={"sms": print}) as sms:
        email.work(drain=True)
        with closing(sqlite3.connect(db)) as connection, connection:
            row = '{"key": "k", "channel": "email", "body": "x"}'
            connection.execute("INSERT INTO sendbook_inbox (notification) VALUES (?)", [row])

        sms.work(drain=True)
        email.work(drain=True)

    assert provider.keys == ["k"]


def test_routing_column_stores_each_target_as_json_array(db, ledger):
    with open_connection(db) as connection:
        ledger.send(make_mail("a"), connection=connection)
        [(routing,)] = connection.execute("SELECT routing FROM sendbook_inbox").fetchall()
    assert json.loads(routing) == [["email", "a@example.com", None, list(Retry().to_profile()), None]]
