"""Ledgers that were written in each released format. Every later release must migrate and read them."""

import sqlite3
from contextlib import closing, nullcontext
from pathlib import Path

import psycopg
import pytest

import sendbook
from sendbook.ledger.domain import events
from sendbook.ledger.store import migrations
from sendbook.ledger.store.backends.connect import connect_database
from sendbook.ledger.store.mapper import EventMapper
from sendbook.ledger.store.schema import CURRENT_FORMAT, get_stored_format
from tests.ledger.store.formats.write import make_mail, write_sample_ledger
from tests.support.events import decode_event
from tests.support.internals import get_backend_name, get_store, get_view_runner
from tests.support.invariants import assert_ledger_consistent
from tests.support.raw_database import is_postgres
from tests.support.waiting import run_concurrently

FORMATS_DIRECTORY = Path(__file__).parent / "formats"
# The current format gets its dump when it is released.
RELEASED_FORMATS = range(1, CURRENT_FORMAT)
SELECT_SCHEMA = {
    "sqlite": "SELECT tbl_name, sql FROM sqlite_master",
    "postgres": """
        SELECT table_name::text, concat_ws(' ', column_name, data_type, is_nullable, column_default, collation_name)
            FROM information_schema.columns WHERE table_schema = 'public'
        UNION SELECT tablename, indexdef FROM pg_indexes WHERE schemaname = 'public'
        UNION SELECT relname, reloptions::text FROM pg_class WHERE relnamespace = 'public'::regnamespace
        UNION SELECT tgrelid::regclass::text, pg_get_triggerdef(oid) FROM pg_trigger
        UNION SELECT 'functions', pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'public'::regnamespace""",
}
# The first statement of each kind of write that a format 1 worker makes, reduced to the names that it depends on.
FORMAT_1_WRITES = {
    "heartbeat": "DELETE FROM sendbook_workers WHERE alive_until < 0",
    "lease": "UPDATE sendbook_schedule SET owner = owner WHERE origin < 0",
    "read the head": "SELECT position, at FROM sendbook_log ORDER BY position DESC LIMIT 1",
    "advance or rebuild a view": "SELECT name, version, position, error FROM sendbook_views",
    "create or revoke a key": "SELECT created_at, expires_at, revoked_at FROM sendbook_keys",
    "checkpoint": "SELECT size, at, note FROM sendbook_checkpoints",
}
FORMAT_1_APPEND = {
    "sqlite": """INSERT INTO sendbook_log (position, origin, at, version, stream, type, data)
        SELECT 0, 0, 0, 0, x'', '', x'' WHERE false""",
    "postgres": "SELECT * FROM sendbook_append(1::bigint, absent_stream => '{}'::bytea[])",
}


def load_dump(db, stored_format):
    backend = "postgres" if is_postgres(db) else "sqlite"
    dump = (FORMATS_DIRECTORY / f"{stored_format}.{backend}.sql").read_text("utf-8")
    if is_postgres(db):
        with psycopg.connect(db) as connection:
            connection.execute(dump)
    else:
        with closing(sqlite3.connect(db)) as connection:
            connection.executescript(dump)


def read_schema(db):
    with closing(connect_database(db, create=False)) as database:
        rows = database.fetch_rows(SELECT_SCHEMA[get_backend_name(database)])
    return {(table, " ".join((ddl or "").split())) for table, ddl in rows}


@pytest.fixture(params=RELEASED_FORMATS, ids="format-{}".format)
def stored_format(request, db):
    """Load a format's dump into `db`, and migrate it."""
    load_dump(db, request.param)
    assert sendbook.migrate(db) == (request.param, CURRENT_FORMAT)
    return request.param


def test_migrated_ledger_verifies_rebuilds_and_has_its_histories(stored_format, ledger):
    assert ledger.verify().ok
    assert_ledger_consistent(ledger)
    assert [(delivery.key, delivery.status) for delivery in ledger.list()] == [
        ("delivered", "delivered"),
        ("looked-up", "sent-to-provider"),
        ("corrected", "sent-to-provider"),
        ("suppressed", "suppressed"),
        ("cancelled", "cancelled"),
        (None, "sent-to-provider"),
        ("expired", "expired"),
        ("fell-back", "failed"),
        ("fell-back", "sent-to-provider"),
        ("after-outage", "sent-to-provider"),
        ("in-flight", "sending"),
        ("queued", "queued"),
    ]
    assert all(len(ledger.history(delivery.id)) for delivery in ledger.list())
    assert "No such user." in str(ledger.history("corrected"))


def test_migrated_views_catch_up_on_first_use_and_match_the_log(stored_format, ledger):
    assert len(list(ledger.list())) == 12
    view_runner, head = get_view_runner(ledger), get_store(ledger).recorder.get_head_position()
    assert {position for _, position in view_runner.get_positions().values()} == {head}
    verification = ledger.verify()
    assert verification.ok
    assert sorted(verification.views) == sorted(view_runner.views)


def test_released_checkpoint_and_proof_verify_after_migration(stored_format, ledger):
    public_key = FORMATS_DIRECTORY / f"{stored_format}.public-key.txt"
    verification = ledger.verify(FORMATS_DIRECTORY / f"{stored_format}.checkpoint.txt", public_key=public_key)
    assert verification.ok
    assert verification.checkpointed == verification.events > 0
    proof = sendbook.check_proof(FORMATS_DIRECTORY / f"{stored_format}.proof.txt", public_key)
    assert (proof.key, proof.to) == ("delivered", ["delivered@example.test"])
    assert [line.text for line in proof.events] == [line.text for line in ledger.history("delivered")]


def test_mapper_round_trips_every_stored_event(stored_format, ledger):
    store = get_store(ledger)
    rows = store.recorder.select_page(0, 1000)
    assert rows
    assert [store.mapper.to_stored_event(store.mapper.to_domain_event(row)) for row in rows] == rows


def test_migrated_ledger_deduplicates_its_keys_and_delivers_its_open_work(stored_format, ledger, provider, clock):
    clock.advance("1d")
    assert ledger.send(make_mail("queued")).duplicate
    ledger.work(drain=True)
    assert sorted(message.body for message in provider.messages) == [
        make_mail(key)["body"] for key in ("in-flight", "queued")
    ]


def test_every_released_event_type_still_exists(stored_format, ledger):
    assert {entry.type for entry in ledger.events()} <= events.EVENT_TYPES.keys()


def test_sample_ledger_for_the_next_release_holds_every_event_type(db, open_ledger):
    write_sample_ledger(db)
    assert {entry.type for entry in open_ledger().events()} == events.EVENT_TYPES.keys()


def test_stored_history_loads_after_an_event_class_moves_and_gains_a_field(stored_format, open_ledger, monkeypatch):
    history_before = str(open_ledger().history("delivered"))
    monkeypatch.setitem(events.EVENT_TYPES, "attempt-started", events.AttemptStarted)  # Restores the entry afterwards.

    class MovedAttemptStarted(events.AttemptStarted):
        type = "attempt-started"
        region: str = "unknown"

    ledger = open_ledger()
    row = next(row for row in get_store(ledger).recorder.select_page(0, 1000) if row.type == "attempt-started")
    assert decode_event(row.type, row.data, EventMapper()).region == "unknown"
    assert str(ledger.history("delivered")) == history_before


def test_migrated_schema_equals_a_new_one(stored_format, db, tmp_path, request):
    new_location = request.getfixturevalue("postgres").open_database() if is_postgres(db) else nullcontext()
    with new_location as dsn:
        sendbook.migrate(dsn or str(tmp_path / "new.db"))
        expected = read_schema(dsn or str(tmp_path / "new.db"))
    # Views create their own tables on first use, and a rebuild replaces them.
    tables = {table for table, _ in expected}
    assert {(table, ddl) for table, ddl in read_schema(db) if table in tables} == expected


def test_unmigrated_ledger_is_refused_with_the_upgrade_step(db, open_ledger):
    load_dump(db, 1)
    with pytest.raises(sendbook.NotALedger, match=r"older format 1\. Run `sendbook migrate` with it as --db"):
        open_ledger()


def test_failed_migration_leaves_the_schema_unchanged(db, monkeypatch):
    load_dump(db, 1)
    schema_before, rename_columns = read_schema(db), migrations._rename_columns

    def fail_at_content_table(database, table, new_names):
        if table == "sendbook_content":
            raise KeyboardInterrupt
        rename_columns(database, table, new_names)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(migrations, "_rename_columns", fail_at_content_table)
        sendbook.migrate(db)
    assert read_schema(db) == schema_before
    assert sendbook.migrate(db) == (1, CURRENT_FORMAT)


def test_exactly_one_of_several_concurrent_migrations_runs(db):
    load_dump(db, 1)
    results = run_concurrently(4, lambda _: sendbook.migrate(db).from_format)
    assert sorted(results) == [1, *[CURRENT_FORMAT] * 3]


def test_ledger_without_its_derived_tables_migrates_and_rebuilds(db, open_ledger):
    load_dump(db, 1)
    with closing(connect_database(db, create=False)) as database:
        for table in ("schedule", "workers", "deliveries", "traffic"):
            database.execute_ddl(f"DROP TABLE sendbook_{table}")
    sendbook.migrate(db)
    ledger = open_ledger()
    assert ledger.rebuild().schedule_rows_restored == 2
    assert ledger.verify().ok


def test_statements_of_a_running_format_1_worker_fail_after_migration(db):
    load_dump(db, 1)
    with closing(connect_database(db, create=False)) as database:
        statements = [*FORMAT_1_WRITES.values(), FORMAT_1_APPEND[get_backend_name(database)]]
        for statement in statements:
            database.execute_write(statement)
        sendbook.migrate(db)
        for statement in statements:
            with pytest.raises(sendbook.StoreError) as raised:
                database.execute_write(statement)
            assert not raised.value.retryable
        assert get_stored_format(database) == CURRENT_FORMAT
