"""Rate limits that all workers share. For each channel, the table holds the time of its next permit.

It also holds the limits of bulk retries and of probes, under names with a space, which no channel has.
"""

from sendbook.ledger.store.backends.base import Database

# Permits that a late worker may still use. No second then exceeds the limit by more than a tenth.
_BURST_US = 80_000
# A bulk retry keeps its rate for a sender that polls once a second. A longer gap is a hold, which earns no permits.
_MAX_PACE_LAG_US = 1_100_000
_COMPARE_AND_SET = """INSERT INTO sendbook_rates (channel, free_at_us) VALUES ($1, $2) ON CONFLICT (channel)
    DO UPDATE SET free_at_us = $2 WHERE sendbook_rates.free_at_us = $3 RETURNING 1"""


class RateLimiter:
    def __init__(self, database: Database) -> None:
        self._database = database

    def acquire_permits(self, channel: str, per_second: float, requested_count: int, now_ms: int) -> tuple[int, int]:
        """Return the number of sends that may start now, and the time in milliseconds of the next permit."""
        return self._acquire_permits(channel, max(1, round(1_000_000 / per_second)), requested_count, now_ms, _BURST_US)

    def acquire_probe_permits(self, channel: str, per_second: float, requested_count: int, now_ms: int) -> int:
        """Return the number of probes of the channel's destinations that may start now."""
        return self.acquire_permits(f"probes {channel}", per_second, requested_count, now_ms)[0]

    def acquire_paced_permits(self, pace: tuple[int, int], requested_count: int, now_ms: int) -> tuple[int, int]:
        """As `acquire_permits`, for the bulk retry whose ID and interval in microseconds are `pace`."""
        bulk_id, interval_us = pace
        return self._acquire_permits(f"retry {bulk_id}", interval_us, requested_count, now_ms, _MAX_PACE_LAG_US)

    def get_next_paced_permit_time(self, pace: tuple[int, int]) -> int:
        """Return the time in milliseconds of the bulk retry's next permit, or 0 if it has used none."""
        sql = "SELECT free_at_us / 1000 FROM sendbook_rates WHERE channel = $1"
        return next((time_ms for (time_ms,) in self._database.fetch_rows(sql, f"retry {pace[0]}")), 0)

    def delete_finished_paces(self, before_ms: int) -> None:
        condition = "FROM sendbook_rates WHERE substr(channel, 1, 6) = 'retry ' AND free_at_us < $1"
        if self._database.fetch_rows(f"SELECT 1 {condition} LIMIT 1", before_ms * 1000):
            self._database.execute_write(f"DELETE {condition}", before_ms * 1000)

    def _acquire_permits(
        self, name: str, interval_us: int, requested_count: int, now_ms: int, max_lag_us: int
    ) -> tuple[int, int]:
        """A caller that is late by up to `max_lag_us` gets all the permits that it has missed."""
        now_us = now_ms * 1000
        while True:
            rows = self._database.fetch_rows("SELECT free_at_us FROM sendbook_rates WHERE channel = $1", name)
            stored_us = rows[0][0] if rows else 0
            # A time this far ahead means that the clock stepped back or the limit was raised.
            is_stale = stored_us > now_us + interval_us + 1_000_000
            start_us = now_us if is_stale else stored_us if stored_us >= now_us - max_lag_us else now_us - _BURST_US
            if start_us > now_us:
                return 0, _round_up_to_ms(start_us)
            granted_count = min(requested_count, (now_us - start_us) // interval_us + 1)
            free_at_us = start_us + granted_count * interval_us
            if self._database.execute_write(_COMPARE_AND_SET, name, free_at_us, stored_us):
                return granted_count, _round_up_to_ms(free_at_us)

    def get_limited_channels(self, now_ms: int) -> dict[str, int]:
        """Return the time in milliseconds of the next permit, for each channel that has none left."""
        sql = "SELECT channel, free_at_us / 1000 FROM sendbook_rates WHERE free_at_us > $1"
        rows = self._database.fetch_rows(sql, now_ms * 1000 - _BURST_US // 2)
        return {name: free_at_ms for name, free_at_ms in rows if " " not in name}


def _round_up_to_ms(time_us: int) -> int:
    return -(-time_us // 1000)
