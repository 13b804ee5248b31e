import pytest

from sendbook import Outcome
from tests.support.internals import build_maintenance_tasks
from tests.support.mails import advance_and_drain
from tests.support.raw_database import find_residual_data, open_raw_connection


@pytest.fixture
def ledger(open_ledger, provider):
    return open_ledger({"retention": "1d"}, channels={"email": provider.make_channel(), "sms": provider.make_channel()})


def test_content_and_unmatched_receipts_are_erased_after_retention_period_and_history_stays(ledger, clock, db):
    id = ledger.send(key="old-key", channel="email", to="old@example.test", body="old-body").id
    ledger.receipt(kind="bounced", to="unmatched@example.test", detail="unmatched-detail")
    ledger.work(drain=True)
    texts = ["old-key", "old@example.test", "old-body", "unmatched@example.test", "unmatched-detail"]
    advance_and_drain(ledger, clock, "23h")
    assert find_residual_data(db, *texts) == texts
    advance_and_drain(ledger, clock, "1h")
    assert (find_residual_data(db, *texts), list(ledger.unmatched_receipts())) == ([], [])
    assert (ledger.status(id).status, ledger.verify().ok) == ("sent-to-provider", True)
    assert "retention" in ledger.history(id)[-1].text


def test_open_delivery_retains_content_until_one_period_after_it_closes(ledger, provider, clock):
    ledger.pause("email")
    id = ledger.send(key="k", channel="email", to="a@example.test", body="still-needed").id
    advance_and_drain(ledger, clock, "2d")
    ledger.resume("email")
    ledger.work(drain=True)
    assert ([message.body for message in provider.messages], ledger.status(id).erased) == (["still-needed"], False)
    advance_and_drain(ledger, clock, "1d")
    assert ledger.status(id).erased


def test_shared_message_is_retained_while_a_sibling_is_open(ledger, provider, clock, db):
    ledger.pause("sms")
    ledger.send(key="k", targets=[{"channel": "email"}, {"channel": "sms"}], body="shared-body")
    ledger.work(drain=True)
    advance_and_drain(ledger, clock, "2d")
    assert [delivery.erased for delivery in ledger.deliveries("k")] == [True, False]
    ledger.resume("sms")
    ledger.work(drain=True)
    advance_and_drain(ledger, clock, "1d")
    assert [message.body for message in provider.messages] == ["shared-body"] * 2
    assert find_residual_data(db, "shared-body") == []


def test_fallback_chain_is_erased_as_a_whole(ledger, provider, clock):
    ledger.send(key="k", targets=[{"channel": "email"}, {"channel": "sms"}], fallback=True, body="x")
    ledger.work(drain=True)
    clock.advance("20h")
    ledger.receipt(kind="delayed", id="k")
    advance_and_drain(ledger, clock, "20h")
    ledger.receipt(kind="bounced", id="k")
    ledger.work(drain=True)
    assert [message.channel for message in provider.messages] == ["email", "sms"]
    advance_and_drain(ledger, clock, "1d")
    assert [delivery.erased for delivery in ledger.deliveries("k")] == [True, True]


def test_suppression_retains_its_address(ledger, provider, clock):
    provider.default = Outcome.invalid_address("550")
    ledger.send(key="k", channel="email", to="a@example.test", body="x")
    ledger.work(drain=True)
    advance_and_drain(ledger, clock, "2d")
    assert (ledger.status("k").erased, [s.to for s in ledger.suppressions()]) == (True, ["a@example.test"])


def test_new_worker_resumes_from_stored_retention_cursor(ledger, open_ledger, clock, db):
    ledger.send_many({"key": f"{n}", "channel": "email", "body": "x"} for n in range(600))
    ledger.work(drain=True)
    advance_and_drain(ledger, clock, "1d")
    advance_and_drain(ledger, clock, "1d")
    assert {delivery.erased for delivery in ledger.list()} == {True}
    event_count = len(list(ledger.events()))

    def run_task_in_new_ledger():
        tasks = build_maintenance_tasks(open_ledger({"retention": "1d"}))
        return next(task for task in tasks if task.name == "retention").run_once()

    assert not run_task_in_new_ledger()
    with open_raw_connection(db) as connection:
        connection.execute("DROP TABLE sendbook_retention")
    assert (run_task_in_new_ledger(), len(list(ledger.events()))) == (True, event_count)


def test_nothing_is_erased_without_retention_setting(open_ledger, provider, clock):
    ledger = open_ledger(channels={"email": provider.make_channel()})
    ledger.send(key="k", channel="email", body="x")
    ledger.work(drain=True)
    advance_and_drain(ledger, clock, "9000d")
    assert not ledger.status("k").erased
