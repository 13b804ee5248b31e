"""Listing, retrying and cancelling dead letters in bulk."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from sendbook import Channel, InvalidInput, Retry
from tests.support.mails import CONTENT_REJECTED, TRANSIENT_FAILURE, claim_and_report, list_keys, make_mail, make_mails


@pytest.fixture
def dead_letters(open_email, clock):
    """Return a ledger with five rejected deliveries and, an hour later, three that exhausted their attempts."""
    ledger = open_email(retry=Retry(max_attempts=1))
    ledger.send_many(make_mails(5, "rejected", tenant="acme"))
    claim_and_report(ledger, CONTENT_REJECTED)
    clock.advance("1h")
    ledger.send_many(make_mails(3, "exhausted"))
    claim_and_report(ledger, TRANSIENT_FAILURE)
    return ledger


@pytest.fixture
def two_channel_ledger(dead_letters, open_ledger):
    """The ledger of `dead_letters`, with the unused channel "sms" also configured."""
    return open_ledger(channels={"email": Channel(), "sms": Channel()})


def test_dead_letters_are_grouped_by_cause_and_preview_appends_no_events(two_channel_ledger, clock):
    ledger, events_before = two_channel_ledger, list(two_channel_ledger.events())
    assert ledger.dead_letters() == [("email", "content-rejected", 5), ("email", "attempts-exhausted", 3)]
    assert ledger.dead_letters(tenant="acme") == [("email", "content-rejected", 5)]
    filters = [{}, {"cause": "attempts-exhausted"}, {"until": clock.now}, {"since": clock.now}, {"channel": "sms"}]
    for bulk_command in (ledger.retry_all, ledger.cancel_all):
        assert [bulk_command(preview=True, **options).matched for options in filters] == [8, 3, 5, 3, 0]
    assert list(ledger.events()) == events_before


def test_bulk_retry_is_rate_limited_and_respects_suppressions(dead_letters, provider, clock):
    ledger = dead_letters
    ledger.suppress("rejected4@example.com", tenant="acme")
    result = ledger.retry_all(cause="content-rejected", per_second=2, actor="ann")
    assert (result.matched, result.results) == (5, {"retrying": 4, "refused": 1})
    assert "suppressed" in str(result.refusals)
    for sent_count in (1, 2, 3, 4):
        ledger.work(drain=True)
        assert len(provider.messages) == sent_count
        clock.advance("500ms")
    assert ledger.retry_all(cause="content-rejected").results == {"refused": 1}


def test_bulk_cancel_excludes_deliveries_recorded_after_it_started(dead_letters):
    ledger = dead_letters
    assert ledger.cancel_all(tenant="acme").results == {"stopped": 5}
    assert ledger.dead_letters() == [("email", "attempts-exhausted", 3)]
    ledger.send_many(make_mails(1001))

    def send_new_mail(matched_count):
        ledger.send(make_mail(f"new{matched_count}"))
        ledger.holds()

    assert ledger.cancel_all(status="queued", progress=send_new_mail).matched == 1001
    assert list_keys(ledger.list(status="queued")) == ["new1000", "new1001"]


@pytest.mark.parametrize(("command_name", "expected"), [("retry_all", "retrying"), ("cancel_all", "stopped")])
def test_bulk_command_skips_deliveries_that_failed_or_changed_after_preview(open_email, command_name, expected):
    ledger = open_email()
    ledger.send(make_mail("older"))
    [older_claim] = ledger.claim("email")
    ledger.send_many(map(make_mail, ("unchanged", "failed-again", "delivered")))
    claim_and_report(ledger, CONTENT_REJECTED)
    bulk_command = getattr(ledger, command_name)
    preview = bulk_command(preview=True)
    ledger.report(older_claim, CONTENT_REJECTED)
    ledger.retry("failed-again")
    ledger.send(make_mail("newer"))
    claim_and_report(ledger, CONTENT_REJECTED)
    ledger.receipt(kind="delivered", id="delivered")

    result = bulk_command(position=preview.position)

    skipped = {"changed": 1, "already-retried": 1} if command_name == "retry_all" else {"changed": 2}
    assert (preview.matched, result.matched, result.results) == (3, 3, {expected: 1, **skipped})
    assert list_keys(ledger.list(status="failed")) == ["older", "failed-again", "newer"]


@pytest.mark.parametrize(
    ("filters", "expected_count"),
    [
        ({}, 8),
        ({"limit": 2}, 2),
        ({"limit": 2, "newest_first": True}, 2),
        ({"tenant": "acme"}, 5),
        ({"cause": "attempts-exhausted"}, 3),
        ({"to": "rejected1@example.com"}, 1),
    ],
)
def test_repeated_bulk_retry_starts_one_round_even_if_it_fails_again(dead_letters, clock, filters, expected_count):
    ledger = dead_letters
    position = ledger.retry_all(preview=True, **filters).position
    assert ledger.retry_all(position=position, per_second=1e9, **filters).results == {"retrying": expected_count}
    assert ledger.retry_all(position=position, **filters).results == {"already-retried": expected_count}
    assert len(claim_and_report(ledger, TRANSIENT_FAILURE)) == expected_count
    events_before = list(ledger.events())
    assert ledger.retry_all(position=position, **filters).results == {"already-retried": expected_count}
    assert list(ledger.events()) == events_before


def test_filters_also_apply_to_deliveries_that_changed_after_preview(two_channel_ledger, clock):
    ledger = two_channel_ledger
    cursor = ledger.status("rejected1").cursor
    filters = [{"tenant": "acme"}, {"since": clock.now}, {"until": clock.now}, {"after": cursor}, {"channel": "sms"}]
    filters += [{"after": cursor, "newest_first": True}, {"key": "exhausted0"}, {"cause": "content-rejected"}]
    position = ledger.cancel_all().position
    counts = [ledger.cancel_all(position=position, **options).results["already-cancelled"] for options in filters]
    assert counts == [5, 3, 5, 6, 0, 1, 1, 5]


@pytest.mark.parametrize(
    ("command_name", "expected"),
    [("retry_all", {"retrying": 8, "already-retried": 24}), ("cancel_all", {"stopped": 8, "already-cancelled": 24})],
)
def test_concurrent_bulk_commands_change_each_delivery_once_and_each_report_all(dead_letters, command_name, expected):
    bulk_command = getattr(dead_letters, command_name)
    position = bulk_command(preview=True).position
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda _: bulk_command(position=position), range(4)))
    assert [result.matched for result in results] == [8] * 4
    assert sum((result.results for result in results), Counter()) == expected


def test_bulk_cancel_of_queued_deliveries_covers_those_attempted_since_preview_and_no_others(open_email):
    ledger = open_email()
    ledger.send(make_mail("retried"))
    claim_and_report(ledger, CONTENT_REJECTED)
    ledger.send_many(make_mails(2))
    position = ledger.cancel_all(status="queued", preview=True).position
    claim_and_report(ledger, TRANSIENT_FAILURE, limit=1)
    ledger.retry("retried")
    assert ledger.cancel_all(status="queued", position=position).results == {"stopped": 2}
    assert [delivery.status for delivery in ledger.list()] == ["queued", "cancelled", "cancelled"]


@pytest.mark.parametrize("position", ["-1", "1000000", "soon", 1, "1.1799420000000"])
def test_invalid_position_is_refused(dead_letters, position):
    with pytest.raises(InvalidInput, match="position: "):
        dead_letters.cancel_all(position=position)
