"""The eventsourcing library's contract tests, run on the recorders that a Ledger writes and reads through."""

from uuid import UUID, uuid4

import pytest
from eventsourcing.application import Application
from eventsourcing.persistence import IntegrityError, StoredEvent
from eventsourcing.tests import persistence as library

from sendbook import InvalidInput
from sendbook.application import LedgerApplication
from sendbook.ledger.store.recorder import LogRecorder
from sendbook.ledger.store.tracking_recorder import ViewTracking, ViewTrackingRecorder
from sendbook.ledger.store.write_set import WriteSet
from tests.support.internals import get_store
from tests.support.waiting import run_concurrently

CONTRACT_TESTS = [
    (library.ApplicationRecorderTestCase, "test_insert_select"),
    (library.ApplicationRecorderTestCase, "test_concurrent_no_conflicts"),
    (library.ApplicationRecorderTestCase, "test_concurrent_throughput"),
    (library.ApplicationRecorderTestCase, "test_performance"),
    (library.ApplicationRecorderTestCase, "optional_test_insert_subscribe"),
    (library.NonInterleavingNotificationIDsBaseCase, "test"),
    (library.TrackingRecorderTestCase, "test_insert_tracking"),
    (library.TrackingRecorderTestCase, "test_wait"),
]


@pytest.mark.parametrize(("case", "name"), CONTRACT_TESTS)
def test_recorders_pass_the_library_contract(store, case, name):
    is_tracking_case = case is library.TrackingRecorderTestCase
    recorder = ViewTrackingRecorder(store.database) if is_tracking_case else store.application.recorder

    # A unittest class cannot take a parametrized fixture, so its method is called directly.
    class RecorderTestCase(case):
        def create_recorder(self):
            return recorder

    getattr(RecorderTestCase(name), name)()


def test_send_delivery_and_views_go_through_the_library_interfaces(ledger, monkeypatch):
    calls = []

    def record_calls(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or method(*args, **kwargs))

    record_calls(Application, "save")
    record_calls(LogRecorder, "insert_events")
    record_calls(LogRecorder, "select_notifications")
    record_calls(ViewTrackingRecorder, "insert_tracking")

    ledger.send(key="k", channel="email", body="hello")
    assert calls == ["save", "insert_events"]
    calls.clear()
    assert [delivery.key for delivery in ledger.list()] == ["k"]
    assert set(calls) == {"select_notifications", "insert_tracking"}
    calls.clear()
    assert len(ledger.claim("email")) == 1
    assert calls == ["save", "insert_events"]


def test_exactly_one_concurrent_writer_of_a_version_succeeds(store):
    stream_id = uuid4()

    def insert_event(version, writer_index):
        try:
            return store.recorder.insert_events([StoredEvent(stream_id, version, "topic", bytes([writer_index]))])
        except IntegrityError:
            return None

    for version in (1, 2):
        results = run_concurrently(6, lambda index, version=version: insert_event(version, index))
        assert [positions for positions in results if positions] == [[version]]


def test_save_raises_integrity_error_for_a_stale_write_set(ledger):
    sent = ledger.send(key="k", channel="email", body="hello")
    with pytest.raises(IntegrityError):
        get_store(ledger).application.save(write_set=WriteSet(expected_absent=[bytes.fromhex(sent.id)]))


@pytest.mark.parametrize(("previous_position", "view_version"), [(4, 1), (5, 2)])
def test_view_advances_only_from_its_position_and_version(store, previous_position, view_version):
    store.database.execute_write("INSERT INTO sendbook_views (name, position, view_version) VALUES ('view', 5, 1)")
    recorder = ViewTrackingRecorder(store.database)
    with pytest.raises(IntegrityError):
        recorder.insert_tracking(ViewTracking("view", 9, previous_position, view_version))
    assert recorder.max_tracking_id("view") == 5
    recorder.insert_tracking(ViewTracking("view", 9, 5, 1))
    assert recorder.max_tracking_id("view") == 9


def test_ledger_application_reads_events_and_aggregates(db, ledger, monkeypatch):
    monkeypatch.setenv("PERSISTENCE_MODULE", "meant.for.another.application")
    sent = ledger.send(key="k", channel="email", body="hello")
    ledger.work(drain=True)

    with LedgerApplication(env={"SENDBOOK_DB": db}) as application:
        topics = [entry.topic for entry in application.notification_log.select(start=1, limit=10)]
        events = list(application.events.get(UUID(sent.id)))
        delivery = application.repository.get(UUID(sent.id))
    assert topics == ["intent-recorded", "attempt-started", "sink-accepted", "acknowledged"]
    assert [recorded.event.type for recorded in events] == topics
    assert (delivery.status, delivery.version) == ("sent-to-provider", 4)


def test_ledger_application_refuses_every_write(db, ledger):
    sent = ledger.send(key="k", channel="email", body="hello")
    with LedgerApplication(env={"SENDBOOK_DB": db}) as application:
        [recorded] = application.events.get(UUID(sent.id))
        recorded.originator_version += 1
        writes = (
            lambda: application.save(recorded),
            lambda: application.events.put([recorded]),
            lambda: application.recorder.insert_events([StoredEvent(uuid4(), 1, "topic", b"{}")]),
            lambda: application.recorder.append_write_set(WriteSet(schedule_deletes=[1])),
        )
        for write in writes:
            with pytest.raises(InvalidInput, match="read-only"):
                write()
    assert len(list(ledger.events())) == 1
    assert ledger.verify().ok
