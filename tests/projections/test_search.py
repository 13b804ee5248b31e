"""Search filters, cursor pagination and lookup by key."""

import pytest

from sendbook import InvalidInput, NotFound, Outcome
from tests.support.mails import TRANSIENT_FAILURE, list_keys, make_mail, make_mails


def test_each_filter_and_pair_of_filters_returns_exactly_the_matching_deliveries(open_ledger, provider, clock):
    ledger = open_ledger(channels={"email": provider.make_channel(), "sms": provider.make_channel()})
    for number in range(24):
        key = f"k{number % 12}"
        outcomes = [Outcome.accepted(f"p{number}"), Outcome.content_rejected("no"), TRANSIENT_FAILURE]
        provider.script_outcomes(key, outcomes[number % 3])
        labels = {"tenant": [None, "acme"][number // 12], "category": "xy"[number // 2 % 2], "ref": f"r{number % 5}"}
        ledger.send(make_mail(key, to=f"{number % 7}@example.com", channel=["email", "sms"][number % 2], **labels))
        clock.advance("1s")
    ledger.work(drain=True)
    deliveries = list(ledger.list())
    filters = {"status": "failed", "cause": "content-rejected", "channel": "sms", "tenant": "acme", "category": "x"}
    filters |= {"ref": "r1", "to": "1@example.com", "key": "k1", "provider_id": "p3"}
    filters |= {"since": deliveries[1].recorded_at, "until": deliveries[13].recorded_at}

    def matches_filter(delivery, name):
        if name == "since":
            return delivery.recorded_at >= filters[name]
        if name == "until":
            return delivery.recorded_at < filters[name]
        return getattr(delivery, name) == filters[name]

    for first_name in filters:
        matches = [delivery for delivery in deliveries if matches_filter(delivery, first_name)]
        assert 0 < len(matches) < 24
        for second_name in filters:
            expected = [delivery.id for delivery in matches if matches_filter(delivery, second_name)]
            results = ledger.list(**{name: filters[name] for name in (first_name, second_name)})
            assert [delivery.id for delivery in results] == expected, (first_name, second_name)


@pytest.mark.parametrize("newest_first", [False, True])
def test_cursor_pagination_returns_each_delivery_once_during_inserts(ledger, newest_first):
    ledger.send_many(make_mails(620))
    keys, after = [], None
    while page := list(ledger.list(status="queued", limit=550, after=after, newest_first=newest_first)):
        keys, after = keys + list_keys(page), page[-1].cursor
        ledger.send(make_mail("late"))
    expected = [row["key"] for row in make_mails(620)]
    assert keys == (expected[::-1] if newest_first else [*expected, "late"])


def test_key_shared_by_several_tenants_requires_a_tenant(ledger):
    ids = [ledger.send(make_mail("a", tenant=tenant)).id for tenant in ("acme", "rival")]
    with pytest.raises(InvalidInput, match="several tenants"):
        ledger.cancel("a")
    with pytest.raises(NotFound):
        ledger.cancel(ids[0], tenant="rival")
    assert ledger.status("a", tenant="rival").id == ids[1]
