"""Many processes and threads on one ledger, as in a preforking web server."""

import itertools
import os
import signal
import threading
import traceback

import pytest

from sendbook import Ledger
from tests.support.invariants import assert_invariants, make_webhook, make_webhook_config
from tests.support.processes import CONTEXT
from tests.support.waiting import TIMEOUT_SECONDS, run_concurrently


def open_and_send(db, config, barrier, number):
    barrier.wait(TIMEOUT_SECONDS)
    with Ledger(db, config) as ledger:
        ledger.send_many([make_webhook(number), make_webhook("shared")])
        assert len(list(ledger.list())) >= 2


@pytest.mark.slow
def test_processes_can_create_one_ledger_concurrently(db, open_live, sink, children):
    config, barrier = make_webhook_config(sink), CONTEXT.Barrier(8)
    processes = [children.start_process(open_and_send, db, config, barrier, number) for number in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    ledger = open_live(config)
    ledger.work(drain=True)
    assert len(sink.requests) == 9
    assert_invariants(ledger, sink, [*range(8), "shared"])


def fork_child(function, *arguments):
    """Run `function` in a forked child with a 20 s timeout, and return its process ID."""
    if pid := os.fork():
        return pid
    signal.alarm(20)
    try:
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def run_preforking_server(db, config):
    """Open a ledger and fork while two threads use it. The children send only after this process has closed it."""
    ledger, stop = Ledger(db, config), threading.Event()
    read_fd, write_fd = os.pipe()

    def send_until_stopped(name):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            ledger.send(make_webhook(f"{name}-{number}"))
            next(ledger.list())

    def send_from_child(child):
        os.read(read_fd, 1)
        run_concurrently(3, lambda thread: ledger.send(make_webhook(f"{child}-{thread}")))
        assert next(ledger.list())

    ledger.send(make_webhook("first"))
    threads = [threading.Thread(target=send_until_stopped, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    pids = [fork_child(send_from_child, child) for child in range(5)]
    stop.set()
    for thread in threads:
        thread.join()
    ledger.close()
    os.write(write_fd, bytes(len(pids)))
    statuses = [os.waitpid(pid, 0)[1] for pid in pids]
    assert not any(statuses), statuses


def test_ledger_opened_before_fork_works_in_every_child_and_thread(db, open_live, sink, children):
    assert children.start_process(run_preforking_server, db, make_webhook_config(sink)).wait() == 0
    ledger = open_live(make_webhook_config(sink))
    ledger.work(drain=True)
    assert_invariants(ledger, sink, [f"{child}-{thread}" for child in range(5) for thread in range(3)])
