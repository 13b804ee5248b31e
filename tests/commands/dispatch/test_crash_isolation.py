"""The order in which attempts that lapsed in a crash are resent."""

import pytest

from sendbook import Channel, Outcome
from sendbook.channels import FunctionChannel
from tests.commands.dispatch.helpers import SteppedWorker, list_claimed_keys
from tests.support.invariants import assert_ledger_consistent, make_webhook
from tests.support.mails import make_mail, make_mails


@pytest.fixture
def ledger(open_ledger, provider):
    hooks = FunctionChannel(function=provider.send, expects_repeats=True)
    return open_ledger(channels={"email": Channel(), "hooks": hooks})


def crash_worker(ledger, clock):
    """Claim all that is due, and let the leases lapse. Return the claimed keys."""
    claims = SteppedWorker(ledger, clock).run_cycles()
    clock.advance("1m")
    return list_claimed_keys(claims)


def test_fragile_resends_go_one_at_a_time_and_alternate_with_new_work(ledger, clock):
    ledger.send_many(make_mails(3))
    crash_worker(ledger, clock)
    worker, rounds = SteppedWorker(ledger, clock), []
    for number in range(5):
        rounds.append(list_claimed_keys(worker.run_cycles()))
        ledger.send(make_mail(f"new{number}"))
        assert_ledger_consistent(ledger)
        worker.finish_claims(worker.claims)
    assert rounds == [["m0"], ["new0"], ["m1"], ["new1", "new2"], ["m2"]]


def test_hanging_resend_holds_new_fragile_work_only_briefly_and_robust_work_never(ledger, clock):
    ledger.send_many(make_mails(2))
    crash_worker(ledger, clock)
    worker = SteppedWorker(ledger, clock)
    assert list_claimed_keys(worker.run_cycles()) == ["m0"]
    ledger.send_many([make_mail("mail"), make_webhook("hook")])
    assert list_claimed_keys(worker.run_cycles()) == ["hook"]
    worker.advance_clock("2s")
    assert list_claimed_keys(worker.run_cycles()) == ["mail"]
    worker.advance_clock("1m")
    assert worker.run_cycles() == []
    worker.finish_claims(worker.claims)
    assert list_claimed_keys(worker.run_cycles()) == ["m1"]


def test_resend_waits_only_briefly_for_a_hanging_fragile_send(ledger, clock):
    ledger.send(make_mail("lapsed"))
    ledger.claim("email")
    clock.advance("29s")
    ledger.send(make_mail("hanging"))
    worker = SteppedWorker(ledger, clock)
    assert list_claimed_keys(worker.run_cycles()) == ["hanging"]
    for expected_keys in ([], ["lapsed"]):
        worker.advance_clock("1s")
        assert list_claimed_keys(worker.run_cycles()) == expected_keys


def test_harmless_resends_go_together_once_and_apart_after_a_second_lapse(ledger, clock):
    ledger.send_many(map(make_webhook, range(3)))
    assert [crash_worker(ledger, clock) for _ in range(3)] == [["0", "1", "2"], ["0", "1", "2"], ["0"]]


def test_stopping_worker_releases_the_resends_that_wait(ledger, clock):
    ledger.send_many(make_mails(2))
    crash_worker(ledger, clock)
    worker = SteppedWorker(ledger, clock)
    worker.run_cycles()
    assert ledger.claim("email") == []
    worker.dispatcher.release_deferred_leases()
    assert list_claimed_keys(ledger.claim("email")) == ["m1"]


def test_own_sender_gets_each_fragile_resend_in_a_claim_of_its_own(ledger, clock):
    ledger.send_many(make_mails(3))
    ledger.claim("email", 10)
    clock.advance("1m")
    ledger.send_many(make_mails(2, "new"))
    batches = []
    while claims := ledger.claim("email", 10):
        batches.append(list_claimed_keys(claims))
        ledger.report_many((claim, Outcome.accepted()) for claim in claims)
    assert sorted(batches) == [["m0"], ["m1"], ["m2"], ["new0", "new1"]]


def test_resend_is_not_starved_by_a_busy_channel_and_steady_fragile_work(open_ledger, provider, clock):
    hooks = provider.make_channel(expects_repeats=True, concurrency=1)
    ledger = open_ledger(channels={"email": Channel(), "hooks": hooks})
    ledger.send(make_webhook("lapsed", priority=1))
    ledger.claim("hooks")
    clock.advance("29900ms")
    ledger.send_many(map(make_webhook, range(50)))
    worker, keys = SteppedWorker(ledger, clock), []
    for step in range(20):
        ledger.send(make_mail(f"mail{step}"))
        keys += list_claimed_keys(worker.run_cycles())
        worker.advance_clock("250ms")
        now_ms = clock() * 1000
        worker.finish_claims(claim for claim in worker.claims if now_ms - claim.message.started_at_ms >= 750)
    assert "lapsed" in keys


def test_hanging_resends_of_one_channel_do_not_all_precede_those_of_another(open_ledger, clock):
    ledger = open_ledger(channels={"email": Channel(), "sms": Channel()})
    ledger.send_many([*make_mails(10, channel="sms"), make_mail("mail")])
    crash_worker(ledger, clock)
    worker, keys = SteppedWorker(ledger, clock), []
    for _ in range(3):
        keys += list_claimed_keys(worker.run_cycles())
        worker.finish_claims(worker.claims)
    assert "mail" in keys


def test_resends_that_have_waited_keep_the_rate_limit_and_hold_no_other_channel(open_ledger, clock):
    ledger = open_ledger(channels={"email": Channel()})
    ledger.send_many(make_mails(4))
    crash_worker(ledger, clock)
    limited_ledger = open_ledger(channels={"email": Channel(rate_limit="1/s"), "sms": Channel()})
    worker = SteppedWorker(limited_ledger, clock)
    for _ in range(6):
        worker.run_cycles()
        worker.advance_clock("1s")
    for expected_keys in (["m1"], [], []):
        worker.finish_claims(worker.claims)
        assert list_claimed_keys(worker.run_cycles()) == expected_keys
    limited_ledger.send(make_mail("code", channel="sms"))
    assert list_claimed_keys(worker.run_cycles()) == ["code"]
    worker.finish_claims(worker.claims)
    worker.advance_clock("1s")
    assert list_claimed_keys(worker.run_cycles()) == ["m2"]
