"""Throughput from submission to delivery, with the views up to date, against PgQueuer with the same HTTP client."""

from benchmarks import pgqueuer_runs, sendbook_runs
from benchmarks.harness import BACKENDS, Databases, build_parser, measure_medians, print_header, print_row
from benchmarks.sink import Sink
from benchmarks.workload import require_result

SIZES = frozendict(small=20_000, large=200_000)


def measure_rate(databases, sink, backend, submit_and_deliver, count, **settings):
    """Return the deliveries per second of `submit_and_deliver`, after checking that `sink` received them all."""
    timing = databases.run_on_database(backend, submit_and_deliver, sink.url, count, **settings)
    require_result(sink.collect_report().distinct_ids == count, f"{count} distinct messages at the sink")
    return count / timing.total_seconds


def compare_rates(databases, sink, count):
    results = {"pgqueuer": measure_rate(databases, sink, "postgres", pgqueuer_runs.submit_and_deliver, count)}
    for backend in BACKENDS:
        results[backend] = measure_rate(databases, sink, backend, sendbook_runs.submit_and_deliver, count)
        results[backend, "ratio"] = results[backend] / results["pgqueuer"]
    return results


def main():
    options = build_parser(__doc__, SIZES).parse_args()
    print_header("Webhooks", "PgQueuer, a second", *[*(f"Sendbook on {name}", "Ratio") for name in BACKENDS.values()])
    with Databases() as databases, Sink() as sink:
        for count in [2000] if options.quick else [SIZES[size] for size in options.only or SIZES]:
            medians = measure_medians(options.runs, compare_rates, databases, sink, count)
            cells = [*(f"{medians[backend]:,.0f}", f"{medians[backend, 'ratio']:.2f}x") for backend in BACKENDS]
            print_row(f"{count:,}", f"{medians['pgqueuer']:,.0f}", *cells)


if __name__ == "__main__":
    main()
