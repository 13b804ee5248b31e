"""What hanging and dead customer URLs cost a healthy one, on a webhook channel with default settings.

`hanging`: the wait of a healthy host's messages beside hosts that accept a connection and never answer. The worker
starts with their backlog waiting, and knows them once their first attempts have timed out.

`breakers`: the CPU time of an idle worker and of one healthy delivery, beside one open breaker and beside many. The
clock stands still, so that no probe is due. Probes are real attempts, and their cost is measured separately.
"""

import logging
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.harness import BACKENDS, Databases, build_parser, print_header, print_row
from benchmarks.sink import Sink
from benchmarks.workload import SECRET, make_body, require_result
from sendbook import Ledger, Outcome
from sendbook.testing import FakeClock
from sendbook.worker.file_limit import raise_file_limit

MESSAGES_PER_HOST = 30
COLD_MESSAGE_COUNT = 20
SEND_INTERVAL_SECONDS = 0.1
WARM_UP_SECONDS = 3


def open_ledger(db, clock=None, **settings):
    webhook = {"type": "webhook", "secret": SECRET, "allow_networks": ["127.0.0.1/32"], **settings}
    logging.disable(logging.WARNING)  # The failures would log alerts.
    return Ledger(db, {"channels": {"hooks": webhook}}, clock=clock)


def make_notification(key, url, tenant):
    return {"key": key, "channel": "hooks", "to": url, "tenant": tenant, "body": make_body(0)}


def iter_backlog(urls, has_tenants, numbers=range(MESSAGES_PER_HOST)):
    for index, url in enumerate(urls):
        for number in numbers:
            yield make_notification(f"{index}-{number}", url, f"customer-{index}" if has_tenants else None)


def send_periodically(ledger, prefix, url, tenant, count, interval_seconds=SEND_INTERVAL_SECONDS):
    """Return the time of each send, by webhook-id."""
    send_times = {}
    for number in range(count):
        send_time = time.monotonic()
        send_times[ledger.send(make_notification(f"{prefix}-{number}", url, tenant)).id] = send_time
        time.sleep(interval_seconds)
    return send_times


def run_worker_during(ledger, function):
    """Run a worker on this thread, as `sendbook work` does, until `function` returns on another. Return its result."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function)
        future.add_done_callback(lambda _: stop.set())
        ledger.work(stop=stop)
        return future.result()


def send_beside_hanging_hosts(db, healthy_url, host_count, has_tenants, known_count, settings):
    """Return the healthy host's send times from a cold start, and once the hanging hosts are known."""
    raise_file_limit()
    # The name sorts last, which is the worst case for the first round.
    tenant = "z-healthy" if has_tenants else None
    with ExitStack() as stack, open_ledger(db, **settings) as caller, open_ledger(db, **settings) as worker_ledger:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(host_count)]
        urls = [f"http://127.0.0.1:{listener.getsockname()[1]}/" for listener in listeners]
        caller.send_many(iter_backlog(urls, has_tenants))
        caller.holds()

        def send_healthy_messages():
            cold_times = send_periodically(caller, "cold", healthy_url, tenant, COLD_MESSAGE_COUNT)
            time.sleep(caller.channels["hooks"].timeout.total_seconds())
            known_times = send_periodically(caller, "known", healthy_url, tenant, known_count)
            time.sleep(1)
            return cold_times, known_times

        return run_worker_during(worker_ledger, send_healthy_messages)


def print_hanging_hosts(databases, is_quick):
    host_count, known_count, settings = (100, 20, {"timeout": "2s"}) if is_quick else (300, 300, {})
    print_header(f"Beside {host_count} hanging hosts", "Database", "Cold: median", "max", "Known: median", "p99")
    for backend, name in BACKENDS.items():
        for label, has_tenants in (("A tenant for each host", True), ("No tenants", False)):
            with Sink(record_arrivals=True) as sink:
                arguments = (sink.url, host_count, has_tenants, known_count, settings)
                phases = databases.run_on_database(backend, send_beside_hanging_hosts, *arguments)
                arrival_times = sink.collect_report().arrival_times
            require_result(len(arrival_times) == COLD_MESSAGE_COUNT + known_count, "every healthy message to arrive")
            cold, known = ([arrival_times[id] - sent_at for id, sent_at in times.items()] for times in phases)
            p99 = statistics.quantiles(known, n=100, method="inclusive")[-1]
            waits = (statistics.median(cold), max(cold), statistics.median(known), p99)
            print_row(label, name, *(f"{wait * 1000:,.0f} ms" for wait in waits))


def measure_cpu_seconds(function, *arguments):
    started_at = time.process_time()
    function(*arguments)
    return time.process_time() - started_at


def measure_open_breakers(db, healthy_url, breaker_count, duration_seconds):
    """Return the idle CPU in percent of a core, and the CPU milliseconds of a healthy delivery and of a probe."""
    clock, delivery_count = FakeClock(), 50 * duration_seconds
    with socket.socket() as refusing_socket, open_ledger(db, clock) as ledger:
        refusing_socket.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{refusing_socket.getsockname()[1]}/{index}" for index in range(breaker_count)]
        failure_count = ledger.channels["hooks"].breaker.failures
        ledger.send_many(iter_backlog(urls, False, range(failure_count)))
        while claims := ledger.claim("hooks", 1000):
            ledger.report_many((claim, Outcome.transient("connection-refused")) for claim in claims)
        ledger.send_many(iter_backlog(urls, False, range(failure_count, MESSAGES_PER_HOST)))
        ledger.work(drain=True)
        open_count = sum(hold.kind == "breaker" for hold in ledger.holds())
        require_result(open_count == breaker_count, f"{breaker_count} open breakers; got {open_count}")

        def measure_worker():
            time.sleep(WARM_UP_SECONDS)
            idle_seconds = measure_cpu_seconds(time.sleep, duration_seconds)
            arguments = (ledger, "healthy", healthy_url, None, delivery_count, 0.02)
            return idle_seconds, measure_cpu_seconds(send_periodically, *arguments)

        idle_seconds, busy_seconds = run_worker_during(ledger, measure_worker)
        ledger.work(drain=True)
        require_result(ledger.stats().total.sent == delivery_count, f"{delivery_count} healthy deliveries")
        probe_count, started_at = 0, time.process_time()
        while probe_count < breaker_count:
            clock.advance("50ms")
            probe_count += ledger.work(drain=True).attempts
        probe_ms = 1000 * (time.process_time() - started_at) / probe_count
    return 100 * idle_seconds / duration_seconds, 1000 * busy_seconds / delivery_count, probe_ms


def print_open_breakers(databases, is_quick):
    breaker_count, duration_seconds = (200, 2) if is_quick else (2000, 20)
    print_header("The worker's process", "Database", "1 open breaker", f"{breaker_count:,} open breakers", "Ratio")
    with Sink() as sink:
        for backend, name in BACKENDS.items():
            few, many = (
                databases.run_on_database(backend, measure_open_breakers, sink.url, count, duration_seconds)
                for count in (1, breaker_count)
            )
            for index, label in enumerate(("Idle CPU, % of a core", "CPU for one healthy delivery, ms")):
                print_row(label, name, f"{few[index]:.2f}", f"{many[index]:.2f}", f"{many[index] / few[index]:.2f}x")
            print_row("CPU for one probe, ms", name, "", f"{many[2]:.2f}", "")


PARTS = frozendict(hanging=print_hanging_hosts, breakers=print_open_breakers)


def main():
    options = build_parser(__doc__, PARTS, has_runs=False).parse_args()
    with Databases() as databases:
        for name in options.only or PARTS:
            PARTS[name](databases, options.quick)


if __name__ == "__main__":
    main()
