import threading
from collections import Counter

from sendbook import Outcome
from sendbook.ledger.store.schedule import Schedule
from sendbook.testing import HANG
from tests.support.internals import get_store
from tests.support.invariants import assert_invariants, make_webhook, make_webhook_config
from tests.support.ledgers import list_event_types
from tests.support.waiting import run_concurrently, run_worker, wait_for_status, wait_until


def test_concurrent_workers_make_one_attempt_per_delivery(open_live, sink):
    ledgers = [open_live(make_webhook_config(sink, concurrency=8)) for _ in range(4)]
    ledgers[0].send_many(map(make_webhook, range(200)))
    summaries = run_concurrently(4, lambda index: ledgers[index].work(drain=True))
    assert len(sink.requests) == sum(summary.attempts for summary in summaries) == 200
    assert Counter(delivery.attempts for delivery in ledgers[0].list()) == {1: 200}
    assert_invariants(ledgers[0], sink, range(200))


def test_concurrent_workers_preserve_sequence_of_each_ordering_key(open_live, sink):
    ledgers = [open_live(make_webhook_config(sink)) for _ in range(4)]
    rows = [
        make_webhook(f"{group}{sequence}", ordering_key=group, sequence=sequence)
        for sequence in reversed(range(8))
        for group in "abc"
    ]
    ledgers[0].send_many(rows)
    run_concurrently(4, lambda index: ledgers[index].work(drain=True))
    received_keys = [request.json()["key"] for request in sink.requests]
    assert sorted(received_keys, key=lambda key: key[0]) == sorted(row["key"] for row in rows)


def test_reaper_with_stale_read_conflicts_with_owners_result(ledger, provider, clock, monkeypatch):
    ledger.send(key="k", channel="email", body="b")
    [claim] = ledger.claim("email")
    clock.advance("1m")
    reaper_paused, released = threading.Event(), threading.Event()
    append_write_set = get_store(ledger).recorder.append_write_set

    def append_with_paused_reaper(write_set):
        if any("attempt-uncertain" in event for event in write_set.events):
            reaper_paused.set()
            released.wait(60)
        return append_write_set(write_set)

    monkeypatch.setattr(get_store(ledger).recorder, "append_write_set", append_with_paused_reaper)
    with run_worker(ledger):
        assert reaper_paused.wait(60)
        ledger.report(claim, Outcome.accepted())
        released.set()
    ledger.work(drain=True)
    assert list_event_types(ledger, "k") == ["intent-recorded", "attempt-started", "sink-accepted", "acknowledged"]
    assert provider.messages == []


def test_late_failure_is_recorded_on_its_attempt_and_starts_no_retry(ledger, provider, clock):
    ledger.send(key="k", channel="email", body="b")
    [expired_claim] = ledger.claim("email")
    clock.advance("1m")
    ledger.work(drain=True)
    ledger.report(expired_claim, Outcome.transient("503"))
    clock.advance("1h")
    ledger.work(drain=True)
    status = ledger.status("k")
    assert status.status == "sent-to-provider"
    assert [attempt.outcome for attempt in status.attempt_log] == ["transient", "accepted"]
    assert [message.attempt for message in provider.messages] == [2]


def test_heartbeat_keeps_renewing_lease_after_renewal_error(open_ledger, sink, clock, monkeypatch):
    renew_leases, pending_errors = Schedule.renew_leases, [RuntimeError("a bug")]

    def renew_after_one_error(schedule, first_positions, *arguments):
        if first_positions and pending_errors and threading.current_thread().name == "sendbook-heartbeat":
            raise pending_errors.pop()
        return renew_leases(schedule, first_positions, *arguments)

    monkeypatch.setattr(Schedule, "renew_leases", renew_after_one_error)
    owner, peer = open_ledger(make_webhook_config(sink, lease="400ms")), open_ledger(make_webhook_config(sink))
    store = get_store(owner)

    def get_lease_expiry_ms():
        return store.schedule.get_next_wake_time(store.database.get_time_ms())

    sink.script(HANG)
    owner.send(make_webhook("slow"))
    with run_worker(owner):
        sink.wait_for(1)
        wait_until(lambda: not pending_errors)
        for _ in range(3):
            clock.advance("1m")
            # Only the heartbeat renews a lease that has not expired.
            wait_until(get_lease_expiry_ms)
            clock.advance("100ms")
            wait_until(lambda: get_lease_expiry_ms() == store.database.get_time_ms() + 400)
            assert peer.claim("hooks") == []
        sink.release()
        assert wait_for_status(owner, "slow", "sent-to-provider").attempts == 1
