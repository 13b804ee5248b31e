import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from sendbook import AsyncLedger, Outcome
from sendbook.channels import FunctionChannel
from sendbook.config import build_channel_policies
from sendbook.ledger.domain.retry import Promises
from sendbook.worker import attempt_executor
from sendbook.worker.slots import ChannelSlots
from sendbook.worker.tuning import WorkerTuning

CONCURRENCY = 4


class StallingProvider:
    """Returns `initial_outcome` for the first CONCURRENCY sends, and blocks later ones until `released` is set."""

    def __init__(self, initial_outcome):
        self.initial_outcome = initial_outcome
        self.keys = []
        self.active_count = self.max_active_count = 0
        self.released = asyncio.Event()

    async def send(self, message):
        self.keys.append(message.key)
        if len(self.keys) <= CONCURRENCY:
            return self.initial_outcome
        self.active_count += 1
        self.max_active_count = max(self.max_active_count, self.active_count)
        await self.released.wait()
        self.active_count -= 1
        return Outcome.accepted()


@pytest.fixture
def run_stalled_worker(open_ledger, override_tuning):
    """Return a function that drains a ledger and awaits `on_stall(ledger, provider, worker)` once every slot blocks.

    The function returns the deliveries and the provider.
    """
    # The first sends count as low-latency under any system load.
    override_tuning(prefetch_window_seconds=60, max_prefetch_latency_seconds=60, max_prefetch_wait_seconds=120)

    def run(on_stall, initial_outcome=None, **settings):
        provider = StallingProvider(initial_outcome or Outcome.accepted())
        defaults = {"concurrency": CONCURRENCY, "timeout": "5m", "expects_repeats": True}
        channel = FunctionChannel(function=provider.send, **defaults | settings)
        ledger = open_ledger(channels={"email": channel})
        ledger.send_many({"key": str(index), "channel": "email", "body": "x"} for index in range(5 * CONCURRENCY))

        async def main():
            worker = asyncio.create_task(AsyncLedger(ledger).work(drain=True))
            async with asyncio.timeout(60):
                while provider.active_count < CONCURRENCY:
                    await asyncio.sleep(0.005)
                await on_stall(ledger, provider, worker)
                await asyncio.wait([worker])

        asyncio.run(main())
        return list(ledger.list()), provider

    return run


def expect_sending_count(expected_count):
    async def on_stall(ledger, provider, worker):
        assert len(list(ledger.list(status="sending"))) == expected_count
        provider.released.set()

    return on_stall


def test_low_latency_channel_prefetches_one_claim_per_slot_and_stays_within_concurrency(run_stalled_worker):
    deliveries, provider = run_stalled_worker(expect_sending_count(2 * CONCURRENCY))
    assert provider.max_active_count == CONCURRENCY
    assert provider.keys == [delivery.key for delivery in deliveries]
    assert {(delivery.status, delivery.attempts) for delivery in deliveries} == {("sent-to-provider", 1)}


@pytest.mark.parametrize(
    "settings",
    [
        {"initial_outcome": Outcome.transient("busy")},
        {"rate_limit": "100000/s"},
        {"retry": {"max_uncertain_resends": 0}},
        {"retry": {"max_attempts": 1}},
        {"expects_repeats": False},
    ],
    ids=["failing", "rate-limited", "at-most-once", "one-attempt", "duplicates-are-harmful"],
)
def test_prefetch_is_disabled_after_failures_under_rate_limit_or_without_resends(run_stalled_worker, settings):
    _, provider = run_stalled_worker(expect_sending_count(CONCURRENCY), **settings)
    assert len(provider.keys) >= 2 * CONCURRENCY


async def wait_for_release(ledger):
    while len(list(ledger.list(status="sending"))) > CONCURRENCY:
        await asyncio.sleep(0.005)


def test_deduplicating_channel_prefetches(run_stalled_worker):
    run_stalled_worker(expect_sending_count(2 * CONCURRENCY), expects_repeats=False, deduplicates_for="1d")


def test_stopping_worker_releases_its_prefetched_claims(run_stalled_worker):
    async def stop_worker(ledger, provider, worker):
        worker.cancel()
        await wait_for_release(ledger)
        provider.released.set()

    deliveries, _ = run_stalled_worker(stop_worker)
    status_counts = Counter(delivery.status for delivery in deliveries)
    assert status_counts == {"sent-to-provider": 2 * CONCURRENCY, "queued": 3 * CONCURRENCY}
    assert {delivery.attempts for delivery in deliveries if delivery.status == "queued"} == {0}


def test_aborted_worker_releases_its_prefetched_claims(run_stalled_worker):
    async def abort_worker(ledger, provider, worker):
        while not worker.done():
            worker.cancel()
            await asyncio.sleep(0.01)

    deliveries, provider = run_stalled_worker(abort_worker)
    outcomes = {delivery.key: delivery.attempt_log[0].outcome for delivery in deliveries if delivery.attempts}
    assert Counter(outcomes.values()) == {"accepted": CONCURRENCY, "uncertain": CONCURRENCY}
    assert outcomes.keys() == set(provider.keys)


def advance_monotonic_clock(monkeypatch, seconds):
    monotonic = attempt_executor.monotonic
    monkeypatch.setattr(attempt_executor, "monotonic", lambda: monotonic() + seconds)


@pytest.mark.parametrize(
    ("settings", "seconds"), [({}, 121), ({"retry": {"expire_after": "1m"}}, 61)], ids=["max-wait", "expiry"]
)
def test_stale_prefetched_claim_is_not_sent_after_a_pause(run_stalled_worker, monkeypatch, settings, seconds):
    async def pause_and_free_slots(ledger, provider, worker):
        ledger.pause("email")
        advance_monotonic_clock(monkeypatch, seconds)
        provider.released.set()

    deliveries, provider = run_stalled_worker(pause_and_free_slots, **settings)
    assert len(provider.keys) == 2 * CONCURRENCY
    assert {delivery.key for delivery in deliveries if delivery.attempts} == set(provider.keys)


def test_claim_without_a_slot_is_released_and_later_sent_as_its_first_attempt(run_stalled_worker, monkeypatch):
    async def exceed_max_wait(ledger, provider, worker):
        advance_monotonic_clock(monkeypatch, 121)
        await wait_for_release(ledger)
        assert sum(entry.type == "attempt-released" for entry in ledger.events()) == CONCURRENCY
        provider.released.set()

    deliveries, _ = run_stalled_worker(exceed_max_wait)
    assert {(delivery.status, delivery.attempts) for delivery in deliveries} == {("sent-to-provider", 1)}


@pytest.mark.parametrize(("latency_seconds", "prefetch_count"), [(0.001, 100), (0.08, 62), (0.5, 2), (1, 0)])
def test_prefetch_count_is_the_number_of_sends_that_should_end_soon(ledger, latency_seconds, prefetch_count):
    policy = build_channel_policies(ledger.config, ledger.channels)["email"]
    slots = ChannelSlots(
        replace(policy, concurrency=100, capabilities=Promises(expects_repeats=True)), WorkerTuning(), 100
    )
    slots.observe_latency(latency_seconds, True)
    elapsed_seconds = [0.01, 0.46, 0.51, 0.99]
    assert [slots.compute_claim_limit(elapsed_seconds) for _ in range(2)] == [100 + prefetch_count, 100]
