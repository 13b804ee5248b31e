"""A sample custom projection, and helpers that fill the log and inspect the views."""

from collections import Counter
from dataclasses import dataclass
from typing import override

from sendbook import Channel, Projection
from sendbook.commands.unit_of_work import run_command
from sendbook.ledger.domain.attempts import release_attempt
from sendbook.ledger.domain.delivery import Delivery
from sendbook.projections.engine.table_manager import ViewState
from tests.support.internals import get_store
from tests.support.mails import claim_and_report
from tests.support.raw_database import open_raw_connection


@dataclass
class Count:
    events: int = 0


class ByType(Projection[Count]):
    name = "by_type"
    row = Count

    @override
    def key(self, recorded):
        return recorded.event.type

    @override
    def apply(self, row, recorded):
        row.events += 1


def make_projection(**members):
    """Return a subclass of ByType that overrides `members`."""
    return type("Variant", (ByType,), members)


def get_counts(ledger, projection=ByType, **options):
    """Return the `events` field of each row. By default this first advances the projection to the head of the log."""
    return {key: row.events for key, row in ledger.rows(projection, **options)}


def count_log_events(ledger):
    return Counter(entry.type for entry in ledger.events())


def send_emails(ledger, count, prefix="k"):
    return ledger.send_many(
        {"key": f"{prefix}{number}", "channel": "email", "to": f"{number}@example.test", "body": "x"}
        for number in range(count)
    )


def run_query(db, sql):
    with open_raw_connection(db) as connection:
        return connection.execute(sql).fetchall()


def get_view_state(db, name):
    rows = run_query(db, f"SELECT view_version, position, error FROM sendbook_views WHERE name = '{name}'")
    return ViewState(*rows[0]) if rows else None


class UrlChannel(Channel):
    """Each address, without its query, is a destination. The test claims and reports the attempts."""

    @override
    def destination(self, to):
        return to.partition("?")[0]


def make_webhooks(count, url, prefix, **fields):
    return [
        {"key": f"{prefix}{number}", "channel": "hooks", "to": url, "body": "x", **fields} for number in range(count)
    ]


def fail_due_deliveries(ledger, outcome, channel="hooks"):
    """Report `outcome` until nothing is claimable, because one claim may not cover a destination's whole backlog."""
    while claim_and_report(ledger, outcome, channel):
        pass


def release_claim(ledger, claim):
    """Release `claim` unsent, as a worker does with a prefetched one."""

    def decide_events(unit_of_work):
        delivery = unit_of_work.load_aggregate(Delivery, claim.id)
        if event := release_attempt(delivery, claim.message.attempt, delivery.release_count):
            unit_of_work.append_event(delivery, event)

    run_command(get_store(ledger), decide_events)
