"""Simulate a million deliveries under faults, on all cores: python -m tests.simulation.soak

To replay a failure: python -m tests.simulation.soak --replay SCALE DATABASE SEED
"""

import argparse
import gc
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from math import ceil
from multiprocessing import get_context
from typing import NamedTuple

from tests.simulation.runner import SimulationResult, run_simulation
from tests.simulation.settings import LARGE, MEDIUM, SMALL
from tests.support.postgres import Postgres, PostgresNotInstalled, open_postgres

SCALES = frozendict({scale.name: scale for scale in (LARGE, MEDIUM, SMALL)})
# Small runs have the most faults and the highest cost for each delivery. They run last, to balance the cores' load.
_DELIVERY_FRACTIONS = frozendict(large=0.97, medium=0.02, small=0.01)


class Run(NamedTuple):
    scale: str
    backend: str
    seed: int


def generate_runs(delivery_count, first_seed, backends):
    seeds = count(first_seed)
    return [
        Run(name, backends[index % len(backends)], next(seeds))
        for name, fraction in _DELIVERY_FRACTIONS.items()
        for index in range(ceil(delivery_count * fraction / SCALES[name].delivery_count))
    ]


def execute_run(postgres_dsn, run):
    # A run retains its whole trace, so garbage collection during it would free almost nothing.
    gc.disable()
    try:
        if run.backend == "postgres":
            with Postgres(postgres_dsn).open_database() as dsn:
                return run_simulation(dsn, run.seed, SCALES[run.scale])
        with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as directory:
            return run_simulation(f"{directory}/sendbook.db", run.seed, SCALES[run.scale])
    except Exception:
        return SimulationResult({"crashed": [traceback.format_exc()]}, Counter(), "")
    finally:
        gc.collect()


def run_soak_test(runs, postgres_dsn):
    """Execute `runs` in parallel, print their violations and total counts, and return the number that failed."""
    started_at, totals, failure_count = time.monotonic(), Counter(), 0
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for run, result in zip(runs, pool.map(partial(execute_run, postgres_dsn), runs), strict=True):
            totals += result.counts
            totals[f"runs: {run.scale} on {run.backend}"] += 1
            failure_count += bool(result.violations)
            for check_name, messages in result.violations.items():
                print(f"--replay {run.scale} {run.backend} {run.seed}: {check_name}: {messages[0]}", flush=True)
    print("| Measure | Count |\n|---|---:|")
    for name, total in sorted(totals.items()):
        print(f"| {name} | {total:,} |")
    print(f"\n{totals['deliveries']:,} deliveries in {len(runs)} runs and {time.monotonic() - started_at:.0f} s.")
    print(f"Runs that broke a promise: {failure_count}.")
    return failure_count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--deliveries", type=int, default=1_000_000)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--replay", nargs=3, metavar=("SCALE", "DATABASE", "SEED"))
    options = parser.parse_args()
    with ExitStack() as stack:
        try:
            dsn, backends = stack.enter_context(open_postgres(durable=False)).dsn, ["sqlite", "postgres"]
        except PostgresNotInstalled as error:
            print(f"Running on SQLite only. {error}")
            dsn, backends = None, ["sqlite"]
        if options.replay:
            scale, backend, seed = options.replay
            return run_soak_test([Run(scale, backend, int(seed))], dsn)
        return run_soak_test(generate_runs(options.deliveries, options.first_seed, backends), dsn)


if __name__ == "__main__":
    sys.exit(bool(main()))
