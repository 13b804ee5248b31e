"""`sendbook demo --serve`: the console on a temporary ledger that has sent simulated traffic to a local sink."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sendbook import keygen
from sendbook.client import Ledger
from sendbook.demo.traffic import UNDELIVERED_ADDRESS, TrafficSimulation
from sendbook.testing.sink import ScriptedSink
from sendbook.web.server import build_sign_in_link, run_server


def serve_demo(port: int) -> None:
    """Serve on loopback until Ctrl-C, and then delete the ledger."""
    print("Sending six hours of traffic to a local sink. It takes a few seconds.", flush=True)
    with _open_populated_ledger() as ledger:
        run_server(ledger, host="127.0.0.1", port=port, work=True, on_ready=partial(_print_instructions, ledger))


@contextmanager
def _open_populated_ledger() -> Iterator[Ledger]:
    with tempfile.TemporaryDirectory(prefix="sendbook-demo-") as directory, ScriptedSink() as sink:
        simulation = TrafficSimulation(sink)
        db_path, key_path = Path(directory, "demo.db"), Path(directory, "demo.key")
        keygen(key_path, "sendbook-demo")
        config = {"checkpoints": {"key": str(key_path)}}
        with Ledger(db_path, config, channels=simulation.build_channels(), clock=simulation.get_time) as ledger:
            with _suppress_log_warnings():
                simulation.run(ledger)
            ledger.checkpoint()
            yield ledger


@contextmanager
def _suppress_log_warnings() -> Iterator[None]:
    """Hide the alerts of the simulated outages, which would look like faults in the demo."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _print_instructions(ledger: Ledger, base_url: str) -> None:
    print(
        f"\nSign in: {build_sign_in_link(ledger, base_url)}\n",
        f"Try it: search for {UNDELIVERED_ADDRESS}, who never got their mail.",
        "Then open Dead letters, and retry what the outage of the orders channel left behind.",
        "Ctrl-C stops the demo and deletes its ledger.",
        sep="\n",
        flush=True,
    )
