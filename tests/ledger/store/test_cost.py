"""The database cost of the hot paths, measured by the database's counters, which machine load does not affect."""

from contextlib import contextmanager

import pytest

from sendbook import Outcome
from tests.commands.dispatch.helpers import UrlChannel, list_breakers, make_hook, make_hooks
from tests.support.internals import get_backend_name, get_pinned_connection, get_store, is_behind_pooler
from tests.support.mails import TRANSIENT_FAILURE, claim_and_report, list_keys

_COUNT_ROWS_READ = """SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
    WHERE relname LIKE 'sendbook%' AND relkind IN ('r', 'i')"""


@contextmanager
def measure_cost(database, costs):
    """Append to `costs` the number of rows that PostgreSQL reads, or instructions that SQLite runs, in the block."""
    if is_behind_pooler(database):
        pytest.skip("behind a pooler, the planner may use sequential scans on small tables")
    with database.transaction():
        if get_backend_name(database) == "postgres":
            [(before,)] = database.fetch_rows(_COUNT_ROWS_READ)
            yield
            [(after,)] = database.fetch_rows(_COUNT_ROWS_READ)
            costs.append(after - before)
        else:
            steps = []
            get_pinned_connection(database).set_progress_handler(lambda: steps.append(1), 1)
            yield
            get_pinned_connection(database).set_progress_handler(None, 1)
            costs.append(len(steps))


def run_delivery_lifecycle(ledger, key):
    to = f"{key}@example.test"
    notification = {"key": key, "channel": "email", "to": to, "ref": key, "ordering_key": key, "body": "b"}
    ledger.send(notification)
    [claim] = ledger.claim("email", 10)
    ledger.report(claim, Outcome.accepted(f"provider-{key}"))
    assert ledger.send(notification).duplicate
    receipt = ledger.receipt(kind="delivered", channel="email", provider_id=f"provider-{key}")
    assert (receipt.result, receipt.id) == ("recorded", claim.message.id)
    assert ledger.status(key).status == "delivered"
    assert ledger.history(key)
    for filters in ({"to": to}, {"ref": key}, {"provider_id": f"provider-{key}"}):
        assert list_keys(ledger.list(**filters)) == [key]


def test_delivery_cost_is_independent_of_log_and_backlog_size(open_ledger, provider):
    ledger = open_ledger(channels={"email": provider.make_channel(), "other": provider.make_channel()})
    database, costs = get_store(ledger).database, []
    run_delivery_lifecycle(ledger, "warm-up")
    with measure_cost(database, costs):
        run_delivery_lifecycle(ledger, "early")
    ledger.send_many({"key": f"done-{n}", "channel": "email", "to": f"{n}@a.test", "body": "b"} for n in range(500))
    ledger.report_many((claim, Outcome.accepted(claim.message.id)) for claim in ledger.claim("email", 500))
    ledger.send_many({"key": f"other-{n}", "channel": "other", "body": "b"} for n in range(500))
    scheduled_fields = {"channel": "email", "body": "b", "send_at": "2999-01-01T00:00Z"}
    ledger.send_many({"key": f"later-{n}", **scheduled_fields} for n in range(500))
    run_delivery_lifecycle(ledger, "skips-dead-tuples")
    with measure_cost(database, costs):
        run_delivery_lifecycle(ledger, "late")
    early_cost, late_cost = costs
    assert 0 < late_cost < early_cost + max(300, early_cost // 10)


def test_delivery_cost_is_independent_of_open_breakers(open_ledger):
    ledger, costs = open_ledger(channels={"hooks": UrlChannel(breaker={"failures": 1})}), []
    database = get_store(ledger).database

    def deliver_hook(key):
        ledger.send(make_hook(key, "healthy.test/"))
        assert list_keys(claim_and_report(ledger, Outcome.accepted(), "hooks")) == [key]

    for numbers in (range(1), range(1, 300)):
        ledger.send_many(make_hook(number, f"{number}.test/") for number in numbers)
        claim_and_report(ledger, TRANSIENT_FAILURE, "hooks")
        ledger.send_many(hook for number in numbers for hook in make_hooks(2, f"{number}.test/"))
        for key in ("parks", "skips-dead-tuples"):
            deliver_hook(f"{key}-{len(numbers)}")
        with measure_cost(database, costs):
            deliver_hook(f"measured-{len(numbers)}")
    assert len(list_breakers(ledger)) == 300
    few_cost, many_cost = costs
    assert 0 < many_cost < few_cost + max(50, few_cost // 10)


def test_multi_filter_search_cost_is_independent_of_single_filter_matches(open_ledger, provider):
    ledger = open_ledger(channels={"email": provider.make_channel(), "other": provider.make_channel()})
    database, costs = get_store(ledger).database, []

    def complete_deliveries(count, prefix, tenant, outcome, channel="email", category="common"):
        labels = {"channel": channel, "tenant": tenant, "category": category}
        ledger.send_many({"key": f"{prefix}{n}", "body": "b", **labels} for n in range(count))
        ledger.report_many((claim, outcome) for claim in ledger.claim(channel, count))

    def run_searches():
        assert list(ledger.list(status="failed", tenant="succeeding")) == []
        assert list(ledger.list(cause="content-rejected", tenant="succeeding")) == []
        assert list_keys(ledger.list(status="failed", tenant="small")) == ["rare0"]
        assert list_keys(ledger.list(status="failed", channel="other")) == ["rare0"]
        assert list_keys(ledger.list(cause="invalid-address", tenant="failing")) == ["invalid0"]
        assert list_keys(ledger.list(category="rare")) == ["invalid0"]
        assert list_keys(ledger.list(category="rare", channel="email")) == ["invalid0"]
        assert list_keys(ledger.list(category="common", tenant="small")) == ["rare0"]

    complete_deliveries(1, "rare", "small", Outcome.content_rejected("400"), "other")
    complete_deliveries(1, "invalid", "failing", Outcome.invalid_address("404"), category="rare")
    for prefix in ("early", "late"):
        complete_deliveries(500, prefix, "succeeding", Outcome.accepted())
        complete_deliveries(500, prefix, "failing", Outcome.content_rejected("400"))
        run_searches()
        with measure_cost(database, costs):
            run_searches()
    early_cost, late_cost = costs
    assert 0 < late_cost < early_cost + 100


@pytest.mark.parametrize("newest_first", [False, True])
def test_search_cost_is_constant_for_value_absent_from_statistics(open_ledger, provider, newest_first):
    ledger = open_ledger(channels={"email": provider.make_channel(), "other": provider.make_channel()})
    database, costs = get_store(ledger).database, []
    common = {"channel": "email", "tenant": "common", "category": "common", "ref": "common", "to": "c@example.test"}
    rare = {"channel": "other", "tenant": "rare", "category": "rare", "ref": "rare", "to": "rare@example.test"}

    def add_deliveries(prefix):
        ledger.send_many({"key": f"{prefix}{n}", "body": "b", **common} for n in range(3000))
        ledger.holds()

    def run_searches():
        for name, value in {**rare, "status": "cancelled"}.items():
            assert list_keys(ledger.list(**{name: value}, newest_first=newest_first)) == ["rare"]
            filters = {name: common.get(name, "queued"), "newest_first": newest_first}
            assert len(list(ledger.list(**filters, limit=2))) == 2
            assert len(list(ledger.list(**filters, after=2 if newest_first else 0, limit=1))) == 1

    add_deliveries("early")
    if get_backend_name(database) == "postgres":
        database.execute_write("ANALYZE sendbook_deliveries")
    ledger.cancel(ledger.send(key="rare", body="b", **rare).id)
    for prefix in ("late", "later"):
        run_searches()
        with measure_cost(database, costs):
            run_searches()
        add_deliveries(prefix)
    early_cost, late_cost = costs
    assert 0 < late_cost < early_cost + 100


def test_suppression_listing_cost_is_constant_for_tenant_absent_from_statistics(open_ledger):
    ledger, costs = open_ledger(), []
    database = get_store(ledger).database
    for prefix in ("early", "late"):
        for n in range(200):
            ledger.suppress(f"{prefix}{n}@example.test", tenant="common")
        ledger.holds()
        if get_backend_name(database) == "postgres":
            database.execute_write("ANALYZE sendbook_suppressions")
        with measure_cost(database, costs):
            assert list(ledger.suppressions(tenant="rare")) == []
    early_cost, late_cost = costs
    assert 0 < late_cost < early_cost + 100
