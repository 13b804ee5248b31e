"""The HTTP service: single sends against an empty FastAPI route, and every page on a small and a large ledger.

Requires wrk. Run as `python -m benchmarks.service`.
"""

import json
import multiprocessing
import re
import secrets
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx2
import uvicorn
from fastapi import FastAPI

from benchmarks.harness import BACKENDS, Databases, build_parser, measure_medians, print_header, print_row
from benchmarks.workload import make_body, require_result, run_in_subprocess
from sendbook import Channel, Ledger, Notification, Outcome, keygen
from sendbook.cli.context import freeze_heap
from sendbook.web.server import run_server
from tests.support.internals import get_store
from tests.support.ports import is_port_listening
from tests.support.postgres import find_free_port

CONNECTION_COUNT = 64
# No worker runs, so these channels never send.
CHANNELS = frozendict(orders=Channel(), email=Channel(breaker={"failures": 0}))
WRK_SCRIPT = """
local sent = 0
local headers = {["Content-Type"] = "application/json", ["Authorization"] = "Bearer %s"}
request = function()
  sent = sent + 1
  local body = '{"key":"%s-' .. sent .. [==[","channel":"orders","body":%s}]==]
  return wrk.format("POST", "/v1/notifications", headers, body)
end
"""
# {id} is a dead letter, and {to} an address with the same few deliveries at either size.
PAGES = """
/v1/deliveries?limit=50&newest_first=true /v1/deliveries?status=failed&limit=20 /v1/deliveries?to={to}
/v1/deliveries?ref=order-0 /v1/deliveries?key=n-0 /v1/deliveries?provider_id=p-1 /v1/deliveries?tenant=t-0&limit=50
/v1/deliveries?since=2020-01-01T00:00:00Z&limit=50 /v1/deliveries/{id} /v1/deliveries/{id}/history
/v1/deliveries?category=rare&channel=orders
/v1/deliveries/{id}/proof /v1/dead-letters /v1/suppressions?limit=20 /v1/events?after=5000 /v1/stats /metrics
/console/ /console/deliveries /console/deliveries?q={to} /console/deliveries?q=order-0 /console/deliveries?q=nothing
/console/deliveries/{id} /console/deliveries/{id}/proof /console/dead-letters
/console/dead-letters/preview?channel=email&cause=content-rejected /console/channels /console/suppressions
/console/checkpoint
""".split()  # noqa: SIM905


def run_empty_route(port):
    app = FastAPI()

    class Parsed(Notification, defer_build=False):
        pass

    @app.post("/v1/notifications")
    async def parse_notification(notification: Parsed):
        return None

    with freeze_heap():
        uvicorn.run(app, port=port, access_log=False, log_level="warning", server_header=False)


def run_sendbook(port, db, config=None):
    with Ledger(db, config, channels=CHANNELS) as ledger, freeze_heap():
        run_server(ledger, port=port, work=False)


@contextmanager
def start_server(run_server_process, *arguments):
    """Run `run_server_process(port, *arguments)` in another process, and yield an HTTP client for it."""
    port = find_free_port()
    process = multiprocessing.get_context("spawn").Process(target=run_server_process, args=(port, *arguments))
    process.start()
    try:
        while not is_port_listening(port):
            if not process.is_alive():
                raise SystemExit(f"{run_server_process.__name__} exited with status {process.exitcode}")
            time.sleep(0.05)
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            client.get("/healthz")
            yield client
    finally:
        process.terminate()
        process.join()


class LoadResult(NamedTuple):
    response_count: int
    rate: float


def run_wrk(client, api_key, seconds, directory):
    script = directory / "send.lua"
    script.write_text(WRK_SCRIPT % (api_key, secrets.token_hex(4), json.dumps(make_body(1))))
    options = ["-t1", f"-c{CONNECTION_COUNT}", f"-d{seconds}s", "--timeout", "30s", "-s", script]
    output = subprocess.check_output(["wrk", *options, str(client.base_url)], text=True)
    require_result("Non-2xx" not in output and "Socket errors" not in output, f"no failed requests; got:\n{output}")
    response_count = int(re.search(r"(\d+) requests in", output)[1])
    return LoadResult(response_count, float(re.search(r"Requests/sec: +([\d.]+)", output)[1]))


def compare_sends(backend, db, seconds, directory):
    response_counts = []

    def measure_rates():
        baseline, result = (run_wrk(target, api_key, seconds, directory) for target in (baseline_client, client))
        response_counts.append(result.response_count)
        return {"baseline": baseline.rate, "rate": result.rate, "ratio": result.rate / baseline.rate}

    with (
        Ledger(db) as ledger,
        start_server(run_empty_route) as baseline_client,
        start_server(run_sendbook, db) as client,
    ):
        api_key = ledger.create_key("bench", ["send"])
        medians = measure_medians(3, measure_rates)
        event_count = get_store(ledger).recorder.get_head_position()
        require_result(event_count >= sum(response_counts), f"an event for each of {sum(response_counts)} responses")
    cells = f"{medians['baseline']:,.0f}", f"{medians['rate']:,.0f}", f"{medians['ratio']:.2f}"
    print_row(backend, *cells, "met" if medians["ratio"] >= 0.5 else "MISSED")


def populate_ledger(db, config, delivery_count):
    """Record `delivery_count` deliveries, and return the ID of a dead letter and an admin API key.

    One in twenty is attempted, and a fifth of those fail. The rest stay queued, which is much faster to set up.
    """
    notifications = (
        {
            "key": f"n-{n}",
            "channel": "orders" if n % 20 else "email",
            "to": f"person-{n // 5}@example.com",
            "ref": f"order-{n // 2}",
            "tenant": f"t-{n % 7}",
            "category": "common" if n % (delivery_count // 10) != 1 else "rare",
            "body": "Your order has shipped.",
        }
        for n in range(delivery_count)
    )
    with Ledger(db, config, channels=CHANNELS) as ledger, freeze_heap():
        ledger.send_many(notifications)
        while claims := ledger.claim("email", 500):
            ledger.report_many((claim, _choose_outcome(int(claim.message.key[2:]) // 20)) for claim in claims)
        for n in range(delivery_count // 400):
            ledger.suppress(f"gone-{n}@example.com")
        ledger.checkpoint()
        return ledger.status("n-0").id, ledger.create_key("bench", ["admin"])


def _choose_outcome(number):
    return Outcome.accepted(provider_id=f"p-{number}") if number % 5 else Outcome.content_rejected("too-long")


def sign_in(client, api_key):
    client.headers["Authorization"] = f"Bearer {api_key}"
    csrf = re.search(r'name="csrf" value="([^"]+)"', client.get("/console/sign-in").text)[1]
    client.post("/console/sign-in", data={"csrf": csrf, "key": api_key})


def measure_page(page, servers):
    """Return the milliseconds to fetch `page` from each of `servers`, which maps a label to a client and an ID."""
    durations_ms = {}
    for label, (client, id) in servers.items():
        started_at = time.perf_counter()
        client.get(page.format(id=id, to="person-0@example.com")).raise_for_status()
        durations_ms[label] = (time.perf_counter() - started_at) * 1000
    return durations_ms


def compare_pages(databases, backend, sizes, run_count, config):
    with ExitStack() as stack:
        servers = {}
        for label, size in zip(("small", "large"), sizes, strict=True):
            db = stack.enter_context(databases.open_database(backend))
            id, api_key = run_in_subprocess(populate_ledger, db, config, size)
            client = stack.enter_context(start_server(run_sendbook, db, config))
            sign_in(client, api_key)
            servers[label] = client, id
        for page in PAGES:
            small_ms, large_ms = measure_medians(run_count, measure_page, page, servers).values()
            cells = f"{small_ms:.1f}", f"{large_ms:.1f}", f"{large_ms / small_ms:.2f}"
            print_row(backend, f"`{page}`", *cells, "met" if large_ms <= 2 * small_ms else "MISSED")


def main():
    parser = build_parser(__doc__, has_runs=False)
    parser.add_argument("--only", choices=("sends", "pages"))
    parser.add_argument("--db", choices=list(BACKENDS))
    parser.add_argument("--deliveries", type=int, help="the size of the large ledger")
    options = parser.parse_args()
    sizes = 10_000, options.deliveries or (30_000 if options.quick else 1_000_000)
    backends = [options.db] if options.db else BACKENDS
    with tempfile.TemporaryDirectory() as directory_name, Databases() as databases:
        directory = Path(directory_name)
        if options.only != "pages":
            print(f"Single sends a second at {CONNECTION_COUNT} connections, with no worker. The target is 0.5.")
            print_header("Database", "Empty route", "Sendbook", "Ratio", "Target")
            for backend in backends:
                with databases.open_database(backend) as db:
                    compare_sends(backend, db, 1 if options.quick else 3, directory)
        if options.only != "sends":
            keygen(directory / "sendbook.key")
            config = {"checkpoints": {"key": str(directory / "sendbook.key")}}
            print("\nMedian milliseconds by the number of deliveries. The target is a ratio of at most 2.")
            print_header("Database", "Page", *(f"{size:,}" for size in sizes), "Ratio", "Target")
            for backend in backends:
                compare_pages(databases, backend, sizes, 7 if options.quick else 11, config)


if __name__ == "__main__":
    main()
