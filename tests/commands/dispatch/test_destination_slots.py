"""The slots that destinations earn, and the slow pool."""

from collections import Counter

import pytest

from sendbook.commands.dispatch import dispatcher
from tests.commands.dispatch.helpers import SteppedWorker, UrlChannel, list_claimed_keys, make_hook, make_hooks
from tests.support.mails import TRANSIENT_FAILURE, UNCERTAIN_TIMEOUT

CONCURRENCY = 8


@pytest.fixture
def ledger(open_ledger):
    return open_ledger(channels={"hooks": UrlChannel(concurrency=CONCURRENCY, breaker={"failures": 0})})


@pytest.fixture
def worker(ledger, clock):
    return SteppedWorker(ledger, clock)


def fill_slow_pool(worker):
    """Let every send hang, until no further one starts."""
    while worker.run_cycles():
        worker.advance_clock("1s")


def complete_first_send(ledger, worker, to, duration="10ms", **fields):
    ledger.send(make_hook(f"first-{to}", to, **fields))
    claims = worker.run_cycles()
    worker.advance_clock(duration)
    worker.finish_claims(claims)


@pytest.mark.parametrize("duration", ["10ms", "5s"])
def test_destination_earns_slots_by_answering_and_loses_them_by_failing(open_ledger, clock, duration):
    ledger = open_ledger(channels={"hooks": UrlChannel(breaker={"failures": 0}, retry={"base": "1h"})})
    worker, claim_counts = SteppedWorker(ledger, clock), []
    ledger.send_many(make_hooks(200, "busy.test/"))
    for outcome in (None, None, None, None, TRANSIENT_FAILURE, None):
        claim_counts.append(len(worker.run_cycles()))
        worker.advance_clock(duration)
        worker.finish_claims(worker.claims, outcome)
    assert claim_counts == [1, 4, 16, 48, 48, 1]


@pytest.mark.parametrize("has_tenants", [False, True])
def test_healthy_host_is_tried_within_five_rounds_beside_300_hanging_hosts(open_ledger, clock, has_tenants):
    ledger = open_ledger(channels={"hooks": UrlChannel()})
    worker = SteppedWorker(ledger, clock)
    for name in (*range(300), "healthy"):
        ledger.send_many(make_hooks(2, f"{name}.test/", tenant=str(name) if has_tenants else None))
    for _ in range(5):
        assert len(worker.run_cycles()) <= 64
        worker.advance_clock("50ms")
    assert len({claim.destination for claim in worker.claims}) == len(worker.claims) == 301


def test_known_destination_keeps_its_slots_and_sends_stay_bounded_however_many_hang(ledger, worker):
    complete_first_send(ledger, worker, "healthy.test/", tenant="0")
    ledger.send_many(hook for n in range(200) for hook in make_hooks(2, f"{n}.test/", tenant=str(n % 20)))
    for expected_count in (6 * CONCURRENCY, 7 * CONCURRENCY):
        fill_slow_pool(worker)
        assert len(worker.claims) == expected_count
        ledger.send(make_hook(expected_count, "healthy.test/", tenant="0"))
        claims = worker.run_cycles()
        assert list_claimed_keys(claims) == [str(expected_count)]
        worker.finish_claims(claims)
        worker.finish_claims(worker.claims, UNCERTAIN_TIMEOUT)


def test_hanging_urls_of_one_tenant_leave_trials_for_another_tenant(ledger, worker):
    ledger.send_many(make_hook(number, f"{number}.test/", tenant="big") for number in range(1500))
    fill_slow_pool(worker)
    ledger.send(make_hook("other", "new.test/", tenant="small"))
    assert list_claimed_keys(worker.run_cycles()) == ["other"]


def test_hanging_urls_on_one_host_leave_trials_for_the_same_tenants_other_hosts(ledger, worker):
    ledger.send_many(make_hook(number, f"hanging.test/{number}") for number in range(1500))
    fill_slow_pool(worker)
    ledger.send_many(make_hook(f"new{number}", f"new{number}.test/") for number in range(3))
    assert sorted(list_claimed_keys(worker.run_cycles())) == ["new0", "new1", "new2"]


def test_known_destination_is_found_beyond_the_scan_limit_of_its_tenant(ledger, worker):
    complete_first_send(ledger, worker, "healthy.test/")
    ledger.send_many(make_hook(number, f"{number}.test/") for number in range(2500))
    fill_slow_pool(worker)
    ledger.send(make_hook("healthy", "healthy.test/"))
    assert list_claimed_keys([*worker.run_cycles() for _ in range(3)]) == ["healthy"]


def test_slow_receiver_does_not_compete_with_hosts_that_time_out(ledger, worker):
    complete_first_send(ledger, worker, "slow.test/", "3s")
    ledger.send_many(hook for number in range(30) for hook in make_hooks(2, f"{number}.test/"))
    fill_slow_pool(worker)
    worker.finish_claims(worker.claims, UNCERTAIN_TIMEOUT)
    ledger.send_many(make_hooks(10, "slow.test/"))
    claims = worker.run_cycles()
    assert Counter("slow" in claim.message.to for claim in claims) == {True: 4, False: CONCURRENCY}
    assert all(claim.is_in_slow_pool for claim in claims)


def test_destination_that_stops_answering_gets_one_more_send_and_recovers_with_its_answer(ledger, worker):
    complete_first_send(ledger, worker, "a.test/")
    ledger.send(make_hook("hanging", "a.test/"))
    fill_slow_pool(worker)
    ledger.send_many(make_hooks(10, "a.test/"))
    [claim] = worker.run_cycles()
    assert claim.is_in_slow_pool
    worker.finish_claims([claim])
    assert [claim.is_in_slow_pool for claim in worker.run_cycles()] == [False] * 5


def test_large_messages_to_hanging_hosts_do_not_block_those_to_a_known_host(ledger, worker, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_BYTES_IN_FLIGHT", 200_000)
    complete_first_send(ledger, worker, "healthy.test/")
    ledger.send_many(make_hook(number, f"{number}.test/", body="x" * 50_000) for number in range(30))
    fill_slow_pool(worker)
    assert len(worker.claims) == 2
    ledger.send(make_hook("healthy", "healthy.test/", body="x" * 50_000))
    assert list_claimed_keys([*worker.run_cycles() for _ in range(5)]) == ["healthy"]


def test_known_urls_keep_their_slots_on_a_host_whose_other_urls_hang(ledger, worker):
    healthy_urls = [f"shared.test/healthy{number}" for number in range(20)]
    for url in healthy_urls:
        complete_first_send(ledger, worker, url)
    ledger.send_many(make_hook(number, f"shared.test/{number}") for number in range(300))
    fill_slow_pool(worker)
    for url in healthy_urls:
        ledger.send(make_hook(url, url))
        claims = worker.run_cycles()
        assert list_claimed_keys(claims) == [url]
        worker.finish_claims(claims)
