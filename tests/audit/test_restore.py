"""A restored ledger knows that its original may have sent its open work. A moved one knows that it has not."""

import json
import sqlite3
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from sendbook import Ledger, NotALedger, Outcome, Retry, StoreError
from tests.support.internals import get_store
from tests.support.invariants import assert_ledger_consistent
from tests.support.mails import TRANSIENT_FAILURE, UNCERTAIN_TIMEOUT, advance_and_drain, make_mail, send_and_drain

CHAIN = {"targets": [{"channel": "email", "to": "a@example.com"}, {"channel": "sms", "to": "+14155550100"}]}


@pytest.fixture(params=["sqlite", "postgres"])
def copy_db(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "copy.db")
    else:
        with request.getfixturevalue("postgres").open_database() as dsn:
            yield dsn


@pytest.fixture
def db(tmp_path):
    return str(tmp_path / "original.db")


@pytest.fixture
def open_at(provider, clock):
    def open_at(location, **settings):
        channels = dict.fromkeys(("email", "sms"), provider.make_channel(**settings))
        return stack.enter_context(Ledger(location, channels=channels, clock=clock))

    with ExitStack() as stack:
        yield open_at


@pytest.fixture
def original(open_at, db):
    return open_at(db)


@pytest.fixture
def restore_copy(open_at, copy_db):
    def restore_copy(original, *, move=False, **settings):
        original.copy(copy_db, move=move)
        copy = open_at(copy_db, **settings)
        copy.resume("*")
        return copy

    return restore_copy


def send_through_inbox(ledger, db, notification):
    with closing(sqlite3.connect(db) if db.endswith(".db") else psycopg.connect(db)) as connection:
        ledger.send(notification, connection=connection)
        connection.commit()


def test_second_copy_of_open_work_is_flagged(original, restore_copy, db, provider):
    send_and_drain(original, make_mail("closed"))
    original.send(make_mail("open"))
    send_through_inbox(original, db, make_mail("inbox"))
    copy = restore_copy(original)
    original.work(drain=True)
    copy.send(make_mail("new"))
    copy.work(drain=True)
    assert sorted(provider.keys) == ["closed", "inbox", "inbox", "new", "open", "open"]
    assert {delivery.key for delivery in copy.list() if delivery.may_be_duplicated} == {"open", "inbox"}
    assert not any(delivery.may_be_duplicated for delivery in original.list())
    assert_ledger_consistent(copy)


def test_cancel_in_copy_reports_that_message_may_still_arrive(original, restore_copy, db):
    original.send_many([make_mail("open"), {"key": "chain", "body": "x", "fallback": True, **CHAIN}])
    send_through_inbox(original, db, make_mail("inbox"))
    copy = restore_copy(original)
    for id in ("open", "inbox", copy.deliveries("chain")[1].id):
        assert copy.cancel(id) == "may-still-arrive"
        assert copy.status(id).may_have_arrived


def test_at_most_once_delivery_is_dead_lettered_until_operator_retries_it(open_at, db, restore_copy, provider):
    original = open_at(db, retry=Retry(max_uncertain_resends=0))
    original.send(make_mail("a"))
    copy = restore_copy(original)
    copy.work(drain=True)
    assert (copy.status("a").status, copy.status("a").cause, provider.keys) == ("failed", "uncertain", [])
    copy.retry("a")
    copy.work(drain=True)
    assert (copy.status("a").may_be_duplicated, provider.keys) == (True, ["a"])
    assert_ledger_consistent(copy)


@pytest.mark.parametrize("is_inbox_drained", [False, True])
@pytest.mark.parametrize("is_marked_by_command", [False, True])
def test_work_that_is_not_yet_due_at_resume_is_unmarked(
    open_at, db, copy_db, provider, clock, is_marked_by_command, is_inbox_drained
):
    settings = {"retry": Retry(max_uncertain_resends=0)}
    original = open_at(db, **settings)
    now = datetime.fromtimestamp(clock(), UTC)
    for key, hour_count in (("past", 1), ("future", 3)):
        send_at = now + timedelta(hours=hour_count)
        original.send(make_mail(key, send_at=send_at))
        send_through_inbox(original, db, make_mail(f"{key}-inbox", send_at=send_at))
    if is_marked_by_command:
        original.mark_restored()
    else:
        original.copy(copy_db)
    copy = original if is_marked_by_command else open_at(copy_db, **settings)
    if is_inbox_drained:
        copy.work(drain=True)
    clock.advance("2h")
    copy.resume("*")
    copy.work(drain=True)
    advance_and_drain(copy, clock, "1h")
    assert sorted(provider.keys) == ["future", "future-inbox"]
    assert [copy.status(key).cause for key in ("past", "past-inbox")] == ["uncertain"] * 2
    assert not any(delivery.may_be_duplicated for delivery in copy.list())
    assert_ledger_consistent(copy)


def test_chain_that_is_not_yet_due_at_resume_falls_back(original, restore_copy, provider, clock):
    send_at = datetime.fromtimestamp(clock(), UTC) + timedelta(hours=1)
    original.send(key="a", body="x", fallback=True, send_at=send_at, **CHAIN)
    copy = restore_copy(original)
    assert "the original did not send it" in str(copy.history("a"))
    copy.pause("email")
    advance_and_drain(copy, clock, "2h")
    assert ([message.channel for message in provider.messages], copy.status("a").may_be_duplicated) == (["sms"], False)
    assert_ledger_consistent(copy)


def test_first_attempt_in_copy_uses_resend_budget(original, restore_copy, provider, clock):
    provider.script_outcomes("a", TRANSIENT_FAILURE, UNCERTAIN_TIMEOUT)
    original.send(make_mail("a"))
    copy = restore_copy(original)
    for _ in range(3):
        advance_and_drain(copy, clock, "1h")
    assert (copy.status("a").cause, provider.keys) == ("uncertain", ["a", "a"])


@pytest.mark.parametrize(("delay", "expected"), [("1h", False), ("25h", True)])
def test_resend_is_flagged_only_after_deduplication_window(original, restore_copy, clock, delay, expected):
    original.send(make_mail("a"))
    copy = restore_copy(original, deduplicates_for="24h")
    advance_and_drain(copy, clock, delay)
    assert (copy.status("a").status, copy.status("a").may_be_duplicated) == ("sent-to-provider", expected)


@pytest.mark.parametrize("if_uncertain", [False, True])
def test_restored_step_times_out_only_with_fallback_if_uncertain(original, restore_copy, provider, clock, if_uncertain):
    original.send(key="a", body="x", fallback=True, fallback_if_uncertain=if_uncertain, **CHAIN)
    copy = restore_copy(original)
    copy.pause("email")
    advance_and_drain(copy, clock, "2h")
    copy.resume("email")
    copy.work(drain=True)
    assert [message.channel for message in provider.messages] == ["sms" if if_uncertain else "email"]
    assert copy.status("a").may_be_duplicated
    assert_ledger_consistent(copy)


def test_receipt_for_message_that_original_sent_prevents_resend(original, restore_copy, provider):
    sent = original.send(make_mail("a"))
    copy = restore_copy(original)
    copy.receipt(id=sent.id, kind="delivered")
    copy.work(drain=True)
    assert (copy.status("a").status, provider.keys) == ("delivered", [])
    assert_ledger_consistent(copy)


def test_copy_of_copy_adds_no_second_mark(original, restore_copy, open_at, tmp_path):
    original.send(make_mail("a"))
    original.copy(tmp_path / "backup.db")
    copy = restore_copy(open_at(tmp_path / "backup.db"))
    assert [event.type for event in copy.events()].count("delivery-restored") == 1


def test_mark_restored_pauses_and_marks_ledger_once(open_at, copy_db, provider):
    ledger = open_at(copy_db)
    ledger.send(key="chain", body="x", fallback=True, **CHAIN)
    send_through_inbox(ledger, copy_db, make_mail("inbox"))
    assert (ledger.mark_restored(), ledger.mark_restored()) == ((2, 1), (0, 0))
    ledger.work(drain=True)
    assert provider.keys == []
    ledger.resume("*")
    ledger.work(drain=True)
    assert [ledger.status(key).may_be_duplicated for key in ("chain", "inbox")] == [True, True]


def test_move_flags_only_attempt_that_was_in_flight(original, restore_copy, db, provider, clock):
    original.send(make_mail("in-flight"))
    [claim] = original.claim("email")
    original.send(make_mail("open"))
    send_through_inbox(original, db, make_mail("inbox"))
    copy = restore_copy(original, move=True)
    original.report(claim, Outcome.accepted())
    advance_and_drain(original, clock, "5m")
    assert provider.keys == []
    copy.work(drain=True)
    flags = {delivery.key: delivery.may_be_duplicated for delivery in copy.list()}
    assert flags == {"in-flight": True, "open": False, "inbox": False}
    assert_ledger_consistent(copy)


def test_moved_ledger_refuses_commands_until_it_is_marked_as_restored(open_at, copy_db, db, provider):
    source, other_process = open_at(copy_db), open_at(copy_db)
    other_process.send(make_mail("a"))
    copied = source.copy(db, move=True)
    assert (copied.events, copied.root) == (source.verify().events, source.verify().root)
    for command, argument in [("send", make_mail("b")), ("cancel", "a"), ("retry", "a"), ("resume", "*")]:
        with pytest.raises(StoreError, match="was moved to another database"):
            getattr(other_process, command)(argument)
    source.mark_restored()
    source.resume("*")
    send_and_drain(other_process, make_mail("b"))
    assert [source.status(key).may_be_duplicated for key in "ab"] == [True, False]


WRITES = {
    "receipt": lambda ledger, id: ledger.receipt(id=id, kind="bounced"),
    "suppress": lambda ledger, _: ledger.suppress("b@example.com"),
    "unsuppress": lambda ledger, _: ledger.unsuppress("c@example.com"),
    "erase": lambda ledger, _: ledger.erase("c@example.com"),
    "pause": lambda ledger, _: ledger.pause("email"),
    "pause-all": lambda ledger, _: ledger.pause("*"),
    "create-key": lambda ledger, _: ledger.create_key("new", ["read"]),
    "revoke-key": lambda ledger, _: ledger.revoke_key("old"),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_moved_ledger_refuses_write_that_its_copy_would_miss(open_at, copy_db, db, write):
    source = open_at(copy_db)
    sent = source.send(make_mail("a"))
    source.suppress("c@example.com")
    source.create_key("old", ["read"])
    copied = source.copy(db, move=True)
    with pytest.raises(StoreError, match="was moved to another database"):
        write(source, sent.id)
    assert source.verify().events == copied.events


def test_moved_ledger_refuses_send_in_transaction_until_it_is_marked_as_restored(open_at, copy_db, db):
    source, other_process = open_at(copy_db), open_at(copy_db)
    source.copy(db, move=True)
    with pytest.raises(StoreError, match="was moved to another database"):
        send_through_inbox(other_process, copy_db, make_mail("refused"))
    source.mark_restored()
    send_through_inbox(other_process, copy_db, make_mail("accepted"))
    source.work(drain=True)
    assert [delivery.key for delivery in source.list()] == ["accepted"]


def test_doctor_counts_inbox_rows_that_arrived_after_move(open_at, copy_db, db):
    source = open_at(copy_db)
    send_through_inbox(source, copy_db, make_mail("copied"))
    source.copy(db, move=True)
    assert [finding.check for finding in source.doctor().findings] == ["moved"]
    row = json.dumps(make_mail("late"))
    get_store(source).database.execute_write("INSERT INTO sendbook_inbox (notification) VALUES ($1)", row)
    texts = {finding.check: finding.text for finding in source.doctor().findings}
    assert "will never be sent: 1." in texts["uncopied-rows"]


def test_second_move_of_one_source_is_marked_like_backup(original, restore_copy, tmp_path):
    original.send(make_mail("a"))
    original.copy(tmp_path / "first.db", move=True)
    assert restore_copy(original, move=True).status("a").may_have_arrived


@pytest.mark.parametrize("was_paused", [False, True])
def test_failed_move_leaves_source_as_it_was(original, copy_db, was_paused):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    original.send(make_mail("a"))
    if was_paused:
        original.pause("*")
    with pytest.raises(KeyboardInterrupt):
        original.copy(copy_db, move=True, progress=raise_interrupt)
    with pytest.raises(NotALedger):
        Ledger(copy_db, create=False)
    original.send(make_mail("b"))
    assert len(original.claim("email", 2)) == (0 if was_paused else 2)
    assert original.resume("*") == ("resumed" if was_paused else "not-paused")
