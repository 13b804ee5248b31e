"""Fairness between tenants, across priorities and destinations."""

from collections import Counter

import pytest

from sendbook import Outcome
from tests.commands.dispatch.helpers import UrlChannel, make_hook, make_hooks
from tests.support.mails import advance_and_drain, claim_and_report, list_keys, make_mail, make_mails, send_and_drain


def claim_messages(ledger, total_count, limit, channel="email"):
    return [*claim_and_report(ledger, Outcome.accepted(), channel, limit) for _ in range(total_count // limit)]


@pytest.mark.parametrize("concurrency", [1, 4, 64])
def test_code_of_another_tenant_does_not_wait_for_a_higher_priority_backlog(open_email, provider, concurrency):
    ledger = open_email(concurrency=concurrency)
    send_and_drain(ledger, make_mail("code", tenant="b"), *make_mails(80, tenant="a", priority=1))
    assert provider.keys.index("code") < max(10, concurrency) + concurrency - 1


def test_lower_priority_gets_a_tenth_of_a_rate_limit(open_email, provider, clock):
    ledger = open_email(rate_limit="1/s")
    ledger.send_many([*make_mails(40, tenant="a", priority=1), *make_mails(40, tenant="b")])
    for _ in range(20):
        advance_and_drain(ledger, clock, "1s")
    assert Counter(message.tenant for message in provider.messages) == {"a": 18, "b": 2}


@pytest.mark.parametrize("limit", [1, 5, 100])
def test_waiting_tenants_share_the_tenth_and_each_keeps_its_own_priorities(ledger, limit):
    backlogs = [("a", 2), ("a", 0), ("b", 1), ("b", 0), ("c", -1)]
    ledger.send_many(mail for t, p in backlogs for mail in make_mails(100, f"p{p}-", tenant=t, priority=p))
    counts = Counter((message.tenant, message.priority) for message in claim_messages(ledger, 100, limit))
    assert counts == {("a", 2): 90, ("b", 1): 5, ("c", -1): 5}


def test_lower_priority_is_found_behind_many_tenants(ledger):
    ledger.send_many(mail for number in range(100) for mail in make_mails(2, tenant=f"t{number}", priority=1))
    ledger.send(make_mail("code", tenant="other"))
    messages = claim_messages(ledger, 100, 2)
    assert list_keys(messages).index("code") < 10
    assert len({message.tenant for message in messages}) == 100


def test_new_high_priority_is_not_delayed_by_the_share_of_a_running_backlog(ledger):
    ledger.send_many(make_mails(30, tenant="bulk"))
    claim_messages(ledger, 20, 1)
    ledger.send(make_mail("code", tenant="other", priority=1))
    assert list_keys(claim_messages(ledger, 1, 1)) == ["code"]


@pytest.mark.parametrize("limit", [1, 3, 20])
def test_tenants_share_equally_whatever_the_number_of_their_destinations(open_ledger, limit):
    ledger = open_ledger(channels={"hooks": UrlChannel()})
    ledger.send_many(make_hook(number, f"{number}.test/", tenant="a") for number in range(500))
    ledger.send_many(make_hooks(100, "one.test/", tenant="a b"))
    assert Counter(message.tenant for message in claim_messages(ledger, 60, limit, "hooks")) == {"a": 30, "a b": 30}


@pytest.mark.parametrize("field", ["tenant", "to"])
def test_last_tenant_or_destination_in_key_order_gets_no_more_than_the_others(open_ledger, field):
    ledger = open_ledger(channels={"hooks": UrlChannel()})
    count = 33 if field == "tenant" else 41
    for number in range(count):
        ledger.send_many(make_hooks(25, f"{number}.test/", tenant=str(number) if field == "tenant" else None))
    counts = Counter(getattr(message, field) for message in claim_messages(ledger, 200, 20, "hooks"))
    assert len(counts) == count
    assert max(counts.values()) - min(counts.values()) <= 1


def test_destinations_of_one_tenant_take_turns(open_ledger):
    ledger = open_ledger(channels={"hooks": UrlChannel()})
    ledger.send_many(hook for number in range(40) for hook in make_hooks(3, f"{number}.test/"))
    assert len({message.to for message in claim_messages(ledger, 40, 2, "hooks")}) == 40
