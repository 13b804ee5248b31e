"""A bulk retry keeps its rate after a hold."""

import pytest

from sendbook import Outcome
from tests.support.invariants import assert_ledger_consistent
from tests.support.mails import CONTENT_REJECTED, TRANSIENT_FAILURE, claim_and_report, list_keys, make_mail, make_mails


@pytest.fixture
def retried(ledger):
    """A ledger whose 30 dead letters, of two tenants, have just been retried at 5 a second."""
    ledger.send_many([*make_mails(15, "a", tenant="a"), *make_mails(15, "b", tenant="b")])
    claim_and_report(ledger, CONTENT_REJECTED)
    ledger.retry_all(per_second=5)
    return ledger


def count_claims_each_second(ledgers, clock, second_count):
    counts = []
    for _ in range(second_count):
        counts.append(sum(len(claim_and_report(ledger, Outcome.accepted())) for ledger in ledgers))
        clock.advance("1s")
    return counts


@pytest.mark.parametrize("is_paused", [False, True], ids=["outage", "pause"])
def test_retry_is_paced_on_all_workers_after_a_hold(retried, open_email, clock, is_paused):
    if is_paused:
        retried.pause("email")
        assert retried.claim("email") == []
    clock.advance("1h")
    if is_paused:
        retried.resume("email")
    assert_ledger_consistent(retried)
    assert count_claims_each_second([retried, open_email()], clock, 7) == [1, 5, 5, 5, 5, 5, 4]


def test_retry_is_paced_after_an_open_breaker(retried, clock):
    retried.send_many(make_mails(20, priority=1, tenant="a", expires_at=clock.now.replace(minute=30)))
    claim_and_report(retried, TRANSIENT_FAILURE, limit=20)
    clock.advance("1h")
    assert count_claims_each_second([retried], clock, 3) == [1, 5, 5]


def test_paced_backlog_delays_neither_new_messages_nor_automatic_retries(retried, clock):
    clock.advance("1h")
    [failed] = claim_and_report(retried, TRANSIENT_FAILURE)
    retried.send(make_mail("new", tenant="a"))
    assert list_keys(claim_and_report(retried, Outcome.accepted())) == ["new"]
    clock.advance("1m")
    keys = list_keys(claim_and_report(retried, Outcome.accepted()))
    assert (len(keys), failed.key in keys) == (2, True)
