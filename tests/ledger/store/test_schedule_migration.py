"""The open work of a format 1 ledger, which release 0.1.0 wrote to the dumps in `open_work`.

Tenant "a" has the notifications "first" and "second" with one ordering key, each for SHARED_URL and for email. The
first webhook has failed, which opened the breaker of its host. Tenant "b c" has "other-tenant" behind that breaker.
Another host has an open breaker and nothing left to send.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

import sendbook
from sendbook import Channel, Outcome
from tests.commands.dispatch.helpers import UrlChannel, count_parked_rows, list_breakers
from tests.support.invariants import assert_ledger_consistent
from tests.support.mails import advance_and_drain, claim_and_report, list_keys
from tests.support.raw_database import is_postgres

SHARED_URL = "https://shared.example.test/a"


@pytest.fixture
def migrated(db, open_ledger):
    dump = Path(__file__).with_name("open_work") / f"1.{'postgres' if is_postgres(db) else 'sqlite'}.sql"
    if is_postgres(db):
        with psycopg.connect(db) as connection:
            connection.execute(dump.read_text("utf-8"))
    else:
        with closing(sqlite3.connect(db)) as connection:
            connection.executescript(dump.read_text("utf-8"))
    sendbook.migrate(db)
    return open_ledger(channels={"hooks": UrlChannel(), "email": Channel()})


def deliver_all(ledger, channel):
    """Return the keys of each batch that can be claimed."""
    batches = []
    while messages := claim_and_report(ledger, Outcome.accepted(), channel):
        batches.append(list_keys(messages))
    return batches


def test_open_deliveries_keep_their_order_with_new_ones_on_each_channel(migrated, clock):
    assert_ledger_consistent(migrated)
    targets = [{"channel": "hooks", "to": SHARED_URL}, {"channel": "email", "to": "a@example.test"}]
    migrated.send(key="third", targets=targets, body="b", tenant="a", ordering_key="order")
    assert deliver_all(migrated, "email") == [["first"], ["second"], ["third"]]
    assert deliver_all(migrated, "hooks") == []
    assert count_parked_rows(migrated) == 1
    clock.advance("1m")
    assert deliver_all(migrated, "hooks") == [["other-tenant"], ["first"], ["second"], ["third"]]


def test_breakers_of_hosts_close_by_a_probe_or_when_idle(migrated, clock):
    assert len(list_breakers(migrated)) == 2
    clock.advance("1m")
    deliver_all(migrated, "hooks")
    assert len(list_breakers(migrated)) == 1
    advance_and_drain(migrated, clock, "1h")
    assert list_breakers(migrated) == []
    assert_ledger_consistent(migrated)
