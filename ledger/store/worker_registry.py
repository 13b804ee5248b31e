"""The live workers, and the channels that each one serves."""

from sendbook.ledger.store.backends.base import Database

# How long a stopped worker's row is kept.
WORKER_RETENTION_MS = 3_600_000


class WorkerRegistry:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record_heartbeat(self, id: int, channels: list[str], now_ms: int, expires_at_ms: int) -> None:
        database = self._database
        upsert = """INSERT INTO sendbook_workers (id, expires_at_ms, channels) VALUES ($1, $2, $3)
            ON CONFLICT (id) DO UPDATE SET expires_at_ms = $2, channels = $3"""
        with database.group_statements():
            database.execute_write(
                "DELETE FROM sendbook_workers WHERE expires_at_ms < $1", now_ms - WORKER_RETENTION_MS
            )
            database.execute_write(upsert, id, expires_at_ms, " ".join(channels))

    def deregister_worker(self, id: int) -> None:
        sql = "UPDATE sendbook_workers SET expires_at_ms = $2 WHERE id = $1"
        self._database.execute_write(sql, id, self._database.get_time_ms() - 1)

    def list_channels_served_since(self, time_ms: int) -> set[str]:
        return {*channels for channels in self.list_live_workers(time_ms).values()}

    def list_live_workers(self, time_ms: int) -> dict[int, list[str]]:
        """Return the channels of each worker whose heartbeat lasts beyond `time_ms`, by its ID."""
        rows = self._database.fetch_rows("SELECT id, channels FROM sendbook_workers WHERE expires_at_ms > $1", time_ms)
        return {id: channels.split() for id, channels in rows}
