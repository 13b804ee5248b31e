"""Manual retries."""

from datetime import timedelta

import pytest

from sendbook import Conflict, IllegalTransition, InvalidInput, NotFound, Outcome
from tests.support.mails import CONTENT_REJECTED, list_keys, make_mail, send_and_drain
from tests.support.waiting import run_concurrently


def test_retry_with_corrected_address_leaves_earlier_attempts_unchanged(ledger, provider):
    provider.script_outcomes("a", Outcome.invalid_address("unregistered"))
    send_and_drain(ledger, make_mail("a", to="old-token"))
    events_before, attempts = list(ledger.events()), ledger.status("a").attempt_log
    retried = ledger.retry("a", to="new-token", actor="ann", reason="Signed in again")
    ledger.work(drain=True)
    assert list(ledger.events())[: len(events_before)] == events_before
    assert ledger.status("a").attempt_log[:1] == attempts
    assert [(m.to, m.handoff_key) for m in provider.messages] == [
        ("old-token", retried.id),
        ("new-token", f"{retried.id}-2"),
    ]
    assert retried.new_copy
    assert "Retry authorized by ann, to new-token, as copy 2" in str(ledger.history("a"))
    assert list_keys(ledger.list(to="new-token")) == ["a"]


def test_retry_sends_once_for_each_command_key(open_ledger, sink):
    ledger = open_ledger({"channels": {"email": {"type": "webhook", "url": sink.url}}})
    send_and_drain(ledger, make_mail("a"))
    results = []
    for command_key in ("first", "first", "second"):
        results.append(ledger.retry("a", new_copy=True, command_key=command_key).result)
        ledger.work(drain=True)
    assert results == ["retrying", "already-retried", "retrying"]
    assert len(set(sink.accepted)) == len(sink.accepted) == 3


def test_retry_without_options_keeps_handoff_key_and_is_idempotent(ledger, provider):
    provider.script_outcomes("a", CONTENT_REJECTED)
    send_and_drain(ledger, make_mail("a"))
    assert sorted(run_concurrently(3, lambda _: ledger.retry("a").result)) == ["already-retried"] * 2 + ["retrying"]
    with pytest.raises(IllegalTransition, match="queued"):
        ledger.retry("a", to="other@example.com")
    ledger.work(drain=True)
    assert [message.handoff_key for message in provider.messages] == [ledger.status("a").id] * 2


def test_illegal_retry_reports_status_and_appends_no_events(ledger, provider, clock):
    provider.script_outcomes("failed", Outcome.invalid_address("550"))
    ledger.suppress("suppressed@example.com")
    send_and_drain(
        ledger,
        make_mail("sent-to-provider"),
        make_mail("failed"),
        make_mail("suppressed"),
        make_mail("expired", expires_at=clock.now),
    )
    ledger.send(make_mail("queued"))
    events_before = list(ledger.events())
    for status in ("sent-to-provider", "failed", "suppressed", "expired", "queued"):
        with pytest.raises(IllegalTransition, match=f" is {status}: ") as raised:
            ledger.retry(status)
        assert raised.value.status == status
    with pytest.raises(IllegalTransition, match="recipient is suppressed"):
        ledger.retry("failed", to="SUPPRESSED@example.com")
    with pytest.raises(NotFound):
        ledger.retry("nothing")
    assert list(ledger.events()) == events_before


def test_retry_with_new_expiry_sends_expired_delivery(ledger, provider, clock):
    send_and_drain(ledger, make_mail("a", expires_at=clock.now))
    ledger.retry("a", expires_at=clock.now + timedelta(hours=1))
    ledger.work(drain=True)
    assert provider.keys == ["a"]


def test_retry_validates_corrected_address(open_ledger):
    ledger = open_ledger({"channels": {"email": {"type": "webhook"}}})
    ledger.cancel(ledger.send(make_mail("a", to="https://example.com/hook")).id)
    with pytest.raises(InvalidInput, match="to:"):
        ledger.retry("a", to="not a URL")


def test_retry_ignores_allow_list_and_attempt_enforces_it(open_email, provider):
    ledger = open_email({"allow_only": ["*@staff.test"]})
    send_and_drain(ledger, make_mail("a"))
    assert ledger.retry("a").result == "retrying"
    ledger.work(drain=True)
    assert (ledger.status("a").cause, provider.keys) == ("not-on-allow-list", [])


def test_retry_on_unconfigured_channel_is_blocked_by_hard_bounce(ledger, open_ledger):
    ledger.suppress("a@example.com", source="hard-bounce")
    send_and_drain(ledger, make_mail("a"))
    with pytest.raises(IllegalTransition, match="recipient is suppressed"):
        open_ledger().retry("a")


def test_retry_of_cancelled_future_send_keeps_send_at(ledger, provider, clock):
    ledger.send(make_mail("now"))
    now = ledger.status("now")
    send_at = now.recorded_at + timedelta(days=7)
    ledger.send(make_mail("a", send_at=send_at))
    ledger.cancel("a")
    with pytest.raises(IllegalTransition, match=f"Give an expires_at after {send_at:%Y-%m-%d}"):
        ledger.retry("a", expires_at=send_at - timedelta(days=1))
    ledger.retry("a")
    ledger.work(drain=True)
    status = ledger.status("a")
    assert (status.waiting_for, status.waiting_until, provider.keys) == ("send-at", send_at, ["now"])
    assert status.expires_at - send_at == now.expires_at - now.recorded_at
    clock.advance("7d")
    ledger.work(drain=True)
    assert provider.keys == ["now", "a"]


@pytest.mark.parametrize("options", [{"new_copy": True, "to": "other@example.com"}, {"new_copy": False}])
def test_command_key_reused_with_other_arguments_is_conflict(ledger, provider, options):
    send_and_drain(ledger, make_mail("a"))
    ledger.retry("a", new_copy=True, command_key="ticket-1")
    ledger.work(drain=True)
    with pytest.raises(Conflict, match=r'command_key "ticket-1" was already used .* with other arguments'):
        ledger.retry("a", command_key="ticket-1", **options)
    assert ledger.retry("a", new_copy=True, command_key="ticket-1").result == "already-retried"
    ledger.work(drain=True)
    assert len(provider.messages) == 2


def test_refused_retry_during_backoff_names_next_attempt_and_remedy(ledger, provider):
    provider.script_outcomes("a", Outcome.transient("503"))
    send_and_drain(ledger, make_mail("a"))
    with pytest.raises(IllegalTransition, match=r"next attempt is already scheduled for 20.*Z\. .*cancel it and then"):
        ledger.retry("a")
    ledger.cancel("a")
    ledger.retry("a")
    ledger.work(drain=True)
    assert ledger.status("a").status == "sent-to-provider"
