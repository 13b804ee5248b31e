"""What the benchmarks share: options, temporary databases, timing and Markdown tables."""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

from benchmarks.workload import run_in_subprocess
from tests.support.postgres import open_postgres

BACKENDS = frozendict(sqlite="SQLite", postgres="PostgreSQL")


def build_parser(description, parts=(), *, has_runs=True):
    """Return a parser for `--quick`, `--runs` and, if `parts` names any, `--only`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="use small sizes, as a smoke test")
    if has_runs:
        parser.add_argument("--runs", type=int, default=3, help="the number of runs for each median")
    if parts:
        parser.add_argument("--only", action="append", choices=list(parts), help="run only this part (repeatable)")
    return parser


class Databases(ExitStack):
    """Creates temporary databases with durable commits. PostgreSQL starts on first use, and stops on exit."""

    def __init__(self):
        super().__init__()
        self._postgres = None

    @contextmanager
    def open_database(self, backend):
        """Yield the path or DSN of an empty database, and delete it afterwards."""
        if backend == "postgres":
            self._postgres = self._postgres or self.enter_context(open_postgres(durable=True))
            with self._postgres.open_database() as dsn:
                yield dsn
        else:
            with tempfile.TemporaryDirectory() as directory:
                yield f"{directory}/sendbook.db"

    def run_on_database(self, backend, function, *arguments, **options):
        """Return `function(db, *arguments, **options)`, called in a new process on an empty database."""
        with self.open_database(backend) as db:
            return run_in_subprocess(function, db, *arguments, **options)


def measure_seconds(function, /, *arguments, **options):
    started_at = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started_at


def measure_medians(run_count, measure, *arguments):
    """Call `measure(*arguments)` `run_count` times, and return the median of each value in the dict that it returns.

    Each call measures all the systems that are compared, so that a period of noise affects them equally.
    """
    results = [measure(*arguments) for _ in range(run_count)]
    return {name: statistics.median(result[name] for result in results) for name in results[0]}


def get_peak_rss_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def print_header(*columns):
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
