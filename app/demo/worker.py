"""The ledger of the demo scenario, and its worker, which runs this module as a child process."""

import json
import os
import subprocess
import sys
from random import Random
from typing import override

from sendbook.channels.settings import Retry
from sendbook.channels.webhook import Webhook
from sendbook.client import Ledger
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind
from sendbook.testing.clock import FakeClock

CHANNEL = "alerts"
CRASH_EXIT_STATUS = 75
_MAX_DRAIN_COUNT = 20
_PROCESS_TIMEOUT_SECONDS = 60


class _CrashingWebhook(Webhook):
    """Exits the process after the sink accepts the message with `crash_key`, before the result is recorded."""

    crash_key: str | None

    @override
    async def send(self, message: Message) -> Outcome:
        outcome = await super().send(message)
        if message.key == self.crash_key and outcome.kind is OutcomeKind.ACCEPTED:
            os._exit(CRASH_EXIT_STATUS)
        return outcome


def make_clock(minute: int) -> FakeClock:
    """Return a clock that is set to `minute` minutes after the start of the scenario."""
    clock = FakeClock()
    clock.advance(f"{minute}m")
    return clock


def open_ledger(db: str, sink_url: str, clock: FakeClock, crash_key: str | None = None) -> Ledger:
    """Open a ledger whose random generator is seeded from `clock`, so every run has the same IDs, times and delays."""
    channel = _CrashingWebhook.model_validate({"url": sink_url, "retry": Retry(max_attempts=3), "crash_key": crash_key})
    return Ledger(db, channels={CHANNEL: channel}, clock=clock, random=Random(clock()))


def run_worker_process(db: str, sink_url: str, minute: int, crash_key: str | None = None) -> int:
    """Run a worker, starting at `minute`, until it crashes or nothing is pending. Return its exit status."""
    arguments_json = json.dumps({"db": db, "sink_url": sink_url, "minute": minute, "crash_key": crash_key})
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.run(command, input=arguments_json, text=True, timeout=_PROCESS_TIMEOUT_SECONDS).returncode


def _run_worker(db: str, sink_url: str, minute: int, crash_key: str | None) -> None:
    """Drain the ledger repeatedly, advancing the clock to the next retry in between."""
    clock = make_clock(minute)
    with open_ledger(db, sink_url, clock, crash_key) as ledger:
        for _ in range(_MAX_DRAIN_COUNT):
            ledger.work(drain=True)
            retry_times = [delivery.waiting_until for delivery in ledger.list() if delivery.waiting_until]
            if not retry_times:
                return
            clock.now = min(retry_times)


if __name__ == "__main__":
    _run_worker(**json.load(sys.stdin))
