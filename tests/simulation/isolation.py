"""Promise 8: a delivery whose own parties are healthy is attempted before its deadline, whatever happens to others.

Capacity is certain only in the rounds of an incident, so only those are judged. Every deadline that an incident gives
allows MAX_WAIT_ROUNDS, and a delivery with a later deadline must not wait longer either.
"""

from collections import Counter
from math import inf

from tests.simulation.settings import CHANNELS, MAX_STEP_BUDGET_MS, MAX_WAIT_ROUNDS, ROUND_MS, STEP_TIMEOUT_MS

_MIN_RESERVED_MS = 30_000
_NOT_ARRIVED_OUTCOMES = frozenset({"transient", "rate-limited", "channel-fault"})


def check_isolation(trace):
    """A healthy delivery or fallback target does not wait for, and loses no attempts to, another party's fault."""
    groups = {member.cycle.start_position: group for group in trace.ordering_groups for member in group}
    for rounds in trace.history.incidents:
        for delivery in trace.deliveries.values():
            for cycle in delivery.active_cycles:
                if cycle.start_position <= rounds[-1].head_before and _get_wait_end(cycle) > rounds[0].head_before:
                    yield from _check_wait(trace, rounds, delivery, cycle, groups.get(cycle.start_position, ()))
            if "fallback" in delivery.intent and "index" in delivery.intent:
                yield from _check_fallback_target(trace, rounds, delivery)
            if "fallback" in delivery.intent and delivery.intent["targets"] == 2 and "fixed_expiry" in delivery.intent:
                yield from _check_timed_out_step(trace, rounds, delivery)
        yield from _check_lost_claims(trace, rounds)


def _get_wait_end(cycle):
    """Return the position at which `cycle` got its first attempt, or else ended."""
    return cycle.attempt_starts[0].position if cycle.attempt_starts else cycle.end_position


def _find_own_faults(trace, delivery, round):
    channel, tenant = delivery.intent["channel"], delivery.intent.get("tenant")
    to, key = trace.get_address(delivery, round.head_after), trace.notification_by_id[delivery.id]["key"]
    return [fault for fault in round.faults if fault.affects_delivery(channel, to, tenant, key)]


def _check_wait(trace, rounds, delivery, cycle, group):
    channel, wait_end, waited_count = delivery.intent["channel"], _get_wait_end(cycle), 0
    for round in rounds:
        if round.head_before < cycle.start_position or not cycle.due_at_ms <= round.time_ms < cycle.expires_at_ms:
            continue
        is_healthy = not _find_own_faults(trace, delivery, round)
        if wait_end <= round.head_after:
            if is_healthy and cycle.attempt_starts:
                _count_healthy_delivery(trace, delivery, round, group)
            return
        if not is_healthy or channel in round.rate_limited_channels:
            continue
        if _has_predecessor(trace, delivery, cycle, group, round):
            continue
        waited_count += 1
        if waited_count == MAX_WAIT_ROUNDS:
            _count_healthy_delivery(trace, delivery, round, group)
            ending = "attempted later" if cycle.attempt_starts else f"then {trace.statuses[delivery.id].status}"
            kinds = ", ".join(sorted(fault.kind for fault in round.faults if fault.channel == channel)) or "no fault"
            yield f"{delivery.id} was healthy but waited {waited_count} rounds on {channel} beside {kinds}; {ending}"
            return


def _count_healthy_delivery(trace, delivery, round, group):
    trace.judged_counts["promise 8, healthy deliveries"] += 1
    kinds = {fault.kind for fault in round.faults if fault.channel == delivery.intent["channel"]}
    trace.judged_counts.update(f"promise 8, healthy deliveries beside a {kind}" for kind in kinds)
    if group:
        trace.judged_counts["promise 8, healthy deliveries with an ordering key"] += 1


def _has_predecessor(trace, delivery, cycle, group, round):
    """Return whether another open member of `group` had started, or came first by sequence and then by due time."""
    rank = (trace.notification_by_id[delivery.id].get("sequence"), cycle.due_at_ms)
    for other in group:
        is_open = other.id != delivery.id and other.cycle.start_position <= round.head_after < other.cycle.end_position
        if is_open and (_get_wait_end(other.cycle) <= round.head_after or other.rank <= rank):
            return True
    return False


def _check_fallback_target(trace, rounds, target):
    """Check that `target` was tried in time, if it was healthy and each earlier target had a fault of its own."""
    intent, standby = target.intent, target.cycles[0]
    if not rounds[0].time_ms <= standby.due_at_ms or standby.start_position > rounds[-1].head_before:
        return
    chain = trace.list_siblings(target)
    if _has_operator_event(chain):
        return
    # Each earlier step may use an equal share of the time until the deadline.
    share_ms = (intent["expires_at"] - standby.due_at_ms) / len(chain) if intent.get("fixed_expiry") else inf
    has_timeouts = ("timeout" in trace.get_target(earlier) for earlier in chain[: intent["index"]])
    budgets_ms = (STEP_TIMEOUT_MS if has_timeout else min(share_ms, MAX_STEP_BUDGET_MS) for has_timeout in has_timeouts)
    opens_by_ms = standby.due_at_ms + sum(budgets_ms)
    if "ordered" in intent and any(step.list_events("step-extended") for step in chain[: intent["index"]]):
        # A step may outlast its budget to keep its order, as long as that leaves time for the later steps.
        opens_by_ms = max(opens_by_ms, intent["expires_at"] - _MIN_RESERVED_MS)
    due_rounds = [round for round in rounds if opens_by_ms <= round.time_ms < intent["expires_at"]]
    if len(due_rounds) < MAX_WAIT_ROUNDS or _find_own_faults(trace, target, rounds[0]):
        return
    last_round = due_rounds[MAX_WAIT_ROUNDS - 1]
    if not all(_is_failing(trace, earlier, last_round) for earlier in chain[: intent["index"]]):
        return
    trace.judged_counts["promise 8, fallback targets"] += 1
    # If it may have to wait for its ordering group or its rate limit, `_check_wait` judges the time after its opening.
    may_wait = "ordered" in intent or CHANNELS[intent["channel"]].rate_limit
    expected_types = ("fallback-started",) if may_wait else ("attempt-started", "suppressed")
    if not any(event.type in expected_types and event.position <= last_round.head_after for event in target.events):
        kinds = ", ".join(fault.kind for fault in _find_own_faults(trace, chain[0], last_round))
        yield f"the healthy fallback target {target.id} was not tried in time after the first target's {kinds}"


def _check_timed_out_step(trace, rounds, step):
    """Check that one of two steps resumes once it is healthy, if the other one is failing."""
    chain, expires_at_ms = trace.list_siblings(step), step.intent["expires_at"]
    other = chain[1 - step.intent.get("index", 0)]
    for timeout in step.list_events("expired"):
        if timeout.data.get("cause") != "timed-out" or timeout.position <= rounds[0].head_before:
            continue
        later_rounds = (round for round in rounds if timeout.position <= round.head_after)
        recovery = next((round for round in later_rounds if not _find_own_faults(trace, step, round)), None)
        if recovery is None or expires_at_ms - recovery.time_ms < MAX_WAIT_ROUNDS * ROUND_MS:
            continue
        # The other step may use half of the time that is left.
        resumes_by_ms = max((recovery.time_ms + expires_at_ms) / 2, timeout.data.get("retry_at", 0))
        last_round = next((round for round in rounds if resumes_by_ms <= round.time_ms < expires_at_ms), None)
        if last_round is None or _has_operator_event(chain) or not _is_failing(trace, other, last_round):
            continue
        trace.judged_counts["promise 8, fallback steps that timed out and recovered"] += 1
        openings = step.list_events("fallback-started")
        if not any(timeout.position < event.position <= last_round.head_after for event in openings):
            yield f"{step.id} timed out and then recovered, but did not resume while {other.id} was failing"


def _has_operator_event(chain):
    return any(event.data.get("actor", "").startswith("operator") for step in chain for event in step.events)


def _is_failing(trace, delivery, round):
    """Return whether `delivery` had a fault, and the ledger knew that the sink refused each attempt up to `round`."""
    if delivery.list_events("suppressed") or not _find_own_faults(trace, delivery, round):
        return False
    attempts = (number for number, start in delivery.attempt_starts.items() if start.position <= round.head_after)
    return all(trace.history.reported_outcomes.get((delivery.id, n)) in _NOT_ARRIVED_OUTCOMES for n in attempts)


def _check_lost_claims(trace, rounds):
    """Check that a crash is not repeated for the same delivery, or only once if its sink tolerates repeats."""
    positions = range(rounds[0].head_before + 1, rounds[-1].head_after + 1)
    crashes = (crash for crash in trace.history.poison_crashes if crash.head_position in positions)
    for (id, key), crash_count in Counter((id, crash.poison_key) for crash in crashes for id in crash.lost_ids).items():
        delivery = trace.deliveries[id]
        if not _find_own_faults(trace, delivery, rounds[0]):
            trace.judged_counts["promise 8, claims lost to a poison message"] += 1
            channel = CHANNELS[delivery.intent["channel"]]
            if crash_count > 1 + (channel.expects_repeats or channel is CHANNELS["deduplicating"]):
                yield f"{id} lost {crash_count} attempts to the crashes that the poison message {key} caused"
