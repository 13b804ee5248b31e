"""The worker's side of the slow pool, with real sends."""

import resource

import pytest

from sendbook.channels.webhook import Webhook
from sendbook.testing import HANG
from sendbook.worker.file_limit import compute_slow_pool_units
from tests.support.invariants import make_webhook, make_webhook_config
from tests.support.waiting import run_worker, wait_for_status, wait_until


@pytest.mark.parametrize("has_answered", [False, True], ids=["unknown", "known"])
def test_hanging_sends_free_their_slots_and_still_get_their_results(open_live, sink, has_answered):
    settings = {"type": "webhook", "allow_networks": ["127.0.0.1/32"], "concurrency": 2, "timeout": "5m"}
    ledger = open_live({"channels": {"hooks": settings}})
    with run_worker(ledger):
        if has_answered:
            ledger.send_many(make_webhook(f"first{number}", to=f"{sink.url}/{number}") for number in range(4))
            wait_until(lambda: len(list(ledger.list(status="sent-to-provider"))) == 4)
        sink.default = lambda request: 200 if request.path == "/healthy" else HANG
        try:
            ledger.send_many(make_webhook(number, to=f"{sink.url}/{number}") for number in range(4))
            sink.wait_for(4 + 4 * has_answered)
            wait_for_status(ledger, ledger.send(make_webhook("a", to=f"{sink.url}/healthy")).id, "sent-to-provider")
        finally:
            sink.release()
    assert {(delivery.status, delivery.attempts) for delivery in ledger.list()} == {("sent-to-provider", 1)}


def test_concurrency_is_a_true_limit_without_destinations(open_live, sink):
    sink.default = HANG
    ledger = open_live(make_webhook_config(sink, concurrency=2, timeout="1500ms", retry={"max_attempts": 1}))
    ledger.send_many(map(make_webhook, range(3)))
    with run_worker(ledger):
        sink.wait_for(3)
        assert list(ledger.list(status="failed")), "the third send started before another had timed out"
        sink.release()


@pytest.mark.parametrize(("file_limit", "channel_count", "expected"), [(1024, 1, 64), (1024, 2, 32), (256, 1, 16)])
def test_slow_pools_fit_the_file_limit(monkeypatch, file_limit, channel_count, expected):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (file_limit, file_limit))
    channels = {str(index): Webhook() for index in range(channel_count)} | {"fixed": Webhook(url="https://a.test/")}
    assert compute_slow_pool_units(channels)["0"] == expected
