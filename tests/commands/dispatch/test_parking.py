"""The rows behind a destination's open breaker, which are parked outside the ready index."""

from datetime import timedelta

import pytest

from sendbook import Channel, Outcome
from sendbook.commands.dispatch import parked_partitions
from sendbook.ledger.store.parking import PartitionParking
from tests.commands.dispatch.helpers import UrlChannel, count_parked_rows, list_breakers, make_hook, make_hooks
from tests.support.internals import get_store
from tests.support.invariants import assert_ledger_consistent
from tests.support.mails import TRANSIENT_FAILURE, advance_and_drain, claim_and_report, list_keys

DEAD = "dead.test/"


@pytest.fixture
def open_sender(open_ledger):
    def open_with(**settings):
        return open_ledger(channels={"hooks": UrlChannel(breaker={"failures": 2}, **settings), "email": Channel()})

    return open_with


@pytest.fixture
def ledger(open_sender):
    """A ledger whose destination DEAD has an open breaker and no deliveries."""
    ledger = open_sender(retry={"max_attempts": 1})
    ledger.send_many(make_hook(key, DEAD) for key in "ab")
    claim_and_report(ledger, TRANSIENT_FAILURE, "hooks")
    return ledger


def park_hooks(ledger, hooks):
    ledger.send_many(hooks)
    assert ledger.claim("hooks", 100) == []
    assert count_parked_rows(ledger) == len(hooks)


def test_parked_rows_verify_and_all_go_when_another_worker_closes_the_breaker(ledger, open_sender, clock):
    park_hooks(ledger, [*make_hooks(10, DEAD), make_hook("urgent", DEAD, priority=1)])
    assert_ledger_consistent(ledger)
    clock.advance("1s")
    assert list_keys(claim_and_report(open_sender(), Outcome.accepted(), "hooks")) == ["urgent"]
    assert len(ledger.claim("hooks", 100)) == 10
    assert get_store(ledger).database.fetch_rows("SELECT * FROM sendbook_parked_partitions") == []


def test_rows_that_are_parked_just_after_their_breaker_closed_are_not_delayed(ledger, open_sender, clock, monkeypatch):
    ledger.send_many(make_hooks(5, DEAD))
    clock.advance("1s")
    peer = open_sender()
    [probe] = peer.claim("hooks")
    park_partitions = PartitionParking.park_partitions

    def close_breaker_and_park(parking, wake_times):
        peer.report(probe, Outcome.accepted())
        return park_partitions(parking, wake_times)

    monkeypatch.setattr(PartitionParking, "park_partitions", close_breaker_and_park)
    assert len(ledger.claim("hooks", 100)) == 4


def test_waiting_breaker_is_not_read_until_its_probe_is_due(ledger, clock, monkeypatch):
    park_hooks(ledger, make_hooks(3, DEAD))
    monkeypatch.setattr(parked_partitions, "_read_breakers", lambda *_: pytest.fail("a parked partition was woken"))
    clock.advance("999ms")
    assert ledger.claim("hooks") == []


def test_parked_rows_expire_and_fall_back_on_time(ledger, clock):
    targets = [
        {"channel": "hooks", "to": f"https://{DEAD}", "timeout": "500ms"},
        {"channel": "email", "to": "a@b.test"},
    ]
    chain = {"key": "chain", "targets": targets, "fallback": True, "body": "b"}
    park_hooks(ledger, [make_hook("code", DEAD, expires_at=clock.now + timedelta(milliseconds=500)), chain])
    clock.advance("500ms")
    assert list_keys(claim_and_report(ledger, Outcome.accepted(), "email")) == ["chain"]
    assert ledger.status("code").status == "expired"


def test_probe_that_ends_without_an_attempt_is_replaced_at_once(ledger, clock):
    park_hooks(ledger, [make_hook("news", DEAD, category="news"), make_hook("invoice", DEAD)])
    ledger.suppress(f"https://{DEAD}", category="news")
    clock.advance("1s")
    assert list_keys(claim_and_report(ledger, Outcome.accepted(), "hooks")) == ["invoice"]


def test_parked_head_of_an_ordering_group_yields_to_a_lower_sequence(ledger, clock):
    park_hooks(ledger, [make_hook("second", DEAD, ordering_key="order", sequence=2)])
    ledger.send(make_hook("first", DEAD, ordering_key="order", sequence=1))
    clock.advance("1s")
    assert [list_keys(claim_and_report(ledger, Outcome.accepted(), "hooks")) for _ in range(2)] == [
        ["first"],
        ["second"],
    ]


@pytest.mark.parametrize("damage", ["DELETE FROM", "DROP TABLE"])
def test_rebuild_restores_parked_rows_that_lost_their_wake_time(ledger, clock, damage):
    park_hooks(ledger, make_hooks(3, DEAD))
    get_store(ledger).database.execute_ddl(f"{damage} sendbook_parked_partitions")
    assert not ledger.verify().ok
    assert ledger.rebuild().schedule_rows_restored == 3
    clock.advance("1s")
    assert len(ledger.claim("hooks", 10)) == 1


def test_breaker_with_nothing_to_send_closes_after_an_hour(ledger, clock):
    advance_and_drain(ledger, clock, "59m")
    assert len(list_breakers(ledger)) == 1
    advance_and_drain(ledger, clock, "2m")
    assert list_breakers(ledger) == []
    assert [entry.data["cause"] for entry in ledger.events() if entry.type == "breaker-closed"] == ["idle"]


def test_breaker_with_parked_rows_stays_open(ledger, clock):
    park_hooks(ledger, make_hooks(3, DEAD))
    advance_and_drain(ledger, clock, "2h")
    assert len(list_breakers(ledger)) == 1


def test_probes_use_a_tenth_of_a_rate_limit(open_sender, clock):
    ledger = open_sender(retry={"max_attempts": 1})
    ledger.send_many(hook for number in range(30) for hook in make_hooks(4, f"{number}.test/"))
    claim_and_report(ledger, TRANSIENT_FAILURE, "hooks", limit=60)
    limited_ledger, messages = open_sender(rate_limit="10/s"), []
    limited_ledger.send_many(make_hooks(30, "healthy.test/"))
    clock.advance("1s")
    for _ in range(20):
        messages += [claim.message for claim in limited_ledger.claim("hooks", 10)]
        clock.advance("100ms")
    assert len(messages) == 20
    assert 1 <= sum("healthy" not in message.to for message in messages) <= 3
