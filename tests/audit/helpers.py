"""Helpers that populate a ledger, tamper with its database, and generate concurrent traffic."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest

from sendbook import Outcome
from sendbook.ledger.store.merkle_tree import MerkleTreeStore
from tests.support.internals import get_backend_name, get_store
from tests.support.waiting import wait_until

# For tests whose code path is the same on both backends, apart from SQL that other tests run on both.
sqlite_only = pytest.mark.parametrize("db", ["sendbook.db"])


def send_email(ledger, key, **fields):
    return ledger.send(**{"key": key, "channel": "email", "to": f"{key}@example.com", "body": f"Dear {key}"} | fields)


def enqueue_emails(ledger, message_count, prefix="bulk"):
    """Record `message_count` deliveries, which is one event each."""
    ledger.send_many(
        {"key": f"{prefix}-{index}", "channel": "email", "body": "Hello"} for index in range(message_count)
    )


def deliver_all(ledger):
    while claims := ledger.claim("email", 500):
        ledger.report_many((claim, Outcome.accepted(f"id-{claim.message.key}")) for claim in claims)


def populate_ledger(ledger, provider, clock):
    provider.script_outcomes("ann", Outcome.accepted("p-ann"))
    provider.script_outcomes("bob", Outcome.invalid_address("550", "no such user"))
    provider.script_outcomes("cat", Outcome.transient("503"))
    for key in ("ann", "bob", "cat", "ann"):
        send_email(ledger, key)
    send_email(ledger, "dan", tenant="acme", category="news", ordering_key="dan", ref="order-7")
    targets = [{"channel": "email", "to": "eve@example.com"}, {"channel": "email", "to": "fay@example.com"}]
    ledger.send(key="both", targets=targets, body="Dear both")
    ledger.work(drain=True)
    clock.advance("1s")
    ledger.receipt(kind="delivered", provider_id="p-ann", channel="email", detail="250 queued")
    ledger.receipt(kind="bounced", provider_id="p-unknown", channel="email", to="gus@example.com")
    ledger.suppress("hal@example.com", reason="asked by phone")
    send_email(ledger, "later", send_at="2027-01-02T09:00:00Z", ordering_key="later")
    send_email(ledger, "unwanted")
    ledger.cancel("unwanted", reason="sent by mistake")
    list(ledger.list())


def execute_tampering_sql(ledger, *statements):
    """Drop the log's append-only triggers, and execute each SQL string or (SQL, *parameters) tuple."""
    database = get_store(ledger).database
    if get_backend_name(database) == "postgres":
        database.execute_write("DROP TRIGGER IF EXISTS sendbook_log_append_only ON sendbook_log")
    else:
        for operation in ("update", "delete"):
            database.execute_write(f"DROP TRIGGER IF EXISTS sendbook_log_no_{operation}")
    for statement in statements:
        database.execute_write(*([statement] if isinstance(statement, str) else statement))


def edit_event(ledger, position, old, new):
    [row] = get_store(ledger).recorder.select_page(position - 1, 1)
    assert old in row.data
    execute_tampering_sql(
        ledger, ("UPDATE sendbook_log SET data = $1 WHERE position = $2", row.data.replace(old, new), position)
    )


def rebuild_derived_data(ledger):
    """Delete the stored checkpoints, and rebuild the tree and views to match the current log."""
    execute_tampering_sql(ledger, "DELETE FROM sendbook_checkpoints")
    MerkleTreeStore(get_store(ledger).recorder).rebuild_tree()
    ledger.rebuild()


def get_event_position(ledger, id, event_type):
    return next(line.position for line in ledger.history(id) if line.type == event_type)


def list_problems(report):
    """Return the check and position of each problem."""
    return [(problem.check, problem.position) for problem in report.problems]


@contextmanager
def run_background_traffic(ledger):
    """Send, deliver and erase in a loop on another thread. Yield a function that waits for one more iteration."""
    stop, iterations, errors = threading.Event(), [], []

    def generate_traffic():
        try:
            for iteration in count():
                enqueue_emails(ledger, 5, f"live-{iteration}")
                send_email(ledger, f"person-{iteration}")
                deliver_all(ledger)
                ledger.erase(f"person-{iteration - 1}@example.com")
                iterations.append(iteration)
                if stop.is_set():
                    return
        except Exception as error:
            errors.append(error)

    def wait_for_iteration(*_):
        expected_count = len(iterations) + 1
        wait_until(lambda: len(iterations) >= expected_count or errors)

    thread = threading.Thread(target=generate_traffic)
    thread.start()
    try:
        yield wait_for_iteration
    finally:
        stop.set()
        thread.join()
    assert not errors


def run_on_other_thread(action):
    """Return the result of `action`, run on another thread so that it uses another connection."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(action).result()
