"""The workload that every measured system receives, and the process in which a measurement runs."""

import base64
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

BODY_BYTES = 450
SIGNING_KEY = b"the key that signs the benchmark"
SECRET = "whsec_" + base64.b64encode(SIGNING_KEY).decode()
# For benchmarks that record notifications and run no worker, so that no request is sent.
UNUSED_URL = "https://unused.invalid/"


@dataclass(frozen=True)
class Timing:
    submit_seconds: float
    deliver_seconds: float

    @property
    def total_seconds(self):
        return self.submit_seconds + self.deliver_seconds


def make_body(number):
    """Return a JSON string of exactly BODY_BYTES that is unique to `number`."""
    return f'{{"type":"order.shipped","data":{{"order":{number},"note":"'.ljust(BODY_BYTES - 3, "x") + '"}}'


def run_in_subprocess(function, /, *arguments, **options):
    """Call `function` in a new process, so that it inherits no heap, threads or connections, and return its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments, **options).result()


def require_result(condition, expected):
    if not condition:
        raise RuntimeError(f"the measurement is invalid: expected {expected}")
