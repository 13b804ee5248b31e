"""A webhook configuration, and assertions that compare a ledger with the requests that its sink received."""

from collections import Counter

from tests.support.internals import get_store, get_view_runner


def make_webhook_config(sink, lease="30s", **settings):
    """Return a config whose channel "hooks" posts to `sink`, with minimal retry delays and no circuit breaker."""
    defaults = {"type": "webhook", "url": sink.url, "retry": {"base": "1ms", "cap": "20ms"}, "breaker": {"failures": 0}}
    return {"worker": {"lease": lease}, "channels": {"hooks": defaults | settings}}


def make_webhook(key, **fields):
    return {"key": str(key), "channel": "hooks", "body": f'{{"key": "{key}"}}', **fields}


def read_view_rows(ledger):
    """Bring the views up to date, and return the rows of each of their tables as a multiset."""
    view_runner, database = get_view_runner(ledger), get_store(ledger).database
    view_runner.advance_to_head()
    tables = [table for view in view_runner.views.values() for table in view.tables]
    return {table: Counter(database.fetch_rows(f"SELECT * FROM sendbook_{table}")) for table in tables}


def assert_ledger_consistent(ledger):
    """Assert that the log verifies, and that a rebuild changes neither the views nor the schedule."""
    live_rows = read_view_rows(ledger)
    assert ledger.rebuild().schedule_rows_restored == 0
    assert read_view_rows(ledger) == live_rows
    assert ledger.verify().ok


def assert_invariants(ledger, sink, confirmed_keys):
    """Assert the guarantees on a drained ledger. `sink` must accept every request and not deduplicate."""
    deliveries = {delivery.handoff_key: delivery for delivery in ledger.list()}
    request_counts, copy_counts = Counter(request.id for request in sink.requests), Counter(sink.accepted)
    assert {str(key) for key in confirmed_keys} <= {delivery.key for delivery in deliveries.values()}
    assert request_counts.keys() == copy_counts.keys() == deliveries.keys()
    for id, delivery in deliveries.items():
        assert delivery.status == "sent-to-provider", delivery
        assert request_counts[id] <= delivery.attempts, f"a request for {id} has no attempt-started event"
        assert copy_counts[id] == 1 or delivery.may_be_duplicated, f"an extra copy of {id} is not flagged"
    assert_ledger_consistent(ledger)
