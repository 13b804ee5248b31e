"""Other workloads: single sends, latency, failures, flow control, a slow sink and contention for the append lock."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

from benchmarks import pgqueuer_runs, sendbook_runs
from benchmarks.harness import BACKENDS, Databases, build_parser, measure_medians, print_header, print_row
from benchmarks.sink import Sink
from benchmarks.throughput import measure_rate
from benchmarks.workload import UNUSED_URL, require_result, run_in_subprocess
from sendbook.commands.dispatch import lease_allocator, start_attempts
from sendbook.commands.dispatch.circuit_breaker import UNLIMITED
from sendbook.projections.views.deliveries import DeliveriesView
from sendbook.projections.views.holds import HoldsView

SLOW_SINK_DELAY_SECONDS = 0.1
SLOW_SINK_CONCURRENCY = 256


def run_single_sends(databases, run_count, size_divisor):
    def measure_rates(count, caller_count, use_threads):
        rates = {
            "pgqueuer": databases.run_on_database("postgres", pgqueuer_runs.measure_send_rate, count, caller_count)
        }
        for backend in BACKENDS:
            arguments = count, caller_count, use_threads
            rates[backend] = databases.run_on_database(backend, sendbook_runs.measure_send_rate, *arguments)
        return rates | {"ratio": rates["postgres"] / rates["pgqueuer"]}

    print_header("Single sends, a second", "PgQueuer", *(f"Sendbook on {name}" for name in BACKENDS.values()), "Ratio")
    cases = [("1 caller", 2000, 1, False), ("32 tasks", 8000, 32, False), ("32 threads", 8000, 32, True)]
    for label, count, caller_count, use_threads in cases:
        medians = measure_medians(run_count, measure_rates, count // size_divisor, caller_count, use_threads)
        print_row(label, *(f"{medians[key]:,.0f}" for key in ("pgqueuer", *BACKENDS)), f"{medians['ratio']:.2f}x")


def run_latency(databases, run_count, size_divisor):
    systems = {"PgQueuer": ("postgres", pgqueuer_runs)}
    systems |= {f"Sendbook on {name}": (backend, sendbook_runs) for backend, name in BACKENDS.items()}

    def measure_percentiles(sink):
        results = {}
        for name, (backend, system) in systems.items():
            send_times = databases.run_on_database(backend, system.send_to_idle_worker, sink.url, 1000 // size_divisor)
            arrival_times = sink.collect_report().arrival_times
            latencies_ms = [(arrival_times[id] - send_time) * 1000 for id, send_time in send_times.items()]
            percentiles = statistics.quantiles(latencies_ms, n=100, method="inclusive")
            results[name, 50], results[name, 99] = percentiles[49], percentiles[98]
        return results

    print_header("From send to the sink, idle worker", "p50, ms", "p99, ms")
    with Sink(record_arrivals=True) as sink:
        medians = measure_medians(run_count, measure_percentiles, sink)
    for name in systems:
        print_row(name, f"{medians[name, 50]:.1f}", f"{medians[name, 99]:.1f}")


def run_failures(databases, run_count, size_divisor):
    count = 20_000 // size_divisor

    def measure_rates(backend):
        rate = databases.run_on_database(backend, sendbook_runs.measure_attempt_rate, failing_sink.url, count)
        baseline = measure_rate(databases, healthy_sink, backend, sendbook_runs.submit_and_deliver, count)
        return {"rate": rate, "baseline": baseline, "ratio": rate / baseline}

    print_header("10% failures, 50 channels, 1,000 tenants", "Attempts a second", "Clean rate", "Share")
    with Sink() as healthy_sink, Sink(failure_rate=0.1) as failing_sink:
        for backend, name in BACKENDS.items():
            medians = measure_medians(run_count, measure_rates, backend)
            print_row(name, f"{medians['rate']:,.0f}", f"{medians['baseline']:,.0f}", f"{medians['ratio']:.0%}")


@contextmanager
def disable_checks():
    """Patch the product to read no pauses or circuit breakers, and to maintain no statistics or alerts."""

    def get_attempt_limits(unit_of_work, channel, destinations):
        return dict.fromkeys(destinations, UNLIMITED)

    with ExitStack() as stack:
        for module in (lease_allocator, start_attempts):
            stack.enter_context(patch.object(module, "get_attempt_limits", get_attempt_limits))
            stack.enter_context(patch.object(module, "load_flow_control", lambda *_: None))
        stack.enter_context(patch.object(lease_allocator, "is_paused", lambda *_: False))
        stack.enter_context(patch("sendbook.client.create_built_in_views", lambda: [DeliveriesView(), HoldsView()]))
        stack.enter_context(patch("sendbook.worker.alerting.Alerting.run_once", lambda _: False))
        yield


def deliver_with_checks(db, url, count, checks):
    """`checks` is "none", "default", or "suppressions", which adds a recipient to check to each notification."""
    with disable_checks() if checks == "none" else nullcontext():
        return sendbook_runs.submit_and_deliver(db, url, count, with_recipients=checks == "suppressions")


def run_checks(databases, run_count, size_divisor):
    def measure_rates(backend):
        rates = {
            checks: measure_rate(databases, sink, backend, deliver_with_checks, 10_000 // size_divisor, checks=checks)
            for checks in ("none", "default", "suppressions")
        }
        return {"baseline": rates["none"]} | {checks: rate / rates["none"] for checks, rate in rates.items()}

    print_header("Flow control and statistics", "Without, a second", "With them", "And an address to check for each")
    with Sink() as sink:
        for backend, name in BACKENDS.items():
            medians = measure_medians(run_count, measure_rates, backend)
            print_row(
                name, f"{medians['baseline']:,.0f}", f"{medians['default']:.0%}", f"{medians['suppressions']:.0%}"
            )


def submit_notifications(db, url, count):
    with sendbook_runs.open_ledger(db, url) as ledger:
        ledger.send_many(sendbook_runs.iter_notifications(count))
        ledger.holds()


def drain_at(db, url, start_time):
    with sendbook_runs.open_ledger(db, url, concurrency=SLOW_SINK_CONCURRENCY) as ledger:
        time.sleep(max(0, start_time - time.monotonic()))
        ledger.work(drain=True)


def measure_slow_sink_rate(databases, sink, backend, worker_count, count):
    """Return the rate from the first arrival to the last response, which excludes process start-up and shutdown."""
    with databases.open_database(backend) as db, ThreadPoolExecutor(worker_count) as executor:
        run_in_subprocess(submit_notifications, db, sink.url, count)
        start_time = time.monotonic() + 0.5 * worker_count
        list(executor.map(lambda _: run_in_subprocess(drain_at, db, sink.url, start_time), range(worker_count)))
    report = sink.collect_report()
    require_result(report.request_count == report.distinct_ids == count, f"each of {count} messages once")
    arrival_times = report.arrival_times.values()
    return count / (max(arrival_times) + SLOW_SINK_DELAY_SECONDS - min(arrival_times))


def run_slow_sink(databases, run_count, size_divisor):
    cases = [("sqlite", 1), *(("postgres", worker_count) for worker_count in (1, 2, 4, 8))]
    count_per_worker = 50 * SLOW_SINK_CONCURRENCY // size_divisor

    def measure_rates(sink):
        return {
            (backend, workers): measure_slow_sink_rate(databases, sink, backend, workers, workers * count_per_worker)
            for backend, workers in cases
        }

    print_header("A sink that takes 100 ms, concurrency 256", "Workers", "A second", "Share of the limit")
    with Sink(delay_seconds=SLOW_SINK_DELAY_SECONDS, record_arrivals=True) as sink:
        medians = measure_medians(run_count, measure_rates, sink)
    for (backend, worker_count), rate in medians.items():
        max_rate = worker_count * SLOW_SINK_CONCURRENCY / SLOW_SINK_DELAY_SECONDS
        print_row(BACKENDS[backend], worker_count, f"{rate:,.0f}", f"{rate / max_rate:.0%}")


def send_individually(db, first_number, count, start_time):
    """From `start_time`, send `count` notifications in one commit each. Return the time at which the last ends."""
    with sendbook_runs.open_ledger(db, UNUSED_URL) as ledger:
        time.sleep(max(0, start_time - time.monotonic()))
        for notification in sendbook_runs.iter_notifications(count, first_number=first_number):
            ledger.send(notification)
    return time.monotonic()


def run_append_lock(databases, run_count, size_divisor):
    """Measure the commit rate while senders queue for the append lock, which is the lock's upper limit."""
    count, process_count = 2000 // size_divisor, 4

    def measure_commit_rate():
        with databases.open_database("postgres") as db, ThreadPoolExecutor(process_count) as executor:
            start_time = time.monotonic() + 2
            futures = [
                executor.submit(run_in_subprocess, send_individually, db, index * count, count, start_time)
                for index in range(process_count)
            ]
            return {"rate": process_count * count / (max(future.result() for future in futures) - start_time)}

    print_header(f"The append lock on PostgreSQL, {process_count} processes", "Commits a second")
    print_row("One notification a commit", f"{measure_medians(run_count, measure_commit_rate)['rate']:,.0f}")


PARTS = frozendict(
    single_sends=run_single_sends,
    latency=run_latency,
    failures=run_failures,
    checks=run_checks,
    slow_sink=run_slow_sink,
    append_lock=run_append_lock,
)


def main():
    options = build_parser(__doc__, PARTS).parse_args()
    with Databases() as databases:
        for part in options.only or PARTS:
            PARTS[part](databases, options.runs, 10 if options.quick else 1)


if __name__ == "__main__":
    main()
