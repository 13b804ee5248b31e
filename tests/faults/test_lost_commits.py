"""A PostgreSQL connection that is lost during a commit."""

import pytest

from sendbook import Ledger, StoreUnavailable
from sendbook.ledger.store import recorder
from tests.support.invariants import assert_invariants, make_webhook, make_webhook_config
from tests.support.ledgers import list_event_types

SUCCESSFUL_DELIVERY_EVENTS = ["intent-recorded", "attempt-started", "sink-accepted", "acknowledged"]


@pytest.fixture
def ledger(proxy, sink, clock):
    with Ledger(proxy.dsn, make_webhook_config(sink), clock=clock) as ledger:
        yield ledger


@pytest.mark.parametrize("fault", ["drop_response", "drop_request"])
@pytest.mark.parametrize("event_type", [b"intent-recorded", b"attempt-started", b"sink-accepted"])
def test_commit_with_unknown_result_is_applied_exactly_once(ledger, proxy, sink, fault, event_type):
    getattr(proxy, fault)(event_type)
    assert not ledger.send(make_webhook("k")).duplicate
    ledger.work(drain=True)
    assert proxy.fault_injected.is_set()
    assert list_event_types(ledger, "k") == SUCCESSFUL_DELIVERY_EVENTS
    assert len(sink.requests) == 1


def test_claim_survives_lost_response_if_commit_also_closed_another_delivery(ledger, proxy, sink):
    ledger.send_many([make_webhook("blocked", to="ana"), make_webhook("k")])
    ledger.suppress("ana")
    proxy.drop_response(b"attempt-started")
    ledger.work(drain=True)
    assert proxy.fault_injected.is_set() and ledger.status("blocked").status == "suppressed"
    assert list_event_types(ledger, "k") == SUCCESSFUL_DELIVERY_EVENTS


def test_unresolvable_commit_raises_retryable_error(ledger, proxy, sink, monkeypatch):
    monkeypatch.setattr(recorder, "_RECONNECT_DELAYS_SECONDS", (0, 0))
    proxy.drop_response(b"intent-recorded", then_reject=True)
    with pytest.raises(StoreUnavailable) as raised:
        ledger.send(make_webhook("k"))
    assert raised.value.retryable
    proxy.is_rejecting = False
    assert ledger.send(make_webhook("k")).duplicate
    ledger.work(drain=True)
    assert_invariants(ledger, sink, ["k"])
