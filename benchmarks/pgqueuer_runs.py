"""The baseline: PgQueuer on asyncpg and uvloop, sending the same signed webhooks with the same HTTP client.

Each function takes the DSN of an empty database and excludes connecting and creating tables from its timing.
The tables are logged, which is PgQueuer's default, and commits are as durable as the server makes them.
"""

import asyncio
import base64
import gc
import hmac
import time
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from itertools import batched

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager
from pyreqwest.client import ClientBuilder

from benchmarks.workload import SIGNING_KEY, Timing, make_body, require_result
from sendbook.worker.interpreter import tune_interpreter

_ENTRYPOINT = "webhook"


@dataclass(frozen=True)
class Settings:
    """The defaults were the fastest for PgQueuer 1.6 on two cores, where batches of 500 to 2,500 performed alike."""

    enqueue_batch_size: int = 2000
    dequeue_batch_size: int = 500
    max_concurrent_tasks: int = 2000
    """At least `dequeue_batch_size`, or 0 for no limit."""
    http_connections: int | None = 32
    database_connections: int = 1
    tunes_interpreter: bool = True
    """Whether to apply Sendbook's interpreter settings, which account for about a fifth of the rate."""


BEST_SETTINGS = Settings()


def submit_and_deliver(dsn, url, count, settings=BEST_SETTINGS):
    """Enqueue `count` webhooks, and return their Timing once every success is committed. Use a new process."""
    gc.freeze()
    with tune_interpreter() if settings.tunes_interpreter else nullcontext():
        return uvloop.run(_submit_and_deliver(dsn, url, count, settings))


def measure_send_rate(dsn, count, caller_count=1):
    """Return jobs per second when each caller waits for its commit. Pools of more than 4 connections were slower."""
    return uvloop.run(_measure_send_rate(dsn, count, caller_count, min(caller_count, 4)))


def send_to_idle_worker(dsn, url, count, interval_seconds=0.02):
    """Return the start time of each enqueue, by webhook-id, for comparison with the sink's arrival times."""
    return uvloop.run(_send_to_idle_worker(dsn, url, count, interval_seconds))


async def _submit_and_deliver(dsn, url, count, settings):
    bodies = [make_body(number).encode() for number in range(count)]
    async with _open_queries(dsn, settings.database_connections) as queries, _build_http_client(settings) as client:
        await queries.install()
        started_at = time.perf_counter()
        for batch in batched(bodies, settings.enqueue_batch_size, strict=False):
            await queries.enqueue([_ENTRYPOINT] * len(batch), list(batch), [0] * len(batch))
        submitted_at = time.perf_counter()
        await _run_worker(queries, client, url, count, settings)
        delivered_at = time.perf_counter()
        await _require_successes(queries, count)
    return Timing(submitted_at - started_at, delivered_at - submitted_at)


async def _measure_send_rate(dsn, count, caller_count, connection_count):
    bodies = iter([make_body(number).encode() for number in range(count)])

    async def enqueue_all():
        for payload in bodies:
            await queries.enqueue(_ENTRYPOINT, payload)

    async with _open_queries(dsn, connection_count) as queries:
        await queries.install()
        started_at = time.perf_counter()
        await asyncio.gather(*(enqueue_all() for _ in range(caller_count)))
        return count / (time.perf_counter() - started_at)


async def _send_to_idle_worker(dsn, url, count, interval_seconds):
    send_times = {}
    async with (
        _open_queries(dsn, 1) as caller,
        _open_queries(dsn, 1) as queries,
        _build_http_client(BEST_SETTINGS) as client,
    ):
        await queries.install()
        worker = asyncio.create_task(_run_worker(queries, client, url, count, BEST_SETTINGS))
        await asyncio.sleep(1)  # Lets the worker verify its schema and start listening.
        for number in range(count):
            payload, send_time = make_body(number).encode(), time.monotonic()
            [job_id] = await caller.enqueue(_ENTRYPOINT, payload)
            send_times[_format_webhook_id(job_id)] = send_time
            await asyncio.sleep(interval_seconds)
        await worker
        await _require_successes(queries, count)
    return send_times


async def _run_worker(queries, client, url, count, settings):
    """Stop at the last response, and then flush the results. PgQueuer's drain mode would add idle polling time."""
    manager = QueueManager(queries)
    remaining_count = count

    @manager.entrypoint(_ENTRYPOINT)
    async def deliver_job(job):
        nonlocal remaining_count
        try:
            headers = build_signed_headers(_format_webhook_id(job.id), job.payload)
            await client.post(url).headers(headers).body_bytes(job.payload).build().send()
        finally:
            remaining_count -= 1
            if not remaining_count:
                manager.shutdown.set()

    # Disabling the aggregation of statistics reduces its work.
    await manager.run(
        batch_size=settings.dequeue_batch_size,
        max_concurrent_tasks=settings.max_concurrent_tasks,
        log_aggregation_interval=timedelta(0),
    )


def build_signed_headers(webhook_id, payload):
    """Return the headers that the Standard Webhooks specification requires."""
    timestamp = str(int(time.time()))
    signature = hmac.digest(SIGNING_KEY, f"{webhook_id}.{timestamp}.".encode() + payload, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": webhook_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": "v1," + base64.b64encode(signature).decode(),
    }


def _format_webhook_id(job_id):
    return f"{job_id:032x}"


def _build_http_client(settings):
    builder = ClientBuilder().no_proxy().follow_redirects(False).error_for_status().timeout(timedelta(seconds=120))
    return builder.max_connections(settings.http_connections).build()


@asynccontextmanager
async def _open_queries(dsn, connection_count):
    if connection_count == 1:
        connection = await asyncpg.connect(dsn)
        try:
            yield Queries(AsyncpgDriver(connection))
        finally:
            await connection.close()
    else:
        size = connection_count
        async with asyncpg.create_pool(dsn, min_size=size, max_size=size, reset=_skip_reset) as pool:
            yield Queries(AsyncpgPoolDriver(pool))


async def _skip_reset(connection):
    """Replace the default reset of asyncpg's pool, which costs a round trip on every release."""


async def _require_successes(queries, count):
    [row] = await queries.driver.fetch("SELECT count(DISTINCT job_id) FROM pgqueuer_log WHERE status = 'successful'")
    require_result(row["count"] == count, f"{count} successful jobs; got {row['count']}")
