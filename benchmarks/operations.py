"""The latency of receipts, bulk retry, `stats` and `doctor`, on a small ledger and on a large one.

Each ledger spans a day, 5 channels and 20 tenants. Half of its deliveries were sent, a quarter failed, and a quarter
are queued.
"""

import statistics
from functools import partial

from benchmarks.harness import BACKENDS, Databases, build_parser, measure_seconds, print_header, print_row
from benchmarks.workload import require_result
from sendbook import Channel, Ledger, Outcome
from sendbook.testing import FakeClock

CHANNELS = tuple(f"channel-{number}" for number in range(5))
TENANT_COUNT = 20
HOUR_COUNT = 20
SMALL_SIZE = 1000


def make_notification(number):
    channel, tenant = CHANNELS[number // TENANT_COUNT % len(CHANNELS)], f"tenant-{number % TENANT_COUNT}"
    return {"key": str(number), "to": f"{number}@example.com", "body": "Hello", "channel": channel, "tenant": tenant}


def populate_ledger(ledger, clock, size):
    """Record `size` deliveries, and return the IDs of the accepted ones. A provider ID is "p" and the delivery ID."""
    accepted_ids, attempted_count = [], size * 3 // 4
    for hour in range(HOUR_COUNT):
        clock.advance("1h")
        numbers = range(attempted_count * hour // HOUR_COUNT, attempted_count * (hour + 1) // HOUR_COUNT)
        ledger.send_many(map(make_notification, numbers))
        for channel in CHANNELS:
            while claims := ledger.claim(channel, 1000):
                outcomes = {claim: Outcome.content_rejected("spam") for claim in claims}
                for claim in claims:
                    if int(claim.message.key) % 3:
                        outcomes[claim] = Outcome.accepted(f"p{claim.message.id}")
                        accepted_ids.append(claim.message.id)
                ledger.report_many(outcomes.items())
    ledger.send_many(map(make_notification, range(attempted_count, size)))
    require_result(ledger.stats().total.recorded == size, f"{size} recorded deliveries")
    return accepted_ids


def measure_median_ms(functions):
    return statistics.median(map(measure_seconds, functions)) * 1000


def measure_operations(db, size):
    """Return the milliseconds of each operation, by its label."""
    clock = FakeClock()
    with Ledger(db, channels=dict.fromkeys(CHANNELS, Channel(concurrency=1000)), clock=clock) as ledger:
        ids = populate_ledger(ledger, clock, size)

        def measure_bulk_ms(count, function, *arguments):
            """Return the milliseconds for each 1,000 of `count` items, including the update of the views."""
            return (measure_seconds(function, *arguments) + measure_seconds(ledger.holds)) / count * 1e6

        single_receipts = (partial(ledger.receipt, id=id, kind="accepted") for id in ids[:: len(ids) // 50])
        by_id = [{"id": id, "kind": "delivered"} for id in ids[::2]]
        by_provider_id = [{"provider_id": f"p{id}", "kind": "delivered"} for id in ids[1::2]]
        durations_ms = {
            "`stats` for a day": measure_median_ms([ledger.stats] * 9),
            "`stats` for one tenant": measure_median_ms([partial(ledger.stats, tenant="tenant-1")] * 9),
            "`doctor`": measure_median_ms([ledger.doctor] * 9),
            "One receipt": measure_median_ms(single_receipts),
        }
        for label, receipts in (("our ID", by_id), ("provider ID", by_provider_id)):
            duration_ms = measure_bulk_ms(len(receipts), ledger.receipts, receipts)
            durations_ms[f"Receipts by {label}, for each 1,000"] = duration_ms
        durations_ms["Bulk retry, for each 1,000"] = measure_bulk_ms(size // 4, ledger.retry_all)
        statuses = ledger.stats().total.statuses
        require_result(statuses["delivered"] == statuses["queued"] == size // 2, f"{size // 2} delivered and queued")
        return durations_ms


def main():
    large_size = 10_000 if build_parser(__doc__, has_runs=False).parse_args().quick else 200_000
    print_header("Work", "Database", f"{SMALL_SIZE:,} deliveries", f"{large_size:,} deliveries", "Ratio")
    with Databases() as databases:
        for backend, name in BACKENDS.items():
            small_results = databases.run_on_database(backend, measure_operations, SMALL_SIZE)
            large_results = databases.run_on_database(backend, measure_operations, large_size)
            for label, small_ms in small_results.items():
                large_ms = large_results[label]
                print_row(label, name, f"{small_ms:.1f} ms", f"{large_ms:.1f} ms", f"{large_ms / small_ms:.2f}x")


if __name__ == "__main__":
    main()
