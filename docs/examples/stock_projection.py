"""Project a ledger into a separate database, using only the eventsourcing library's classes.

python stock_projection.py sendbook.db counts.db
"""

import sys

from eventsourcing.dispatch import singledispatchmethod
from eventsourcing.persistence import Tracking
from eventsourcing.projection import Projection, ProjectionRunner
from eventsourcing.sqlite import SQLiteDatastore, SQLiteTrackingRecorder

from sendbook.application import LedgerApplication, RecordedEvent
from sendbook.events import IntentRecorded


class ChannelCounts(SQLiteTrackingRecorder):
    def __init__(self, datastore: SQLiteDatastore) -> None:
        super().__init__(datastore)
        self.create_table_statements.append("CREATE TABLE IF NOT EXISTS counts (channel TEXT PRIMARY KEY, n INTEGER)")

    def increment_count(self, channel: str, tracking: Tracking) -> None:
        with self.datastore.transaction(commit=True) as cursor:
            self._insert_tracking(cursor, tracking)
            cursor.execute("INSERT INTO counts VALUES (?, 1) ON CONFLICT DO UPDATE SET n = n + 1", (channel,))

    def get_counts(self) -> dict[str, int]:
        with self.datastore.transaction(commit=False) as cursor:
            cursor.execute("SELECT channel, n FROM counts ORDER BY channel")
            return {row["channel"]: row["n"] for row in cursor.fetchall()}


class CountByChannel(Projection[ChannelCounts]):
    @singledispatchmethod
    def process_event(self, recorded: RecordedEvent, tracking: Tracking) -> None:
        if isinstance(recorded.event, IntentRecorded):
            self.view.increment_count(recorded.event.channel, tracking)
        else:
            self.view.insert_tracking(tracking)


def count_by_channel(ledger: str, counts: str) -> dict[str, int]:
    """Process the events since the last run, and return the number of deliveries by channel."""
    with ProjectionRunner(
        application_class=LedgerApplication,
        projection_class=CountByChannel,
        view_class=ChannelCounts,
        env={"SENDBOOK_DB": ledger, "PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": counts},
    ) as runner:
        runner.wait(runner.app.recorder.max_notification_id(), timeout=600)
        return runner.view.get_counts()


if __name__ == "__main__":
    print(count_by_channel(*sys.argv[1:]))
