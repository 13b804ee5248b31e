"""Write a small ledger that contains every event type, and save a dump of it for each backend.

Run `python -m tests.ledger.store.formats.write` when a format is released. Never regenerate the dumps afterwards.
"""

import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from random import Random

from sendbook import Conflict, Ledger, Outcome
from sendbook.commands.dispatch.record_results import AttemptResult
from sendbook.ledger.domain.events import EVENT_TYPES
from sendbook.ledger.store.schema import CURRENT_FORMAT
from sendbook.testing import FakeClock
from tests.support.internals import get_own_dispatcher
from tests.support.ledgers import FakeProvider, drain_with_retries
from tests.support.postgres import TemporaryPostgres


def make_mail(key, **fields):
    return {"key": key, "channel": "email", "to": f"{key}@example.test", "body": f"Hello, Zoë. ({key})", **fields}


def record_deliveries(ledger, provider, clock):
    provider.script_outcomes("delivered", Outcome.transient("503", "Try later."), Outcome.accepted("provider-1"))
    provider.script_outcomes("looked-up", Outcome.uncertain("timeout"))
    provider.script_outcomes("corrected", Outcome.invalid_address("550", "No such user."))
    provider.script_outcomes("fell-back", Outcome.content_rejected("413"))
    ledger.suppress("suppressed@example.test", actor="support", reason="They asked.")
    ledger.send_many(map(make_mail, ["delivered", "looked-up", "corrected", "suppressed", "cancelled", "erased"]))
    ledger.send(make_mail("expired", send_at="2027-01-01T09:01:00Z", expires_at="2027-01-01T09:02:00Z"))
    targets = [{"channel": "email", "to": "first@example.test"}, {"channel": "sms", "to": "+12025550143"}]
    ledger.send(key="fell-back", targets=targets, fallback=True, body="Hello.", tenant="shop", ordering_key="order-1")
    ledger.send(make_mail("delivered"))
    with suppress(Conflict):
        ledger.send(make_mail("delivered", body="Something else."))
    ledger.cancel("cancelled", actor="support")
    ledger.receipt(kind="delivered", channel="email", provider_id="provider-1")
    drain_with_retries(ledger, clock, rounds=1, step="5m")
    ledger.retry("corrected", to="right@example.test", actor="support")
    ledger.unsuppress("suppressed@example.test", actor="support")
    ledger.erase("erased@example.test", actor="support")


def record_outage(ledger, provider, clock):
    ledger.pause("sms", actor="operator")
    ledger.resume("sms", actor="operator")
    provider.script_outcomes("after-outage", Outcome.transient("503"))
    ledger.send(key="after-outage", channel="sms", to="+12025550144", body="Hello.")
    drain_with_retries(ledger, clock, rounds=2, step="1h")


def record_rare_events(ledger, clock):
    ledger.receipt(kind="opted-in", channel="sms", to="+12025550145")
    targets = [{"channel": "email", "to": "late@example.test"}, {"channel": "sms", "to": "+12025550146"}]
    ledger.send(key="extended", targets=targets, fallback=True, body="Hello.")
    clock.advance("2h")
    [claim] = ledger.claim("email")
    claim.is_released = True
    get_own_dispatcher(ledger).run_dispatch_cycle([AttemptResult(claim, None, 0)], None)
    ledger.mark_restored(actor="operator")
    ledger.resume("*", actor="operator")
    drain_with_retries(ledger, clock, rounds=2, step="1h")


def write_sample_ledger(db):
    clock, provider = FakeClock(), FakeProvider()
    channels = {
        "email": provider.make_channel(lookup_function=lambda message: "provider-2"),
        "sms": provider.make_channel(breaker={"failures": 1}),
    }
    with Ledger(db, channels=channels, clock=clock, random=Random(1)) as ledger:
        record_deliveries(ledger, provider, clock)
        clock.advance("1h")
        with Ledger(db, clock=clock, random=Random(2)) as ledger_without_channels:
            ledger_without_channels.work(drain=True)
        record_outage(ledger, provider, clock)
        record_rare_events(ledger, clock)
        ledger.send(make_mail("in-flight"))
        ledger.claim("email")
        ledger.send(make_mail("queued"))
        list(ledger.list())
        if missing_types := EVENT_TYPES.keys() - {entry.type for entry in ledger.events()}:
            raise SystemExit(f"the sample ledger lacks these event types: {', '.join(sorted(missing_types))}")


def dump_sqlite_ledger():
    with tempfile.TemporaryDirectory() as directory:
        write_sample_ledger(f"{directory}/sendbook.db")
        with closing(sqlite3.connect(f"{directory}/sendbook.db")) as connection:
            return ["PRAGMA journal_mode = WAL;", *connection.iterdump()]


def dump_postgres_ledger():
    with TemporaryPostgres(durable=False) as server:
        write_sample_ledger(server.dsn)
        command = [server.bin_directory / "pg_dump", "--inserts", "--no-owner", "--no-privileges", server.dsn]
        dump = subprocess.check_output(command, encoding="utf-8")
    # Comments, psql meta-commands and session settings differ between versions of PostgreSQL.
    excluded_prefixes = ("--", "\\", "SET ", "SELECT pg_catalog.set_config")
    return [line for line in dump.splitlines() if line and not line.startswith(excluded_prefixes)]


if __name__ == "__main__":
    for backend, dump in [("sqlite", dump_sqlite_ledger), ("postgres", dump_postgres_ledger)]:
        path = Path(__file__).with_name(f"{CURRENT_FORMAT}.{backend}.sql")
        path.write_text("\n".join(dump()) + "\n", encoding="utf-8")
