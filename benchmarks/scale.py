"""The effect of size: a long log, a large backlog, large messages, and the disk space for each delivery."""

import os
import sqlite3
import threading
import time
from contextlib import closing

import psycopg

from benchmarks import sendbook_runs
from benchmarks.harness import (
    BACKENDS,
    Databases,
    build_parser,
    get_peak_rss_mb,
    measure_medians,
    print_header,
    print_row,
)
from benchmarks.sink import Sink
from benchmarks.workload import BODY_BYTES, require_result, run_in_subprocess
from sendbook import Outcome

SAMPLE_SIZE = 20_000
MAX_MESSAGE_BYTES = 25 * 1024 * 1024


def populate_ledger(db, url, channel, count, *, deliver):
    """Record `count` deliveries. Complete them through `claim` and `report` if `deliver`, or else pause `channel`."""
    with sendbook_runs.open_ledger(db, url, [channel]) as ledger:
        if not deliver:
            ledger.pause(channel)
        for offset in range(0, count, 50_000):
            ledger.send_many(sendbook_runs.iter_notifications(min(50_000, count - offset), channel, 10**8 + offset))
            while deliver and (claims := ledger.claim(channel, 1000)):
                ledger.report_many((claim, Outcome.accepted()) for claim in claims)
                ledger.holds()  # Updates the views, as a worker would.
        ledger.work(drain=True)


def measure_lookup_ms(db, url):
    numbers = range(0, SAMPLE_SIZE, 40)
    with sendbook_runs.open_ledger(db, url) as ledger:
        started_at = time.perf_counter()
        for number in numbers:
            ledger.status(f"order-{number}")
            ledger.history(f"order-{number}")
        return (time.perf_counter() - started_at) / len(numbers) * 1000


def compare_with_empty_ledger(databases, sink, backend, db, run_count, other_channels=()):
    """Return the total rate, the delivery rate and the lookup time on `db`, as ratios to those on an empty ledger."""

    def measure_sample(sample_db, first_number):
        options = {"first_number": first_number, "other_channels": other_channels}
        return run_in_subprocess(sendbook_runs.submit_and_deliver, sample_db, sink.url, SAMPLE_SIZE, **options)

    def measure_ratios(first_numbers):
        with databases.open_database(backend) as empty_db:
            timing, baseline = measure_sample(db, next(first_numbers)), measure_sample(empty_db, 0)
            lookup_ms = run_in_subprocess(measure_lookup_ms, db, sink.url)
            baseline_lookup_ms = run_in_subprocess(measure_lookup_ms, empty_db, sink.url)
        return {
            "total_rate": baseline.total_seconds / timing.total_seconds,
            "delivery_rate": baseline.deliver_seconds / timing.deliver_seconds,
            "lookup_time": lookup_ms / baseline_lookup_ms,
        }

    return measure_medians(run_count, measure_ratios, iter(range(0, run_count * SAMPLE_SIZE, SAMPLE_SIZE)))


def measure_disk_bytes(backend, db):
    if backend == "sqlite":
        with closing(sqlite3.connect(db)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return os.path.getsize(db)
    with psycopg.connect(db) as connection:
        [(total_bytes,)] = connection.execute("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")
        return int(total_bytes)


def run_long_log(databases, sink, run_count, size_divisor):
    print_header(
        "A long log", "Events", "Rate, of an empty ledger's", "Lookup time", "Bytes a delivery beyond its body"
    )
    count = 2_500_000 // size_divisor
    for backend, name in BACKENDS.items():
        with databases.open_database(backend) as db:
            run_in_subprocess(populate_ledger, db, sink.url, "orders", count, deliver=True)
            overhead_bytes = measure_disk_bytes(backend, db) / count - BODY_BYTES
            ratios = compare_with_empty_ledger(databases, sink, backend, db, run_count)
        cells = f"{ratios['total_rate']:.0%}", f"{ratios['lookup_time']:.2f}x", f"{overhead_bytes:,.0f}"
        print_row(name, f"{4 * count:,}", *cells)


def sample_peak_rss(db, url, seconds):
    """Run a worker for `seconds`. Return its attempt count, and its peak RSS in MB at 25%, 50% and 100% of the run."""
    stop, peaks_mb = threading.Event(), []
    with sendbook_runs.open_ledger(db, url, ["backlog"], 64) as ledger:
        ledger.resume("backlog")
        for fraction in (0.25, 0.5):
            threading.Timer(seconds * fraction, lambda: peaks_mb.append(get_peak_rss_mb())).start()
        threading.Timer(seconds, stop.set).start()
        return ledger.work(stop=stop).attempts, [*peaks_mb, get_peak_rss_mb()]


def run_backlog(databases, sink, run_count, size_divisor):
    print_header(
        "A large backlog", "Held", "Another channel's rate", "Without submitting", "Attempts on it", "Peaks, MB"
    )
    count, seconds = 1_000_000 // size_divisor, max(2, 160 / size_divisor)
    for backend, name in BACKENDS.items():
        with databases.open_database(backend) as db, Sink(failure_rate=0.1) as failing_sink:
            run_in_subprocess(populate_ledger, db, sink.url, "backlog", count, deliver=False)
            ratios = compare_with_empty_ledger(databases, sink, backend, db, run_count, other_channels=["backlog"])
            attempt_count, peaks_mb = run_in_subprocess(sample_peak_rss, db, failing_sink.url, seconds)
        cells = f"{count:,}", f"{ratios['total_rate']:.0%}", f"{ratios['delivery_rate']:.0%}", f"{attempt_count:,}"
        print_row(name, *cells, ", ".join(f"{peak_mb:.0f}" for peak_mb in peaks_mb))


def submit_large_messages(db, url, count):
    with sendbook_runs.open_ledger(db, url) as ledger:
        ledger.send_many(
            {"key": str(n), "channel": "orders", "body": os.urandom(MAX_MESSAGE_BYTES // 2).hex()} for n in range(count)
        )


def measure_drain_rss_mb(db, url):
    with sendbook_runs.open_ledger(db, url, concurrency=64) as ledger:
        require_result(ledger.work(drain=True).attempts > 0, "at least one attempt")
    return get_peak_rss_mb()


def run_large_messages(databases, sink, run_count, size_divisor):
    print_header("Messages of 25 MiB", "Count", "Peak of the worker, MB")
    for backend, name in BACKENDS.items():
        for count in (8, 24):
            with databases.open_database(backend) as db:
                run_in_subprocess(submit_large_messages, db, sink.url, count)
                print_row(name, count, f"{run_in_subprocess(measure_drain_rss_mb, db, sink.url):.0f}")


PARTS = frozendict(long_log=run_long_log, backlog=run_backlog, large_messages=run_large_messages)


def main():
    options = build_parser(__doc__, PARTS).parse_args()
    with Databases() as databases, Sink() as sink:
        for part in options.only or PARTS:
            PARTS[part](databases, sink, options.runs, 100 if options.quick else 1)


if __name__ == "__main__":
    main()
