"""A check for each promise in docs/guarantees.md. It takes a RunTrace, and yields a message for each violation."""

from collections import Counter
from math import inf

from tests.simulation.honest_commands import check_commands
from tests.simulation.isolation import check_isolation
from tests.simulation.scope import check_scope
from tests.simulation.settings import (
    CHANNELS,
    MAX_ATTEMPTS,
    MAX_REBUILD_EVENTS,
    MAX_RETRY_DELAY_MS,
    MAX_STEP_BUDGET_MS,
    STEP_TIMEOUT_MS,
)
from tests.support.invariants import read_view_rows

_TERMINAL_STATUSES = frozenset({"sent-to-provider", "delivered", "failed", "expired", "suppressed", "cancelled"})
_PERMANENT_FAILURES = frozenset(
    {"invalid-address", "mailbox-full", "undeliverable", "content-rejected", "opted-out", "policy"}
)


def check_durability(trace):
    """No confirmed notification is lost, altered or abandoned early."""
    for key, ids in trace.history.confirmed_ids.items():
        for id in ids:
            if id not in trace.deliveries:
                yield f"{key} was confirmed, but {id} is not in the log"
            if any(request.body != key for request in trace.requests.get(id, ())):
                yield f"{id} was sent with content that differs from the confirmed content"
    for delivery in trace.deliveries.values():
        for cycle in delivery.cycles:
            if cycle.terminal_event and not _is_terminal_event_valid(trace, delivery, cycle):
                yield f"{delivery.id} was closed prematurely by {cycle.terminal_event.type}"


def _is_terminal_event_valid(trace, delivery, cycle):
    event = cycle.terminal_event
    if event.data.get("yielded"):
        return any(
            _is_timed_out(step, event.position) for step in trace.list_siblings(delivery) if step is not delivery
        )
    if event.data.get("cause") == "timed-out":
        return "fallback" in delivery.intent and _has_used_step_budget(trace, delivery, cycle)
    if event.type == "expired":
        return event.recorded_at_ms + MAX_RETRY_DELAY_MS >= cycle.expires_at_ms
    match event.data.get("cause"):
        case "attempts-exhausted":
            return delivery.count_budgeted_attempts(cycle) == MAX_ATTEMPTS
        case "content-missing":
            return False  # The simulation never corrupts the store.
        case "uncertain":
            return CHANNELS[delivery.intent["channel"]].deduplicates_for != CHANNELS["deduplicating"].deduplicates_for
    return event.type != "acknowledged" or bool(delivery.list_events("sink-accepted"))


def _is_timed_out(step, position):
    """Return whether `step` was waiting to resume at `position`, so that another step could yield to it."""
    event = [cycle for cycle in step.cycles if cycle.start_position < position][-1].terminal_event
    return event is not None and event.position < position and event.data.get("cause") == "timed-out"


def _has_used_step_budget(trace, delivery, cycle):
    # Outside an incident the clock can move between a decision and its commit, so the budget's start is unknown.
    if not trace.history.is_in_incident(cycle.start_position):
        return True
    chain, event = trace.list_siblings(delivery), cycle.terminal_event
    share_ms = (min(step.intent["expires_at"] for step in chain) - cycle.due_at_ms) // len(chain)
    timeout_ms = STEP_TIMEOUT_MS if "timeout" in trace.get_target(delivery) else MAX_STEP_BUDGET_MS
    return max(event.recorded_at_ms, event.data.get("retry_at", 0)) >= cycle.due_at_ms + min(share_ms, timeout_ms)


def check_write_ahead_logging(trace):
    """Each request has its own attempt-started event, which was committed before the request was sent."""
    for id, requests in trace.requests.items():
        starts = trace.deliveries[id].attempt_starts if id in trace.deliveries else {}
        if len({request.attempt for request in requests}) < len(requests):
            yield f"{id} was sent twice for one attempt-started"
        for request in requests:
            if request.attempt not in starts or starts[request.attempt].position > request.head_position:
                yield f"attempt {request.attempt} of {id} reached the sink before it was in the log"


def check_duplicates(trace):
    """Retries keep their handoff key, and extra copies are flagged and within the resend budget."""
    for delivery, requests in trace.iter_sent_deliveries():
        for request in requests:
            if request.handoff_key != delivery.get_handoff_key(delivery.cycle_by_attempt[request.attempt].generation):
                yield f"attempt {request.attempt} of {delivery.id} used the wrong handoff key {request.handoff_key}"
        has_bounced = any(request.receipt_kind == "bounced" for request in requests)
        if delivery.cycles[-1].generation > 1 and not (has_bounced or delivery.id in trace.history.new_copy_requests):
            yield f"{delivery.id} got a new handoff key without a bounce or a request for one"
        if len(requests) > 1:
            yield from _check_copy_counts(trace, delivery, [request for request in requests if request.is_copy])


def _check_copy_counts(trace, delivery, copies):
    channel, cycles = CHANNELS[delivery.intent["channel"]], delivery.cycle_by_attempt
    budgeted_copies = detectable_copies = copies
    if channel.deduplicates_for:
        # A request sent after its lease expired can fall outside any window. Only its worker's report can show that.
        is_late = delivery.was_sent_after_lease_expiry
        budgeted_copies = [copy for copy in copies if not is_late(copy)]
        detectable_copies = [copy for copy in copies if not is_late(copy) or delivery.was_reported(copy.attempt)]
    copy_count = _count_most_common(cycles[copy.attempt].generation for copy in detectable_copies)
    if copy_count > 1 and not trace.statuses[delivery.id].may_be_duplicated:
        yield f"{delivery.id} arrived {copy_count} times, but may_be_duplicated is False"
    if copy_count > 1 and channel is CHANNELS["deduplicating"]:
        yield f"{delivery.id} arrived {copy_count} times at a sink that deduplicates"
    copy_count = _count_most_common(cycles[copy.attempt].budget_position for copy in budgeted_copies)
    if copy_count > 1 + channel.retry.max_uncertain_resends and not channel.expects_repeats:
        yield f"{delivery.id} arrived {copy_count} times, which exceeds max_uncertain_resends"


def _count_most_common(values):
    return max(Counter(values).values(), default=0)


def check_attempt_preconditions(trace):
    """No attempt starts after a terminal event, an expiry, a suppression, a pause or the attempt limit."""
    for delivery in trace.deliveries.values():
        for cycle in delivery.cycles:
            if delivery.count_budgeted_attempts(cycle) > MAX_ATTEMPTS:
                yield f"{delivery.id} exceeded max_attempts"
            for start in cycle.attempt_starts:
                if reason := _find_blocking_reason(trace, delivery, cycle, start):
                    yield f"attempt {start.data['attempt']} of {delivery.id} started after {reason}"
        for cancel in trace.history.cancels.get(delivery.id, ()):
            if cancel.result != "too-late" and _has_attempt_after_cancel(delivery, cancel):
                yield f'{delivery.id} was attempted after cancel returned "{cancel.result}"'


def _has_attempt_after_cancel(delivery, cancel):
    retry_positions = (event.position for event in delivery.list_events("retry-authorized"))
    next_retry = min((position for position in retry_positions if position > cancel.head_before), default=inf)
    return any(cancel.head_after < start.position < next_retry for start in delivery.attempt_starts.values())


def _find_blocking_reason(trace, delivery, cycle, start):
    """Return the condition that should have prevented the attempt-started event `start`, or None."""
    attempt = start.data["attempt"]
    if cycle.terminal_event and cycle.terminal_event.position < start.position:
        return f"it was {cycle.terminal_event.type}"
    if trace.was_paused(delivery.intent["channel"], start.position):
        return "its channel was paused"
    earlier_events = [event for event in delivery.events if event.position < start.position] if attempt > 1 else ()
    for event in earlier_events:
        if event.type == "sink-accepted" and event.generation == cycle.generation:
            return "the sink had accepted it"
        is_previous_failure = event.type == "attempt-failed" and event.data["attempt"] == attempt - 1
        is_automatic_retry = start is not cycle.attempt_starts[0]
        if is_previous_failure and is_automatic_retry and event.data["outcome"] in _PERMANENT_FAILURES:
            return f"the outcome {event.data['outcome']}"
    # A claim that no worker received caused no request.
    if claim := trace.history.claims.get((delivery.id, attempt)):
        if claim.decided_at_ms >= cycle.expires_at_ms:
            return "its expiry"
        if trace.was_suppressed(claim.to, delivery.intent, start.position):
            return "its recipient was suppressed"
    return None


def check_history_accuracy(trace):
    """Statuses, events and the results of commands agree with what the sink received."""
    for delivery in trace.deliveries.values():
        requests, status = trace.requests.get(delivery.id, ()), trace.statuses[delivery.id]
        current_requests = [request for request in requests if request.handoff_key == status.handoff_key]
        if status.status == "sent-to-provider" and not any(request.is_accepted for request in current_requests):
            yield f"{delivery.id} has status sent-to-provider, but the sink never accepted it"
        if status.status == "delivered" and "delivered" not in {request.receipt_kind for request in current_requests}:
            yield f"{delivery.id} has status delivered, but the sink never delivered it"
        if not status.may_have_arrived and trace.has_arrived(delivery):
            yield f"{delivery.id} arrived, but may_have_arrived is False"
        for event in delivery.events:
            if contradiction := _find_contradiction(trace, delivery, event, requests):
                yield f"{delivery.id}: {event.type} at position {event.position} {contradiction}"
        for cancel in trace.history.cancels.get(delivery.id, ()):
            if cancel.result == "stopped" and trace.has_arrived(delivery, cancel.head_before):
                yield f'{delivery.id} arrived, but cancel returned "stopped"'
    for (id, attempt), outcome in trace.history.reported_outcomes.items():
        attempt_log = trace.statuses[id].attempt_log if id in trace.statuses else ()
        if [entry.outcome for entry in attempt_log[attempt - 1 : attempt]] != [outcome]:
            yield f"attempt {attempt} of {id} was reported as {outcome}, but attempt_log differs"


def _find_contradiction(trace, delivery, event, requests):
    """Return how `event` contradicts the sink's `requests`, or None."""
    accepted_requests = (request for request in requests if request.is_accepted)
    match event.type:
        case "sink-accepted":
            key = delivery.get_handoff_key(event.generation)
            earlier_requests = (request for request in accepted_requests if request.head_position < event.position)
            if not any(request.handoff_key == key for request in earlier_requests):
                return "has no earlier accepted request"
        case "attempt-failed":
            if any(request.attempt == event.data["attempt"] for request in accepted_requests):
                return "refers to a request that the sink accepted"
        case "dead-lettered" | "expired" | "suppressed" | "cancelled":
            allows_arrival = event.data.get("may_have_arrived") or event.data.get("may_still_arrive")
            if not allows_arrival and trace.has_arrived(delivery, event.position):
                return "states that nothing arrived"
    return None


def check_liveness(trace):
    """After the faults stop, every delivery reaches a terminal status and every identifiable receipt is matched."""
    for id, status in trace.statuses.items():
        if status.status not in _TERMINAL_STATUSES or any(attempt.outcome is None for attempt in status.attempt_log):
            yield f"{id} is still {status.status}, waiting for {status.waiting_for}"
        elif trace.deliveries[id].cycles[-1].terminal_event is None:
            yield f"{id} has status {status.status}, but no terminal event"
    for id, requests in trace.requests.items():
        for request in requests:
            if request.receipt_has_handoff_key and id in trace.deliveries and not trace.has_receipt(id, request):
                yield f'the receipt "{request.receipt_kind}" was never recorded for {id}'


def check_view_consistency(trace):
    """The log verifies, and the views and the schedule equal a replay of it."""
    if trace.statuses.keys() != trace.deliveries.keys():
        yield "the listed deliveries differ from those in the log"
    yield from map(str, trace.ledger.verify().problems)
    # `verify` has compared the views with a replay. For a short log, a rebuild is a cheap independent check.
    if trace.event_count < MAX_REBUILD_EVENTS:
        yield from _check_rebuild(trace.ledger)


def _check_rebuild(ledger):
    live_rows = read_view_rows(ledger)
    if restored_count := ledger.rebuild().schedule_rows_restored:
        yield f"a rebuild changed {restored_count} rows of the schedule"
    for table, rows in read_view_rows(ledger).items():
        if rows != live_rows[table]:
            yield f"the rebuilt table {table} differs"


PROMISE_CHECKS = frozendict(
    {
        "promise 1": check_durability,
        "promise 2": check_write_ahead_logging,
        "promise 3": check_duplicates,
        "promise 4": check_attempt_preconditions,
        "promise 5": check_history_accuracy,
        "promise 6": check_liveness,
        "promise 7": check_view_consistency,
        "promise 8": check_isolation,
        "promise 9": check_scope,
        "promise 10": check_commands,
    }
)
