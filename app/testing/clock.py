"""A clock that tests advance explicitly."""

from datetime import UTC, datetime, timedelta

from sendbook.ledger.domain.times import parse_duration


class FakeClock:
    """A clock for `Ledger(clock=...)`. It drives retries, expiry, leases and rate limits, but not send timeouts."""

    def __init__(self, start: datetime = datetime(2027, 1, 1, 9, tzinfo=UTC)) -> None:
        self.now = start.astimezone(UTC)

    def __call__(self) -> float:
        return self.now.timestamp()

    def advance(self, by: timedelta | str) -> None:
        """Add the duration `by`, such as "30s", to `now`."""
        self.now += parse_duration(by)
