"""Consumers of the log miss no event: views, the documented examples, and the eventsourcing library's readers."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from uuid import UUID

import pytest
from eventsourcing.application import AggregateNotFoundError

from docs.examples.stock_projection import count_by_channel
from sendbook import Outcome
from sendbook.application import LedgerApplication
from sendbook.commands.send import prepare_commit
from sendbook.ledger.domain import events as ev
from sendbook.ledger.store.rows import LogRow
from sendbook.ledger.store.write_set import WriteSet
from tests.projections.samples import get_counts, send_emails
from tests.support.daily_outcomes import DailyOutcomes, Outcomes
from tests.support.internals import get_store, prepare_intent


@pytest.mark.parametrize("commits", [True, False])
def test_open_or_rolled_back_transaction_causes_no_missed_event(ledger, open_ledger, provider, commits):
    other_ledger = open_ledger(channels={"email": provider.make_channel()})
    send_emails(ledger, 1)
    get_counts(ledger)
    list(ledger.list())
    with ThreadPoolExecutor(2) as executor:
        with suppress(InterruptedError), get_store(ledger).database.transaction():
            intent = prepare_intent(ledger, {"key": "uncommitted", "channel": "email", "body": "x"})
            prepare_commit(get_store(ledger), [intent]).commit()
            blocked_send = executor.submit(send_emails, other_ledger, 1, "second")
            assert executor.submit(get_counts, ledger).result() == {"intent-recorded": 1}
            if not commits:
                raise InterruptedError
        blocked_send.result()
    assert get_counts(ledger) == {"intent-recorded": 2 + commits}
    assert [delivery.cursor for delivery in ledger.list()] == list(range(1, 3 + commits))


def test_history_loads_after_an_event_class_is_moved_or_its_fields_change(ledger, db, monkeypatch):
    delivery_id = send_emails(ledger, 1)[0].id
    ledger.work(drain=True)
    event_data = json.dumps({"v": 1, "actor": "a", "since_removed": 1}, separators=(",", ":")).encode()
    get_store(ledger).recorder.append_write_set(
        WriteSet(events=[LogRow(-1, 1, 0, 5, bytes.fromhex(delivery_id), "content-erased", event_data)])
    )
    monkeypatch.setitem(ev.EVENT_TYPES, "intent-recorded", ev.IntentRecorded)

    class ExtendedIntentRecorded(ev.IntentRecorded):
        type = "intent-recorded"
        added: int = 7

    ledger.rebuild()
    assert [line.type for line in ledger.history(delivery_id)][-2:] == ["acknowledged", "content-erased"]
    with closing(LedgerApplication({"SENDBOOK_DB": db})) as application:
        intent = application.repository.get(UUID(delivery_id)).intent
    assert (type(intent), intent.channel, intent.added) == (ExtendedIntentRecorded, "email", 7)


def test_custom_projection_example_counts_outcomes_by_day(ledger, provider, clock):
    provider.script_outcomes("k0", Outcome.content_rejected("554"))
    first_day = ledger.status(send_emails(ledger, 3)[0].id).recorded_at.date()
    ledger.work(drain=True)
    clock.advance("1d")
    second_day = ledger.status(send_emails(ledger, 1, "later")[0].id).recorded_at.date()
    ledger.work(drain=True)
    expected = {f"{first_day} email": Outcomes(2, 1), f"{second_day} email": Outcomes(1, 0)}
    assert dict(ledger.rows(DailyOutcomes)) == expected


def test_library_projection_example_processes_the_log_and_resumes(ledger, db, tmp_path):
    counts_db = str(tmp_path / "counts.db")
    assert count_by_channel(db, counts_db) == {}
    send_emails(ledger, 3)
    ledger.work(drain=True)
    assert count_by_channel(db, counts_db) == {"email": 3}
    send_emails(ledger, 2, "later")
    assert count_by_channel(db, counts_db) == {"email": 5}


def test_library_repository_and_notification_log_read_a_ledger(ledger, db):
    delivery_id = UUID(send_emails(ledger, 3)[0].id)
    ledger.work(drain=True)
    with closing(LedgerApplication({"SENDBOOK_DB": db})) as application:
        repository, log = application.repository, application.notification_log
        assert repository.get(delivery_id).status == "sent-to-provider"
        assert repository.get(delivery_id, version=1).status == "queued"
        with pytest.raises(AggregateNotFoundError):
            repository.get(UUID(int=1))
        section = log["1,10"]
        notifications = [(item.id, item.topic) for item in (*section.items, *log[section.next_id].items)]
        assert notifications == [(entry.position, entry.type) for entry in ledger.events()]
        assert len(log.select(1, 10, topics=["acknowledged"])) == 3
