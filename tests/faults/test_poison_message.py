"""A message that kills its worker each time it is sent."""

from functools import partial

import pytest

from sendbook.channels.email.smtp import Smtp
from sendbook.channels.webhook import Webhook
from tests.channels.stubs.smtp import SmtpStub
from tests.support.invariants import assert_ledger_consistent, make_webhook, make_webhook_config
from tests.support.mails import list_keys, make_mail
from tests.support.processes import KILLED, kill_self, patch_after_call


def kill_after_sending(channel_class, key):
    patch_after_call(channel_class, "send", lambda channel, message: message.key == key and kill_self())


def count_crashes(children, db, config, prepare):
    """Restart a draining worker until one exits normally."""
    crash_count = 0
    while (status := children.start_worker(db, config, drain=True, prepare=prepare).wait()) == KILLED:
        crash_count += 1
    assert status == 0
    return crash_count


def test_mail_that_kills_its_worker_is_the_only_dead_letter(db, open_live, children):
    with SmtpStub() as server:
        config = {"worker": {"lease": "2s"}, "channels": {"email": server.settings}}
        ledger = open_live(config)
        ledger.send_many(make_mail(number, subject="s") for number in range(300))
        assert count_crashes(children, db, config, partial(kill_after_sending, Smtp, "100")) == 2
    assert list_keys(ledger.list(status="failed")) == ["100"]
    sent = list(ledger.list(status="sent-to-provider"))
    assert len(sent) == 299
    assert {delivery.handoff_key for delivery in sent} <= set(server.accepted_keys)
    assert sum(delivery.attempts > 1 for delivery in sent) < 8
    assert_ledger_consistent(ledger)


@pytest.mark.slow
@pytest.mark.parametrize("max_attempts", [2, 5])
def test_webhook_that_kills_its_worker_is_the_only_dead_letter(db, open_live, children, sink, max_attempts):
    config = make_webhook_config(sink, lease="2s", retry={"max_attempts": max_attempts})
    ledger = open_live(config)
    ledger.send_many(map(make_webhook, range(40)))
    assert count_crashes(children, db, config, partial(kill_after_sending, Webhook, "20")) == max_attempts
    assert list_keys(ledger.list(status="failed")) == ["20"]
    assert len(list(ledger.list(status="sent-to-provider"))) == 39
