"""A bulk command selects what `list` shows under every kind of hold, and its preview counts possible arrivals."""

import pytest

from sendbook import InvalidInput, Outcome, Retry
from sendbook.cli import main
from tests.support.mails import CONTENT_REJECTED, TRANSIENT_FAILURE, claim_and_report, list_keys, make_mail, make_mails

each_held_status = pytest.mark.parametrize("status", ["queued", "delayed"])


def send_in_order(ledger, ordering_key, *sequences):
    ledger.send_many(make_mail(f"{ordering_key}{n}", ordering_key=ordering_key, sequence=n) for n in sequences)


def preview_cancel(ledger, status):
    """Return the keys that `list` shows, and the position of a preview that counts as many."""
    keys, preview = list_keys(ledger.list(status=status)), ledger.cancel_all(status=status, preview=True)
    assert preview.matched == len(keys)
    return keys, preview.position


@pytest.mark.parametrize(
    ("status", "expected_keys"), [("queued", ["mail2", "b1"]), ("delayed", ["mail1", "a1", "a2", "b2", "c1"])]
)
def test_bulk_cancel_selects_what_list_shows(open_ledger, provider, clock, status, expected_keys):
    ledger = open_ledger(channels={"email": provider.make_channel(), "sms": provider.make_channel(rate_limit="1/h")})
    ledger.send_many(make_mail(key, channel="sms") for key in ("mail0", "mail1"))
    ledger.send(make_mail("mail2", channel="sms", send_at=clock.now.replace(year=clock.now.year + 1)))
    ledger.claim("sms")
    send_in_order(ledger, "a", 1, 2)
    claim_and_report(ledger, TRANSIENT_FAILURE)
    send_in_order(ledger, "c", 2)
    ledger.claim("email")
    send_in_order(ledger, "b", 2, 1)
    send_in_order(ledger, "c", 1)
    assert list_keys(ledger.list(status=status)) == expected_keys
    ledger.cancel_all(status=status)
    assert list_keys(ledger.list(status="cancelled")) == expected_keys


@each_held_status
def test_bulk_cancel_is_bound_by_preview_when_group_heads_change(open_email, status):
    ledger = open_email()
    send_in_order(ledger, "a", 1, 2, 3)
    send_in_order(ledger, "b", 2, 3)
    keys, position = preview_cancel(ledger, status)
    ledger.report(ledger.claim("email")[0], Outcome.accepted())
    send_in_order(ledger, "b", 1)
    assert list_keys(ledger.list(status="queued")) == ["a2", "b1"]
    for _ in range(2):
        assert ledger.cancel_all(status=status, position=position).matched == len(keys)
        assert list_keys(ledger.list(status="cancelled")) == [key for key in keys if key != "a1"]


@each_held_status
@pytest.mark.parametrize("is_limited_in_preview", [True, False])
def test_bulk_cancel_is_bound_by_preview_when_rate_limit_starts_or_ends(
    open_email, clock, status, is_limited_in_preview
):
    ledger = open_email(rate_limit="1/m")
    ledger.send_many(map(make_mail, ("first", "second", "third")))
    if is_limited_in_preview:
        claim_and_report(ledger, Outcome.accepted())
    keys, position = preview_cancel(ledger, status)
    assert bool(keys) == (is_limited_in_preview == (status == "delayed")) and "email" not in position
    if is_limited_in_preview:
        clock.advance("2m")
    else:
        claim_and_report(ledger, Outcome.accepted())
    assert ledger.cancel_all(status=status, position=position).matched == len(keys)
    assert list_keys(ledger.list(status="cancelled")) == [key for key in keys if key != "first"]


def test_position_is_refused_if_erasure_removed_ordering_key_since_preview(open_email):
    ledger = open_email()
    send_in_order(ledger, "a", 1, 2)
    _, position = preview_cancel(ledger, "queued")
    ledger.erase("a1@example.com")
    with pytest.raises(InvalidInput, match=r"position: .* Run a new preview"):
        ledger.cancel_all(status="queued", position=position)
    assert ledger.status("a2").status == "queued"


def test_preview_counts_every_match_that_may_have_arrived(open_email, db, capsys):
    ledger = open_email(retry=Retry(max_attempts=1, max_uncertain_resends=0))
    ledger.send_many(make_mails(600))
    ledger.report_many((claim, CONTENT_REJECTED) for claim in ledger.claim("email", 600))
    ledger.send_many(make_mails(2, "uncertain"))
    claim_and_report(ledger, Outcome.uncertain("timeout"))
    ledger.work(drain=True)
    ledger.send(make_mail("in-flight"))
    ledger.claim("email")
    ledger.cancel("in-flight")
    assert ledger.retry_all(status="cancelled", preview=True).may_have_arrived == 1
    assert main(["retry", "--status", "failed", "--preview", "--db", db]) == 0
    assert "602 failed deliveries. 2 of them may have arrived." in capsys.readouterr().out
    assert ledger.retry_all().may_have_arrived == 2
