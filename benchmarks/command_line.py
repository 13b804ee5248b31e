"""The overhead of the CLI: `import` against `send_many`, and a cold `status` against importing its libraries."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import (
    BACKENDS,
    Databases,
    build_parser,
    measure_medians,
    measure_seconds,
    print_header,
    print_row,
)
from benchmarks.sendbook_runs import iter_notifications
from benchmarks.workload import SECRET, UNUSED_URL, require_result, run_in_subprocess
from sendbook import Ledger, migrate

COMMAND = Path(sys.executable).with_name("sendbook")
CONFIG = f'[channels.orders]\ntype = "webhook"\nurl = "{UNUSED_URL}"\nsecret = "{SECRET}"\n'
IMPORT_FILES = frozendict({"JSON Lines": "rows.jsonl", "CSV": "rows.csv"})
# Prints the third-party modules that `status` loads. Omitting the standard library makes the baseline stricter.
PRINT_LIBRARIES = """import sys; from sendbook.cli import main
main(["status", "k", "--db", sys.argv[1]])
print(*(name for name, module in list(sys.modules.items())
    if "site-packages" in (getattr(module, "__file__", None) or "")
    and module.__name__ == name and "sendbook" not in name), sep=", ")"""


def write_input_files(directory, count):
    (directory / "sendbook.toml").write_text(CONFIG)
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in iter_notifications(count)))
    with (directory / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["key", "channel", "body"])
        writer.writeheader()
        writer.writerows(iter_notifications(count))


@contextmanager
def create_ledger(databases, backend):
    with databases.open_database(backend) as db:
        migrate(db)
        yield db


def measure_send_many(db, config, count):
    """Return the seconds of the call alone, on notifications that are already in memory."""
    notifications = list(iter_notifications(count))
    with Ledger(db, config) as ledger:
        started_at = time.perf_counter()
        require_result(ledger.send_many(notifications).recorded == count, f"{count} recorded notifications")
        return time.perf_counter() - started_at


def measure_process(directory, *command):
    """Return the seconds from the start of `command` to its exit."""
    return measure_seconds(subprocess.run, command, cwd=directory, check=True, stdout=subprocess.DEVNULL)


def measure_imports(databases, backend, directory, count):
    with create_ledger(databases, backend) as db:
        seconds = {"send_many": run_in_subprocess(measure_send_many, db, directory / "sendbook.toml", count)}
    for format_name, filename in IMPORT_FILES.items():
        with create_ledger(databases, backend) as db:
            seconds[format_name] = measure_process(directory, COMMAND, "import", filename, "--db", db)
    return seconds


def compare_imports(databases, backend, directory, count, run_count):
    seconds = measure_medians(run_count, measure_imports, databases, backend, directory, count)
    baseline_rate = count / seconds["send_many"]
    for format_name in IMPORT_FILES:
        rate = count / seconds[format_name]
        cells = f"{rate:,.0f}/s", f"`send_many`: {baseline_rate:,.0f}/s", f"{rate / baseline_rate:.0%}"
        print_row(f"`import` of {count:,} rows, {format_name}", BACKENDS[backend], *cells)


def compare_status(databases, backend, directory, run_count):
    with create_ledger(databases, backend) as db:
        measure_process(directory, COMMAND, "send", "--key", "k", "--channel", "orders", "--body", "b", "--db", db)
        output = subprocess.check_output([sys.executable, "-c", PRINT_LIBRARIES, db], cwd=directory, text=True)
        commands = {
            "status": [COMMAND, "status", "k", "--db", db],
            "libraries": [sys.executable, "-c", f"import {output.splitlines()[-1]}"],
        }
        status_ms, libraries_ms = measure_medians(
            run_count, lambda: {name: 1000 * measure_process(directory, *command) for name, command in commands.items()}
        ).values()
    baseline = f"importing its libraries: {libraries_ms:.0f} ms"
    print_row("Cold `status`", BACKENDS[backend], f"{status_ms:.0f} ms", baseline, f"{status_ms / libraries_ms:.2f}x")


def main():
    count, run_count = (5000, 1) if build_parser(__doc__, has_runs=False).parse_args().quick else (100_000, 3)
    print_header("Work", "Database", "Result", "Against", "Ratio")
    with tempfile.TemporaryDirectory() as directory_name, Databases() as databases:
        directory = Path(directory_name)
        write_input_files(directory, count)
        # pip compiles bytecode on installation. For a checkout, the first runs fill this cache instead.
        os.environ |= {"PYTHONPYCACHEPREFIX": str(directory / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
        for backend in BACKENDS:
            compare_status(databases, backend, directory, 5 * run_count)
            compare_imports(databases, backend, directory, count, run_count)


if __name__ == "__main__":
    main()
