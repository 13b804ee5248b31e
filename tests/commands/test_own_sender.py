"""Sending outside the worker, through `claim`, `renew` and `report`."""

import asyncio
import pickle
import threading

import pytest

from sendbook import AsyncLedger, Channel, IllegalTransition, InvalidInput, Outcome
from sendbook.client import create_worker
from sendbook.worker.maintenance import MaintenanceTask
from tests.support.internals import get_own_dispatcher, get_store, set_maintenance_tasks
from tests.support.ledgers import list_event_types
from tests.support.mails import CONTENT_REJECTED, TRANSIENT_FAILURE, list_keys, make_mail, make_mails
from tests.support.waiting import run_concurrently, run_worker, wait_until


@pytest.fixture
def open_sender(open_ledger):
    return lambda: open_ledger(channels={"email": Channel()})


def test_pickled_claim_can_be_reported_elsewhere_and_report_is_idempotent(open_sender):
    ledger, peer = open_sender(), open_sender()
    ledger.send(make_mail("a"))
    assert ledger.work(drain=True).attempts == 0
    pickled_claim = pickle.dumps(ledger.claim("email")[0])
    assert ledger.status("a").status == "sending"
    for outcome in (Outcome.accepted(), Outcome.accepted(), TRANSIENT_FAILURE):
        peer.report(pickle.loads(pickled_claim), outcome)
    assert list_event_types(ledger, "a") == ["intent-recorded", "attempt-started", "sink-accepted", "acknowledged"]


def test_concurrent_senders_never_claim_same_delivery(open_sender):
    senders = [open_sender() for _ in range(4)]
    senders[0].send_many(make_mails(200))
    claim_lists = run_concurrently(4, lambda index: senders[index].claim("email", 200))
    claimed_keys = [claim.message.key for claims in claim_lists for claim in claims]
    assert sorted(claimed_keys) == sorted(list_keys(senders[0].list()))


def test_renewal_extends_lease_and_late_report_does_not_undo_next_attempt(open_sender, clock):
    ledger, peer = open_sender(), open_sender()
    ledger.send(make_mail("a"))
    [first] = ledger.claim("email")
    clock.advance("20s")
    assert peer.renew([first]) == [first]
    clock.advance("20s")
    assert peer.claim("email") == []
    clock.advance("20s")
    [second] = peer.claim("email")
    assert ledger.renew([first]) == []
    peer.report(second, Outcome.accepted())
    ledger.report(first, CONTENT_REJECTED)
    delivery = ledger.status("a")
    assert delivery.status == "sent-to-provider"
    assert [attempt.outcome for attempt in delivery.attempt_log] == ["content-rejected", "accepted"]


def test_stale_claim_cannot_renew_lease_of_later_attempt(open_sender, clock):
    ledger = open_sender()
    ledger.send(make_mail("a"))
    [first] = ledger.claim("email")
    clock.advance("1m")
    [second] = ledger.claim("email")
    assert ledger.renew([first, second]) == [second]


def test_claim_skips_expired_suppressed_and_cancelled_deliveries(open_sender, clock):
    ledger = open_sender()
    ledger.send_many(
        [
            make_mail("expired", expires_at=clock.now),
            make_mail("suppressed"),
            make_mail("cancelled"),
            make_mail("valid"),
        ]
    )
    ledger.suppress("suppressed@example.com")
    ledger.cancel("cancelled")
    [claim] = ledger.claim("email")
    assert claim.message.key == "valid"
    with pytest.raises(InvalidInput, match="must be an Outcome"):
        ledger.report(claim, True)


def test_async_ledger_supports_commands_and_queries(ledger, provider):
    async def main():
        async_ledger = AsyncLedger(ledger)
        provider.script_outcomes("a", CONTENT_REJECTED)
        sent = await asyncio.gather(*(async_ledger.send(make_mail(key)) for key in "abb"))
        assert [result.duplicate for result in sent] == [False, False, True]
        await async_ledger.work(drain=True)
        assert await async_ledger.dead_letters() == [("email", "content-rejected", 1)]
        with pytest.raises(IllegalTransition):
            await async_ledger.retry("b")
        await async_ledger.retry_all()
        [claim] = await async_ledger.claim("email")
        await async_ledger.report(claim, Outcome.accepted())
        await async_ledger.receipt(id="a", kind="delivered")
        assert await async_ledger.cancel("b") == "too-late"
        assert [d.status async for d in async_ledger.list()] == ["delivered", "sent-to-provider"]
        assert (await async_ledger.stats()).total.sent == 2
        assert (await async_ledger.alerts(), (await async_ledger.doctor()).ok) == ([], True)

    asyncio.run(main())


def test_external_sender_is_never_elected_for_maintenance(open_sender):
    ledger = open_sender()
    get_own_dispatcher(ledger).owner = 1
    ledger.claim("email")
    assert create_worker(ledger)._maintenance._is_leader()


def test_draining_worker_stops_between_maintenance_steps(open_sender, monkeypatch):
    ledger, stop, steps = open_sender(), threading.Event(), []

    def run_step():
        stop.set()
        steps.append(True)
        return len(steps) < 5

    set_maintenance_tasks(ledger, [MaintenanceTask("backlog", 3600, run_step)])
    ledger.work(drain=True, stop=stop)
    assert len(steps) == 1


def test_delivery_that_expires_during_leasing_is_not_claimed(open_sender, clock, monkeypatch):
    ledger = open_sender()
    ledger.send(make_mail("a"))
    acquire_leases = get_store(ledger).schedule.acquire_leases

    def acquire_leases_after_delay(*arguments):
        clock.advance("4d")
        return acquire_leases(*arguments)

    monkeypatch.setattr(get_store(ledger).schedule, "acquire_leases", acquire_leases_after_delay)
    assert ledger.claim("email") == []
    assert ledger.status("a").status == "expired"


def test_outcome_kind_may_be_a_string(open_sender):
    ledger = open_sender()
    ledger.send(make_mail("a"))
    ledger.report(ledger.claim("email")[0], Outcome("uncertain"))
    assert ledger.status("a").status == "uncertain"


def test_worker_does_not_serve_channel_without_send_method(open_sender):
    ledger = open_sender()
    ledger.send_many(make_mails(2))
    with run_worker(ledger):
        wait_until(lambda: ledger.doctor().workers)
        assert [finding.check for finding in ledger.doctor().findings] == ["unserved-channel"]
    ledger.work(drain=True)
    assert ledger.status("m1").waiting_for == "worker"

    assert len(ledger.claim("email")) == 1
    ledger.work(drain=True)
    assert ledger.holds() == []
