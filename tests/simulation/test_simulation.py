import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation import soak
from tests.simulation.runner import run_simulation
from tests.simulation.settings import MEDIUM, SMALL

FAULTS = (
    *("crash before a commit", "crash after a commit", "crash after sending", "lost commit", "lost commit reply"),
    *("lost connection", "stall", "interleaving", "version conflict", "clock jump", "extra copies at the sink"),
    *("lost schedule", "released claim", "crash by a poison message"),
    *(f"incident: {kind}" for kind in ("outage", "pause", "full mailbox", "missing path", "hang", "backlog")),
)
EVENT_TYPES = (
    *("attempt-failed", "attempt-uncertain", "lookup-recorded", "receipt-recorded", "dead-lettered", "expired"),
    *("suppressed", "cancelled", "retry-authorized", "fallback-started", "content-erased"),
    *("attempt-released", "step-extended"),
)
MIN_JUDGED_COUNTS = frozendict(
    {
        "promise 8, healthy deliveries": 250,
        "promise 8, healthy deliveries beside a backlog": 10,
        "promise 8, healthy deliveries beside a full mailbox": 10,
        "promise 8, healthy deliveries beside a hang": 10,
        "promise 8, healthy deliveries beside a missing path": 10,
        "promise 8, healthy deliveries beside a poison message": 10,
        "promise 8, healthy deliveries with an ordering key": 50,
        "promise 8, fallback targets": 10,
        "promise 8, fallback steps that timed out and recovered": 3,
        "promise 8, claims lost to a poison message": 5,
        "promise 9, suppressed deliveries": 50,
        "promise 9, attempts to an address with evidence in force": 100,
        "promise 9, attempts after an opt-in": 10,
        "promise 10, suppress": 20,
        "promise 10, unsuppress": 50,
        "promise 10, pause": 20,
        "promise 10, resume": 20,
        "promise 10, cancel": 50,
        "promise 10, retry": 50,
        "promise 10, retry before send_at": 5,
        "promise 10, bulk commands after later events": 20,
        "promise 10, deliveries changed by bulk commands": 20,
        "promise 10, erased deliveries": 50,
        "promise 10, repeated key": 50,
        "promise 10, key reused with other content": 20,
        "promise 10, key reused with other content after erasure": 5,
    }
)
PRINT_LOG_DIGEST = """import sys
from tests.simulation import runner, settings
print(runner.run_simulation(sys.argv[1], 7, settings.SMALL).log_digest)"""


@pytest.mark.parametrize("seed", range(3))
def test_every_promise_holds_under_simulated_faults(db, seed):
    result = run_simulation(db, seed, SMALL)
    assert result.violations == {}
    for promise, min_count in (("promise 8", 20), ("promise 9", 5), ("promise 10", 20)):
        assert (
            sum(count for name, count in result.counts.items() if name.startswith(f"judged: {promise},")) >= min_count
        )


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "seed"), [(MEDIUM, 50), *((SMALL, seed) for seed in range(10, 30))])
def test_every_promise_holds_on_more_seeds(db, scale, seed):
    assert run_simulation(db, seed, scale).violations == {}


@pytest.mark.slow
def test_simulation_covers_every_fault_event_type_and_judged_case(postgres):
    counts = Counter()
    for seed in range(20):
        with postgres.open_database() as dsn:
            counts += run_simulation(dsn, seed, SMALL).counts
    expected = (*FAULTS, *(f"event: {event_type}" for event_type in EVENT_TYPES))
    assert [name for name in expected if not counts[name]] == []
    judged_counts = {name: counts[f"judged: {name}"] for name in MIN_JUDGED_COUNTS}
    assert {name: count for name, count in judged_counts.items() if count < MIN_JUDGED_COUNTS[name]} == {}


def test_seed_produces_identical_log_in_another_process(tmp_path):
    child_digest = subprocess.check_output(
        [sys.executable, "-c", PRINT_LOG_DIGEST, tmp_path / "child.db"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        text=True,
    )
    assert child_digest.strip() == run_simulation(str(tmp_path / "parent.db"), 7, SMALL).log_digest


def test_soak_runs_cover_a_million_deliveries_at_every_scale_on_both_backends():
    runs = soak.generate_runs(1_000_000, 0, ["sqlite", "postgres"])
    assert sum(soak.SCALES[run.scale].delivery_count for run in runs) >= 1_000_000
    assert len({(run.scale, run.backend) for run in runs}) == 6
    assert len({run.seed for run in runs}) == len(runs)
