"""The baseline of the replay benchmark: the eventsourcing library with its default settings."""

import time
from typing import override

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event
from eventsourcing.postgres import PostgresTrackingRecorder
from eventsourcing.projection import Projection, ProjectionRunner
from eventsourcing.sqlite import SQLiteTrackingRecorder

from sendbook.application import LedgerApplication

_PAGE_SIZE = 4000
_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS counts (id text PRIMARY KEY, events integer NOT NULL)"
_INCREMENT_COUNT = "INSERT INTO counts VALUES ({}, 1) ON CONFLICT (id) DO UPDATE SET events = counts.events + 1"


class Delivery(Aggregate):
    """The four events of a delivery that succeeds, with the fields that Sendbook stores for them."""

    def __init__(self, digest, channel, retry, expires_at, size, message_digest):
        pass

    @event("AttemptStarted")
    def start_attempt(self, attempt, scheduled_at):
        pass

    @event("SinkAccepted")
    def record_acceptance(self, attempt, took_ms):
        pass

    @event("Acknowledged")
    def acknowledge_delivery(self):
        pass


def _make_delivery():
    now_ms = time.time_ns() // 1_000_000
    delivery = Delivery("d" * 44, "orders", [26, 5000, 14_400_000, 3_600_000, 259_200_000, 1], now_ms, 469, "m" * 44)
    delivery.start_attempt(1, now_ms)
    delivery.record_acceptance(1, 12)
    delivery.acknowledge_delivery()
    return delivery


def store_events(settings, event_count):
    with Application(settings) as application:
        for _ in range(event_count // _PAGE_SIZE):
            application.save(*(_make_delivery() for _ in range(_PAGE_SIZE // 4)))


def measure_read_seconds(settings, event_count):
    """Return the seconds to read and decode `event_count` events in large pages, without applying or writing any."""
    with Application(settings) as application:
        stored_count = application.recorder.max_notification_id()
        started_at = time.perf_counter()
        for read_count in range(0, event_count, _PAGE_SIZE):
            for notification in application.recorder.select_notifications(read_count % stored_count + 1, _PAGE_SIZE):
                application.mapper.to_domain_event(notification)
        return time.perf_counter() - started_at


class _Counts:
    placeholder: str

    def create_table(self):
        super().create_table()
        with self.datastore.transaction(commit=True) as cursor:
            cursor.execute(_CREATE_TABLE)

    def increment_count(self, id, tracking):
        with self.datastore.transaction(commit=True) as cursor:
            self._insert_tracking(cursor, tracking)
            cursor.execute(_INCREMENT_COUNT.format(self.placeholder), (id,))


class SqliteCounts(_Counts, SQLiteTrackingRecorder):
    placeholder = "?"


class PostgresCounts(_Counts, PostgresTrackingRecorder):
    placeholder = "%s"


class EventCountProjection(Projection):
    @override
    def process_event(self, recorded, tracking):
        self.view.increment_count(recorded.originator_id.hex, tracking)


def measure_runner_rate(db, settings, sample_size):
    """Return events per second. It reads the ledger's log, because the library's SQLite store has no subscriptions."""
    with ProjectionRunner(
        application_class=LedgerApplication,
        projection_class=EventCountProjection,
        view_class=SqliteCounts if "SQLITE_DBNAME" in settings else PostgresCounts,
        env={**settings, "SENDBOOK_DB": db},
    ) as runner:
        runner.wait(1, timeout=60)
        first_position, started_at = runner.view.max_tracking_id(runner.app_name), time.perf_counter()
        runner.wait(first_position + sample_size, timeout=600)
        processed_count = runner.view.max_tracking_id(runner.app_name) - first_position
        return processed_count / (time.perf_counter() - started_at)
