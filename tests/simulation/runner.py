"""Runs the simulation for one seed, and checks the result."""

from collections import Counter
from typing import NamedTuple

from tests.simulation.promises import PROMISE_CHECKS
from tests.simulation.scheduling_invariants import SCHEDULING_CHECKS
from tests.simulation.simulation import Simulation
from tests.simulation.traces import RunTrace


class SimulationResult(NamedTuple):
    violations: dict[str, list[str]]
    """The messages of each check that failed, by its name."""
    counts: Counter[str]
    log_digest: str


def run_simulation(db, seed, scale):
    with Simulation(db, seed, scale) as simulation:
        simulation.run_with_faults()
        simulation.drain_without_faults()
        trace = RunTrace(simulation)
        checks = PROMISE_CHECKS | SCHEDULING_CHECKS
        violations = {name: messages for name, check in checks.items() if (messages := list(check(trace)))}
        return SimulationResult(violations, simulation.counts + _count_outcomes(trace), trace.log_digest)


def _count_outcomes(trace):
    counts = Counter(deliveries=len(trace.deliveries), events=trace.event_count)
    counts.update(f"status: {status.status}" for status in trace.statuses.values())
    counts.update(f"event: {event.type}" for delivery in trace.deliveries.values() for event in delivery.events)
    counts.update({f"judged: {name}": count for name, count in trace.judged_counts.items()})
    counts["flagged as possibly duplicated"] = sum(status.may_be_duplicated for status in trace.statuses.values())
    for requests in trace.requests.values():
        counts["requests"] += len(requests)
        handoff_keys = [request.handoff_key for request in requests if request.is_copy]
        counts["extra copies at the sink"] += len(handoff_keys) - len(set(handoff_keys))
    return counts
