"""Rate limits, priority, fairness and ordering."""

import asyncio
import itertools
import threading
import time
from collections import Counter
from typing import override

import pytest

from sendbook import Channel, Outcome
from sendbook.commands.dispatch.dispatcher import Capacity
from tests.support.internals import create_dispatcher, get_store
from tests.support.invariants import make_webhook, make_webhook_config
from tests.support.mails import (
    CONTENT_REJECTED,
    TRANSIENT_FAILURE,
    advance_and_drain,
    claim_and_report,
    make_mail,
    make_mails,
    send_and_drain,
)
from tests.support.waiting import run_worker, wait_for_status, wait_until


def test_rate_limit_is_shared_and_reported_as_wait_reason(open_email, clock):
    ledger, peer = open_email(rate_limit="60/m"), open_email(rate_limit="60/m")
    ledger.send_many(make_mails(10))
    for _ in range(3):
        assert len(ledger.claim("email", 10) + peer.claim("email", 10)) == 1
        assert (ledger.status("m9").status, ledger.status("m9").waiting_for) == ("delayed", "rate-limit")
        clock.advance("1s")


@pytest.mark.slow
def test_four_worker_processes_keep_rate_limit_within_ten_percent(db, open_live, sink, children):
    arrival_times = []
    sink.default = lambda request: arrival_times.append(time.monotonic()) or 200
    config = make_webhook_config(sink, rate_limit="100/s")
    ledger = open_live(config)
    workers = [children.start_worker(db, config) for _ in range(4)]
    wait_until(lambda: ledger.doctor().workers == 4)
    ledger.send_many(map(make_webhook, range(600)))
    wait_until(lambda: len(arrival_times) == 600)
    assert [worker.stop() for worker in workers] == [0] * 4
    assert 90 <= 599 / (arrival_times[-1] - arrival_times[0]) <= 110
    assert len(set(sink.accepted)) == 600


def test_higher_priority_is_claimed_before_backlog(ledger):
    ledger.send_many([*make_mails(200, priority=-1), make_mail("usual"), make_mail("code", priority=10, tenant="zeta")])
    assert [claim_and_report(ledger, Outcome.accepted(), limit=1)[0].key for _ in range(3)] == ["code", "usual", "m0"]


def test_backlog_of_one_tenant_does_not_starve_others(ledger):
    ledger.send_many(make_mails(300, tenant="big"))
    ledger.send_many(row for index in range(50) for row in make_mails(2, tenant=f"small{index}"))
    messages = [*claim_and_report(ledger, Outcome.accepted(), limit=10) for _ in range(11)]
    counts_by_tenant = Counter(message.tenant for message in messages)
    assert {counts_by_tenant[f"small{index}"] for index in range(50)} == {2}


def test_slow_destination_leaves_slots_for_others(open_live):
    class BlockingChannel(Channel):
        @override
        def destination(self, to):
            return to.partition("@")[2]

        @override
        async def send(self, message):
            started_keys.append(message.key)
            while "slow" in message.to and not released.is_set():
                await asyncio.sleep(0.01)
            return Outcome.accepted()

    started_keys, released = [], threading.Event()
    ledger = open_live(channels={"email": BlockingChannel(concurrency=8, timeout="5m")})
    ledger.send_many(make_mail(n, to=f"{n}@slow.test") for n in range(30))
    with run_worker(ledger):
        try:
            wait_until(lambda: started_keys)
            wait_for_status(ledger, ledger.send(make_mail("quick")).id, "sent-to-provider")
        finally:
            released.set()


def test_ordering_key_sends_serially_by_sequence_across_retries(ledger, provider, clock):
    provider.script_outcomes("1", TRANSIENT_FAILURE)
    provider.script_outcomes("2", CONTENT_REJECTED)
    ledger.send_many(make_mail(n, ordering_key="order", sequence=n, priority=n) for n in (3, 1, 4, 2))
    send_and_drain(ledger, make_mail("apart", ordering_key="order", tenant="acme"))
    assert sorted(provider.keys) == ["1", "apart"]
    assert (ledger.status("2").status, ledger.status("2").waiting_for) == ("delayed", "earlier-message")
    ledger.cancel("3")
    advance_and_drain(ledger, clock, "1m")
    assert provider.keys[2:] == ["1", "2", "4"]


def test_ordering_key_without_sequence_sends_in_recording_order(ledger, provider):
    send_and_drain(ledger, *(make_mail(n, ordering_key="order") for n in range(12)))
    assert provider.keys == list(map(str, range(12)))


def test_row_that_is_reaped_and_leased_again_in_one_allocation_is_claimed_once(ledger, clock, monkeypatch):
    ledger.send_many([make_mail("a", tenant="a"), *make_mails(2, tenant="b")])
    schedule, call_count = get_store(ledger).schedule, itertools.count()
    acquire_leases = schedule.acquire_leases

    def acquire_leases_and_stall(*arguments):
        leased = acquire_leases(*arguments)
        if next(call_count) == 0:
            clock.advance("1m")
            create_dispatcher(ledger).run_dispatch_cycle([], Capacity({}))
        return leased

    monkeypatch.setattr(schedule, "acquire_leases", acquire_leases_and_stall)
    keys = [claim.message.key for claim in [*ledger.claim("email", 5), *ledger.claim("email", 5)]]
    assert sorted(keys) == ["a", "m0", "m1"]
