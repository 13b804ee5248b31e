"""Queueing in the worker uses no attempts, and slow or large deliveries do not starve others."""

import asyncio
import threading

from sendbook.channels import FunctionChannel
from sendbook.commands.dispatch import dispatcher
from sendbook.testing import HANG, ScriptedSink
from tests.support.invariants import make_webhook, make_webhook_config
from tests.support.waiting import run_worker, wait_for_status, wait_until

MIB = 1024 * 1024


class BlockingFunction:
    """A channel function that blocks every send until `released` is set."""

    def __init__(self):
        self.keys, self.released = [], threading.Event()

    async def __call__(self, message):
        self.keys.append(message.key)
        while not self.released.is_set():
            await asyncio.sleep(0.005)


def test_webhooks_run_at_full_concurrency_and_no_attempt_starts_without_a_slot(open_live, sink):
    sink.default = HANG
    ledger = open_live(make_webhook_config(sink, concurrency=50, timeout="60s"))
    ledger.send_many(map(make_webhook, range(60)))
    with run_worker(ledger):
        sink.wait_for(50)
        assert sum(delivery.attempts for delivery in ledger.list()) == 50, "an attempt started with no free slot"
        sink.default = 200
        sink.release()
        wait_until(lambda: len(list(ledger.list(status="sent-to-provider"))) == 60)
    assert {delivery.attempts for delivery in ledger.list()} == {1}


def test_blocking_functions_get_one_thread_per_slot(open_live):
    barrier = threading.Barrier(50, timeout=30)

    def wait_at_barrier(message):
        barrier.wait()

    channel = FunctionChannel(function=wait_at_barrier, concurrency=50, timeout="60s")
    ledger = open_live(channels={"hooks": channel})
    ledger.send_many(map(make_webhook, range(100)))
    assert ledger.work(drain=True).outcomes == {"accepted": 100}


def test_blocked_channel_does_not_delay_another_channel(open_live, provider):
    function = BlockingFunction()
    ledger = open_live(channels={"hooks": function, "email": provider.make_channel()})
    ledger.send_many(map(make_webhook, range(200)))
    with run_worker(ledger):
        wait_until(lambda: function.keys)
        ledger.send(key="reset", channel="email", body="b")
        assert wait_for_status(ledger, "reset", "sent-to-provider") and not list(ledger.list(status="uncertain"))
        function.released.set()


def test_one_tenants_backlog_does_not_starve_another_tenant(open_live, provider):
    ledger = open_live(channels={"hooks": provider.make_channel(concurrency=4)})
    ledger.send_many(make_webhook(index, tenant="big") for index in range(100))
    ledger.send(make_webhook("reset", tenant="small"))
    ledger.work(drain=True)
    assert provider.keys.index("reset") < 8


def test_hanging_destination_leaves_slots_for_other_destinations(open_live, sink):
    settings = {"type": "webhook", "allow_networks": ["127.0.0.1/32"], "concurrency": 8, "timeout": "60s"}
    ledger = open_live({"channels": {"hooks": settings}})
    with run_worker(ledger), ScriptedSink(default=HANG) as hanging_sink:
        ledger.send_many(make_webhook(index, to=hanging_sink.url) for index in range(20))
        hanging_sink.wait_for(1)
        ledger.send(make_webhook("other", to=sink.url))
        wait_for_status(ledger, "other", "sent-to-provider")
        assert len(hanging_sink.requests) == 1


def test_bytes_in_flight_are_bounded_and_waiting_messages_use_no_attempt(open_live, provider, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_BYTES_IN_FLIGHT", 4 * MIB)
    function = BlockingFunction()
    slow_channel = FunctionChannel(function=function, timeout="5m")
    ledger = open_live(channels={"hooks": slow_channel, "email": provider.make_channel()})
    ledger.send_many(make_webhook(index, body="x" * MIB) for index in range(12))
    with run_worker(ledger):
        try:
            wait_until(lambda: function.keys)
            for key, body in [("small", "b"), ("large", "x" * MIB)]:
                ledger.send(key=key, channel="email", body=body)
                wait_for_status(ledger, key, "sent-to-provider")
            assert len(function.keys) <= 5
        finally:
            function.released.set()
    ledger.work(drain=True)
    assert {(delivery.status, delivery.attempts) for delivery in ledger.list()} == {("sent-to-provider", 1)}
