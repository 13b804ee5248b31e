"""SIGKILL at every crash point, and at random times."""

import itertools
import random
import re
import time

import pytest

from sendbook import Ledger
from sendbook.channels.webhook import Webhook
from sendbook.commands.dispatch.dispatcher import Dispatcher
from sendbook.ledger.store.backends.postgres import PostgresDatabase
from sendbook.ledger.store.backends.sqlite_file import SqliteFile
from sendbook.testing import SinkReply
from tests.faults.load import generate_load, wait_for_more, wait_until_drained
from tests.support.invariants import (
    assert_invariants,
    assert_ledger_consistent,
    make_webhook,
    make_webhook_config,
    read_view_rows,
)
from tests.support.ledgers import list_event_types
from tests.support.processes import KILLED, kill_self, patch_after_call

_WRITE_STATEMENT = re.compile(r"\b(INSERT|UPDATE|DELETE|COMMIT|CREATE|DROP|ALTER|sendbook_append)\b")


def install_crash_point(number):
    """Kill this process at crash point `number`, counted from 1. One follows each write, commit and send."""
    counter = itertools.count(1)

    def visit_crash_point(*_):
        if next(counter) == number:
            kill_self()

    def check_statement(database, connection, sql, *_):
        if _WRITE_STATEMENT.search(sql):
            visit_crash_point()

    for owner, name in ((SqliteFile, "execute_statement"), (PostgresDatabase, "_execute_statement")):
        patch_after_call(owner, name, check_statement)
    patch_after_call(Webhook, "send", visit_crash_point)


def kill_at_each_crash_point(children, function, *arguments):
    """Run `function(number, *arguments)` in a child for each crash point, until one exits normally. Yield `number`."""
    for number in itertools.count(1):
        status = children.start_process(function, number, *arguments).wait()
        assert status in (KILLED, 0)
        yield number
        if status == 0:
            assert number > 5, f"only {number - 1} crash points were reached. Check the patched method names."
            return


def send_and_deliver(number, db, config, marker_directory):
    with Ledger(db, config, clock=lambda: time.time() + 7200 * number) as ledger:
        install_crash_point(number)
        ledger.send(make_webhook(number))
        (marker_directory / str(number)).touch()
        ledger.work(drain=True)


@pytest.mark.slow
def test_kill_at_any_point_of_delivery_loses_nothing_and_flags_duplicates(db, open_ledger, sink, children, tmp_path):
    (marker_directory := tmp_path / "confirmed").mkdir()
    config, number = make_webhook_config(sink), 0
    # The clocks of the children and of this ledger alternate an hour apart, so that every earlier lease has expired.
    ledger = open_ledger(config, clock=lambda: time.time() + 7200 * number + 3600)
    read_view_rows(ledger)
    for number in kill_at_each_crash_point(children, send_and_deliver, db, config, marker_directory):  # noqa: B007
        ledger.work(drain=True)
    assert_invariants(ledger, sink, [path.name for path in marker_directory.iterdir()])
    assert len(sink.accepted) > len(set(sink.accepted)), "no kill occurred between a send and its result"


def create_ledger(number, db):
    install_crash_point(number)
    Ledger(db).close()


@pytest.mark.slow
def test_ledger_creation_succeeds_after_kill_at_any_point(db, open_ledger, sink, children):
    list(kill_at_each_crash_point(children, create_ledger, db))
    ledger = open_ledger(make_webhook_config(sink))
    ledger.send(make_webhook("k"))
    ledger.work(drain=True)
    assert_invariants(ledger, sink, ["k"])


def rebuild_views(number, db):
    with Ledger(db) as ledger:
        install_crash_point(number * 3)
        ledger.rebuild()


@pytest.mark.slow
def test_views_stay_readable_after_kill_at_any_point_of_rebuild(db, open_live, sink, children):
    ledger = open_live(make_webhook_config(sink))
    for number in kill_at_each_crash_point(children, rebuild_views, db):
        ledger.send(make_webhook(number))
        ledger.work(drain=True)
        assert len(list(ledger.list(status="sent-to-provider"))) == len(sink.requests) == number
    assert_ledger_consistent(ledger)


def install_crash_before_send():
    def kill_if_claimed(dispatcher, *_):
        if dispatcher.store.recorder.get_head_position() > 1:
            kill_self()

    patch_after_call(Dispatcher, "run_dispatch_cycle", kill_if_claimed)


def install_crash_after_send():
    patch_after_call(Webhook, "send", kill_self)


@pytest.mark.parametrize(
    ("install_crash", "copy_count"), [(install_crash_before_send, 1), (install_crash_after_send, 2)]
)
def test_attempt_of_killed_worker_is_uncertain_and_resent_with_same_key(
    db, open_live, sink, children, install_crash, copy_count
):
    config = make_webhook_config(sink, lease="300ms")
    ledger = open_live(config)
    sent = ledger.send(make_webhook("k"))
    assert children.start_worker(db, config, prepare=install_crash).wait() == KILLED
    ledger.work(drain=True)
    assert sink.accepted == [sent.id] * copy_count
    expected_types = ["attempt-started", "attempt-uncertain", "retry-scheduled", "attempt-started"]
    assert list_event_types(ledger, "k")[1:5] == expected_types
    assert ledger.status("k").may_be_duplicated


@pytest.mark.slow
def test_random_worker_kills_under_load_lose_no_confirmed_send(db, open_live, sink, children):
    generator, config = random.Random(2), make_webhook_config(sink, lease="1s", concurrency=16)
    sink.default = SinkReply(delay_s=0.03)
    ledger = open_live(config)
    workers = [children.start_worker(db, config) for _ in range(4)]
    with generate_load(ledger) as confirmed_keys:
        for _ in range(30):
            wait_for_more(sink.requests, generator.randrange(10, 120))
            index = generator.randrange(4)
            assert workers[index].kill() == KILLED
            workers[index] = children.start_worker(db, config)
    wait_until_drained(ledger)
    assert all(worker.is_running for worker in workers)
    assert_invariants(ledger, sink, confirmed_keys)
    assert any(delivery.attempts > 1 for delivery in ledger.list()), "no kill interrupted a send"
