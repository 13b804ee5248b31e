"""The cost of proofs, verification and the Merkle tree: python -m benchmarks.audit [--quick]

The tree's overhead is the CPU time of the worker's tree task, divided by the rest of the worker's CPU time. The channel
does nothing, which minimizes the cost of sending and so maximizes the overhead.
"""

import dataclasses
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from random import Random

from benchmarks.harness import BACKENDS, Databases, build_parser, get_peak_rss_mb, print_header, print_row
from benchmarks.replay import EVENTS_PER_DELIVERY, extend_log
from benchmarks.workload import make_body, require_result, run_in_subprocess
from sendbook import Ledger, check_proof, keygen
from tests.support.internals import wrap_maintenance_tasks

MAX_TREE_OVERHEAD = 0.05
MAX_RSS_MB = 300
PROOF_COUNT = 100


async def accept_message(message):
    return None


def add_cpu_timer(task, durations):
    """Return a copy of the maintenance task that appends the CPU seconds of each run to `durations`."""

    def run_once():
        started_at = time.thread_time()
        progressed = task.run_once()
        durations.append(time.thread_time() - started_at)
        return progressed

    return dataclasses.replace(task, run_once=run_once)


def measure_tree_overhead(db, delivery_count):
    """Return the overhead of the tree task at full throughput, and that of hashing every event for a checkpoint."""
    durations = []
    with Ledger(db, channels={"orders": accept_message}) as ledger:
        wrap_maintenance_tasks(ledger, lambda task: add_cpu_timer(task, durations) if task.name == "tree" else task)
        started_at = time.process_time()
        ledger.send_many({"key": f"{n}", "channel": "orders", "body": make_body(n)} for n in range(delivery_count))
        recorded_at = time.process_time()
        require_result(ledger.work(drain=True).attempts == delivery_count, f"{delivery_count} attempts")
        sent_at = time.process_time()
        ledger.rebuild("tree")
        hashing_seconds = time.process_time() - sent_at
    require_result(durations, "at least one run of the tree task")
    task_seconds = sum(durations)
    task_overhead = task_seconds / (sent_at - recorded_at - task_seconds)
    return task_overhead, hashing_seconds / (sent_at - started_at - task_seconds)


def measure_proofs(db, event_count, key_path):
    """Return the median milliseconds for a proof, and the maximum number of hashes in a path."""
    durations, path_lengths = [], []
    with Ledger(db, {"checkpoints": {"key": key_path}}) as ledger:
        ledger.checkpoint()
        for number in Random(0).sample(range(event_count // EVENTS_PER_DELIVERY), PROOF_COUNT):
            started_at = time.perf_counter()
            proof = ledger.prove(f"{number}")
            durations.append(time.perf_counter() - started_at)
            path_lengths.append(len(proof.events[0].path))
            check_proof(proof, f"{key_path}.pub")
    return statistics.median(durations) * 1000, max(path_lengths)


def measure_verification(db, event_count, key_path):
    """Return the seconds and the peak RSS in MB."""
    with Ledger(db, {"checkpoints": {"key": key_path}}) as ledger:
        started_at = time.perf_counter()
        report = ledger.verify(ledger.latest_checkpoint())
        seconds = time.perf_counter() - started_at
    require_result(report.ok and report.views and report.checkpointed >= event_count, f"full verification: {report}")
    return seconds, get_peak_rss_mb()


def update_views(db):
    with Ledger(db) as ledger:
        ledger.holds()


def print_audit_costs(backend_name, db, event_counts, key_path):
    for stored_count, event_count in pairwise((0, *event_counts)):
        run_in_subprocess(extend_log, db, stored_count, event_count)
        run_in_subprocess(update_views, db)
        proof_ms, hash_count = run_in_subprocess(measure_proofs, db, event_count, key_path)
        seconds, rss_mb = run_in_subprocess(measure_verification, db, event_count, key_path)
        cells = f"{event_count:,}", f"{proof_ms:.1f}", hash_count, f"{seconds:.1f}", f"{rss_mb:.0f}"
        print_row(backend_name, *cells, "yes" if rss_mb < MAX_RSS_MB else "NO")


def main():
    parser = build_parser(__doc__, has_runs=False)
    parser.add_argument("--full-postgres", action="store_true", help="include the largest size on PostgreSQL")
    options = parser.parse_args()
    sizes, delivery_count = ((4000, 20_000), 4000) if options.quick else ((12_000, 100_000, 1_000_000), 40_000)
    with tempfile.TemporaryDirectory() as directory, Databases() as databases:
        key_path = str(Path(directory, "audit.key"))
        keygen(key_path)
        columns = "Events", "prove, ms", "Hashes in a path", "verify, s", "Peak MB", f"Under {MAX_RSS_MB} MB"
        print_header("Database", *columns)
        for backend, name in BACKENDS.items():
            with databases.open_database(backend) as db:
                print_audit_costs(
                    name, db, sizes if backend == "sqlite" or options.full_postgres else sizes[:2], key_path
                )
        print_header("Database", "Tree task while sending", f"At most {MAX_TREE_OVERHEAD:.0%}", "Hashing every event")
        for backend, name in BACKENDS.items():
            overhead, hashing_overhead = databases.run_on_database(backend, measure_tree_overhead, delivery_count)
            print_row(
                name, f"{overhead:.1%}", "yes" if overhead <= MAX_TREE_OVERHEAD else "NO", f"{hashing_overhead:.1%}"
            )


if __name__ == "__main__":
    main()
