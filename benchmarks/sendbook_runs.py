"""The measurements of Sendbook, through its public API. Call each function in a new process."""

import asyncio
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

from benchmarks.workload import SECRET, UNUSED_URL, Timing, make_body, require_result
from sendbook import AsyncLedger, Ledger

CONCURRENCY = 256


def open_ledger(db, url, channels=("orders",), concurrency=CONCURRENCY, **settings):
    """Open a ledger whose `channels` post to `url`. Only `concurrency` and `settings` differ from the defaults."""
    webhook = {"type": "webhook", "url": url, "secret": SECRET, "concurrency": concurrency, **settings}
    ledger = Ledger(db, {"channels": dict.fromkeys(channels, webhook)})
    logging.disable(logging.WARNING)  # Injected failures would log alerts.
    return ledger


def iter_notifications(count, channel="orders", first_number=0):
    numbers = range(first_number, first_number + count)
    return ({"key": f"order-{number}", "channel": channel, "body": make_body(number)} for number in numbers)


def submit_and_deliver(db, url, count, *, first_number=0, other_channels=(), with_recipients=False):
    """Return the Timing of `count` webhooks, until all are acknowledged and the views are up to date."""
    notifications = list(iter_notifications(count, first_number=first_number))
    if with_recipients:
        notifications = [fields | {"to": f"{fields['key']}@example.com"} for fields in notifications]
    with open_ledger(db, url, ("orders", *other_channels)) as ledger:
        ledger.holds()  # Creates the view tables before timing starts, as is done for PgQueuer's tables.
        started_at = time.perf_counter()
        ledger.send_many(notifications)
        submitted_at = time.perf_counter()
        summary = ledger.work(drain=True)
        delivered_at = time.perf_counter()
    require_result(summary.outcomes == {"accepted": count}, f"{count} accepted attempts; got {summary.outcomes}")
    return Timing(submitted_at - started_at, delivered_at - submitted_at)


def measure_attempt_rate(db, url, count, channel_count=50, tenant_count=1000):
    """Return attempts per second, including submission. The retry delay is 1 ms, so that backoff is not measured."""
    channels, random = [f"channel-{index}" for index in range(channel_count)], Random(0)
    notifications = [
        fields | {"channel": random.choice(channels), "tenant": f"tenant-{random.randrange(tenant_count)}"}
        for fields in iter_notifications(count)
    ]
    with open_ledger(db, url, channels, 32, retry={"base": "1ms", "cap": "1ms"}) as ledger:
        ledger.holds()
        started_at, attempt_count, accepted_count = time.perf_counter(), 0, 0
        ledger.send_many(notifications)
        while accepted_count < count:
            summary = ledger.work(drain=True)
            require_result(summary.attempts > 0, f"more attempts after {accepted_count} of {count} were accepted")
            attempt_count += summary.attempts
            accepted_count += summary.outcomes["accepted"]
        return attempt_count / (time.perf_counter() - started_at)


def measure_send_rate(db, count, caller_count=1, use_threads=False):
    """Return sends per second when each caller waits for its commit. Callers are asyncio tasks unless `use_threads`."""
    notifications = iter(list(iter_notifications(count)))

    def send_all(_=None):
        for notification in notifications:
            ledger.send(notification)

    async def send_all_async(async_ledger):
        for notification in notifications:
            await async_ledger.send(notification)

    async def run_tasks():
        async_ledger = AsyncLedger(ledger)
        await asyncio.gather(*(send_all_async(async_ledger) for _ in range(caller_count)))

    with open_ledger(db, UNUSED_URL) as ledger, ThreadPoolExecutor(caller_count) as executor:
        started_at = time.perf_counter()
        if use_threads:
            list(executor.map(send_all, range(caller_count)))
        elif caller_count > 1:
            asyncio.run(run_tasks())
        else:
            send_all()
        return count / (time.perf_counter() - started_at)


def send_to_idle_worker(db, url, count, interval_seconds=0.02):
    """Return the start time of each send, by webhook-id. As for PgQueuer, caller and worker share only a process."""
    send_times, stop = {}, threading.Event()
    with open_ledger(db, url) as caller_ledger, open_ledger(db, url) as worker_ledger:
        worker = threading.Thread(target=worker_ledger.work, kwargs={"stop": stop})
        worker.start()
        time.sleep(1)
        for notification in iter_notifications(count):
            send_time = time.monotonic()
            send_times[caller_ledger.send(notification).id] = send_time
            time.sleep(interval_seconds)
        time.sleep(0.3)
        stop.set()
        worker.join()
    return send_times
