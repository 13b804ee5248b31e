"""Replay speed against the stock eventsourcing library: python -m benchmarks.replay [--quick]

Both runners maintain a row with the event count of each delivery, on the same backend as the log. The stock runner
commits every event, so it is timed on a sample. Stock reading is timed on the library's own store and mapper. It reads
one stored sample repeatedly, which keeps its caches warm.
"""

import time
from dataclasses import dataclass
from itertools import batched, pairwise
from typing import override
from urllib.parse import urlsplit

from benchmarks.harness import BACKENDS, Databases, build_parser, get_peak_rss_mb, print_header, print_row
from benchmarks.workload import make_body, require_result, run_in_subprocess
from sendbook import Ledger, Outcome, Projection

# Lazy, so that its imports do not count toward the memory of the processes that measure Sendbook.
lazy from benchmarks import stock_replay

EVENTS_PER_DELIVERY = 4
MIN_SPEEDUP = 10
MAX_SLOWDOWN = 1.5
MAX_RSS_MB = 300


@dataclass
class Count:
    events: int = 0


class EventCountProjection(Projection[Count]):
    name = "events_of_delivery"
    row = Count

    @override
    def key(self, recorded):
        return recorded.id

    @override
    def apply(self, row, recorded):
        row.events += 1


def extend_log(db, stored_count, event_count):
    """Record and complete deliveries until the log, which has `stored_count` events, has `event_count`."""
    all_numbers = range(stored_count // EVENTS_PER_DELIVERY, event_count // EVENTS_PER_DELIVERY)
    with Ledger(db, channels={"orders": lambda message: None}) as ledger:
        for numbers in batched(all_numbers, 1000, strict=False):
            ledger.send_many({"key": f"{n}", "channel": "orders", "to": f"c{n}", "body": make_body(n)} for n in numbers)
            ledger.report_many((claim, Outcome.accepted()) for claim in ledger.claim("orders", 1000))


def measure_rebuild(db, event_count, projection=None):
    """Return the events per second and the peak RSS in MB for rebuilding `projection`, or else the built-in views."""
    with Ledger(db) as ledger:
        if projection:
            ledger.register(projection)
        started_at = time.perf_counter()
        report = ledger.rebuild(projection and projection.name)
        seconds = time.perf_counter() - started_at
        require_result(report.events == event_count, f"{event_count} replayed events; got {report.events}")
        if projection:
            total = sum(row.events for _, row in ledger.rows(projection))
            require_result(total == event_count, f"{event_count} events in the projection; got {total}")
    return event_count / seconds, get_peak_rss_mb()


def build_stock_settings(db):
    if not db.startswith("postgresql://"):
        return {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": db}
    url = urlsplit(db)
    return {
        "PERSISTENCE_MODULE": "eventsourcing.postgres",
        "POSTGRES_DBNAME": url.path[1:],
        "POSTGRES_HOST": url.hostname,
        "POSTGRES_PORT": str(url.port or 5432),
        "POSTGRES_USER": url.username,
        "POSTGRES_PASSWORD": url.password or "unused",
    }


def print_comparison(labels, rate, stock_rate, ratio, is_fast_enough, rss_mb):
    target = "met" if is_fast_enough and rss_mb < MAX_RSS_MB else "missed"
    print_row(*labels, f"{rate:,.0f}", f"{stock_rate:,.0f}", ratio, f"{rss_mb:.0f}", target)


def compare_replays(backend_name, db, stock_db, event_counts, sample_size):
    settings, runner_rate = build_stock_settings(stock_db), None
    run_in_subprocess(stock_replay.store_events, settings, event_counts[0])
    for stored_count, event_count in pairwise((0, *event_counts)):
        run_in_subprocess(extend_log, db, stored_count, event_count)
        runner_rate = runner_rate or run_in_subprocess(stock_replay.measure_runner_rate, db, settings, sample_size)
        read_rate = event_count / run_in_subprocess(stock_replay.measure_read_seconds, settings, event_count)
        rebuild_rate, rebuild_rss_mb = run_in_subprocess(measure_rebuild, db, event_count)
        replay_rate, replay_rss_mb = run_in_subprocess(measure_rebuild, db, event_count, EventCountProjection)
        speedup, slowdown = replay_rate / runner_rate, read_rate / rebuild_rate

        labels, ratio = (backend_name, f"{event_count:,}", "own projection"), f"{speedup:.0f}x the runner's rate"
        print_comparison(labels, replay_rate, runner_rate, ratio, speedup >= MIN_SPEEDUP, replay_rss_mb)
        labels, ratio = (backend_name, f"{event_count:,}", "full rebuild"), f"{slowdown:.2f}x the time to read"
        print_comparison(labels, rebuild_rate, read_rate, ratio, slowdown <= MAX_SLOWDOWN, rebuild_rss_mb)


def main():
    options = build_parser(__doc__, has_runs=False).parse_args()
    event_counts, sample_size = ([20_000], 1000) if options.quick else ([100_000, 1_000_000], 4000)
    print_header("Database", "Events", "Job", "Events/s", "Stock events/s", "Ratio", "Peak MB", "Target")
    with Databases() as databases:
        for backend, name in BACKENDS.items():
            with databases.open_database(backend) as db, databases.open_database(backend) as stock_db:
                compare_replays(name, db, stock_db, event_counts, sample_size)


if __name__ == "__main__":
    main()
