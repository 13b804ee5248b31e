"""Promise 10: a command that reports success had that effect, on no more than it previewed."""

from bisect import bisect
from collections import defaultdict
from functools import partial
from itertools import starmap
from math import inf

from tests.simulation.scope import iter_attempts, iter_suppressions, was_lifted_by
from tests.simulation.suppression_model import OPERATOR_SOURCES, Unsuppress


def check_commands(trace):
    """Each result that the ledger returned agrees with the log and with what the sink received afterwards."""
    changes = _collect_changes(trace)
    for check in (_check_suppress, _check_unsuppress, _check_pause, _check_resume, _check_keys):
        yield from check(trace)
    for check in (_check_cancel, _check_retry, _check_bulk_commands, _check_erase):
        yield from check(trace, changes)


def _collect_changes(trace):
    """Return by actor the events that it caused, each with its delivery."""
    changes = defaultdict(list)
    for delivery in trace.deliveries.values():
        for event in delivery.events:
            if "actor" in event.data:
                changes[event.data["actor"]].append((delivery, event))
    return changes


def _list_confirmed_calls(trace, name):
    return [call for call in trace.history.calls[name] if call.is_confirmed]


def _check_suppress(trace):
    def is_suppressed_by_operator(delivery, to, position):
        in_force = trace.suppression_model.list_certain_evidence(to, position)
        return any(item.source in OPERATOR_SOURCES and item.scope.covers_intent(delivery.intent) for item in in_force)

    trace.judged_counts["promise 10, suppress"] += sum(starmap(is_suppressed_by_operator, iter_suppressions(trace)))
    for delivery, to, position in iter_attempts(trace):
        if is_suppressed_by_operator(delivery, to, position):
            yield f"{delivery.id} was attempted after suppress returned"


def _check_unsuppress(trace):
    was_unsuppressed = partial(was_lifted_by, Unsuppress, trace.suppression_model)
    trace.judged_counts["promise 10, unsuppress"] += sum(starmap(was_unsuppressed, iter_attempts(trace)))
    for delivery, to, position in iter_suppressions(trace):
        if was_unsuppressed(delivery, to, position):
            yield f"{delivery.id} was suppressed after unsuppress had lifted every suppression that covers it"


def _check_pause(trace):
    start_positions = defaultdict(list)
    for delivery in trace.deliveries.values():
        for channel in (delivery.intent["channel"], "*"):
            start_positions[channel] += [start.position for start in delivery.attempt_starts.values()]
    for positions in start_positions.values():
        positions.sort()
    for call in _list_confirmed_calls(trace, "pause"):
        channel = call.arguments["channel"]
        resumes = (other for other in trace.history.calls["resume"] if other.arguments["channel"] == channel)
        end_position = next((other.head_before for other in resumes if other.start_tick > call.end_tick), inf)
        trace.judged_counts["promise 10, pause"] += 1
        if bisect(start_positions[channel], call.head_after) != bisect(start_positions[channel], end_position):
            yield f'an attempt started on {channel} after pause returned "{call.result}"'


def _check_resume(trace):
    for call in _list_confirmed_calls(trace, "resume"):
        channel = call.arguments["channel"]
        if call.result == "resumed" or trace.was_paused(channel, call.head_before):
            trace.judged_counts["promise 10, resume"] += 1
            if call.result in ("resumed", "not-paused") and trace.was_paused(channel, call.head_after):
                yield f'{channel} was still paused after resume returned "{call.result}"'


def _check_cancel(trace, changes):
    for id, calls in trace.history.cancels.items():
        for call in calls if id in trace.deliveries else ():
            if call.result == "too-late":
                continue
            trace.judged_counts["promise 10, cancel"] += 1
            # A fallback step can open during the call.
            own_events = (event for delivery, event in changes[call.arguments["actor"]] if delivery.id == id)
            position = next((event.position for event in own_events), call.head_before)
            cycles = [cycle for cycle in trace.deliveries[id].cycles if cycle.start_position <= position]
            if cycles[-1].terminal_event is None or cycles[-1].terminal_event.position > call.head_after:
                yield f'{id} was still open after cancel returned "{call.result}"'


def _check_keys(trace):
    for call in _list_confirmed_calls(trace, "conflicting send"):
        first_id = trace.history.confirmed_ids[call.arguments["key"]][0]
        erasures = trace.deliveries[first_id].list_events("content-erased") if first_id in trace.deliveries else ()
        is_erased = any(event.position <= call.head_before for event in erasures)
        trace.judged_counts[f"promise 10, key reused with other content{' after erasure' * is_erased}"] += 1
        if call.result:
            yield f"a send of {call.arguments['key']} with other content reported success, and nothing was sent"
    for key, duplicate_flags in trace.history.send_results.items():
        if len(duplicate_flags) > 1:
            trace.judged_counts["promise 10, repeated key"] += 1
            if not all(duplicate_flags[1:]):
                yield f"a repeated send of {key} was reported as new"


def _check_retry(trace, changes):
    for call in _list_confirmed_calls(trace, "retry"):
        delivery, result = trace.deliveries[call.arguments["id"]], call.result.result
        events = [event for _, event in changes[call.arguments["actor"]] if event.type == "retry-authorized"]
        trace.judged_counts["promise 10, retry"] += 1
        if len(events) != (result == "retrying"):
            yield f'retry of {delivery.id} returned "{result}", and recorded {len(events)} retries'
        command_key = call.arguments["command_key"]
        earlier_retries = [
            trace.history.calls_by_actor[event.data["actor"]].arguments
            for event in delivery.list_events("retry-authorized")
            if event.position <= call.head_before
        ]
        repeated = [arguments for arguments in earlier_retries if command_key in (None, arguments.get("command_key"))]
        if result == "already-retried" and not repeated:
            yield f'retry of {delivery.id} returned "already-retried", but there was no such retry'
        to = call.arguments.get("to")
        if result == "already-retried" and to and to not in (arguments.get("to") for arguments in repeated):
            yield f'retry of {delivery.id} returned "already-retried", but did not correct its address'
        if result == "retrying" and command_key and repeated:
            yield f"{delivery.id} was retried twice with one command_key"
    for delivery in (delivery for delivery in trace.deliveries.values() if len(delivery.cycles) > 1):
        yield from _check_retried_attempts(trace, delivery)


def _check_retried_attempts(trace, delivery):
    """Check that the attempts after a retry go to the address that it gave, and not before the caller's `send_at`."""
    send_at_ms = delivery.intent.get("send_at", 0)
    retries = delivery.list_events("retry-authorized")
    trace.judged_counts["promise 10, retry before send_at"] += any(e.recorded_at_ms < send_at_ms for e in retries)
    for number, start in delivery.attempt_starts.items():
        if start.recorded_at_ms < send_at_ms:
            yield f"attempt {number} of {delivery.id} started before its send_at"
        calls = (trace.history.calls_by_actor[e.data["actor"]] for e in retries if e.position < start.position)
        addresses = [
            trace.get_target(delivery)["to"],
            *(call.arguments["to"] for call in calls if "to" in call.arguments),
        ]
        claim = trace.history.claims.get((delivery.id, number))
        if claim and claim.to != addresses[-1]:
            yield f"attempt {number} of {delivery.id} did not go to the address of its latest retry"


def _check_bulk_commands(trace, changes):
    changed_by_preview = defaultdict(list)
    for name, event_type in (("retry_all", "retry-authorized"), ("cancel_all", "cancelled")):
        for call in trace.history.calls[name]:
            preview = call.arguments["preview"]
            changed = [delivery for delivery, event in changes[call.arguments["actor"]] if event.type == event_type]
            trace.judged_counts["promise 10, deliveries changed by bulk commands"] += len(changed)
            trace.judged_counts["promise 10, bulk commands after later events"] += preview.head_after < call.head_before
            if call.is_confirmed:
                results = call.result.results
                reported_count = results["retrying"] + results["stopped"] + results["may-still-arrive"]
                if reported_count != len(changed):
                    yield f"{name} reported {reported_count} changes, and made {len(changed)}"
                if not results.total() == call.result.matched == preview.result.matched:
                    yield f"{name} has {results.total()} results after a preview of {preview.result.matched}"
            for delivery in changed:
                if not _was_failed(delivery, preview):
                    yield f"{name} changed {delivery.id}, which had not failed at its preview"
            all_changed = changed_by_preview[preview.start_tick]
            all_changed += changed
            if len(set(all_changed)) < len(all_changed):
                yield f"{name} changed a delivery twice for one preview"
            elif len(all_changed) > preview.result.matched:
                yield f"{name} changed {len(all_changed)} deliveries after a preview of {preview.result.matched}"


def _was_failed(delivery, preview):
    """Return whether `delivery` was dead-lettered or had bounced at some point during the call `preview`."""
    failed_since = inf
    for event in delivery.events:
        if event.type == "dead-lettered" or (event.type == "receipt-recorded" and event.data["kind"] == "bounced"):
            failed_since = min(failed_since, event.position)
        elif event.type == "retry-authorized" and event.position <= preview.head_before:
            failed_since = inf
    return failed_since <= preview.head_after


def _check_erase(trace, changes):
    deliveries_by_address = defaultdict(list)
    for id in trace.notification_by_id if trace.history.calls["erase"] else ():
        deliveries_by_address[trace.get_target(trace.deliveries[id])["to"]].append(trace.deliveries[id])
    for call in _list_confirmed_calls(trace, "erase"):
        tenant, position = call.arguments["tenant"], call.arguments["position"]
        addressed = [d for d in deliveries_by_address[call.arguments["to"]] if tenant in (None, d.intent.get("tenant"))]
        max_position = call.head_before if position is None else position
        for delivery in (delivery for delivery in addressed if delivery.events[0].position <= max_position):
            if trace.get_address(delivery, call.head_after) != call.arguments["to"]:
                continue  # A retry corrected its address, so it belongs to someone else.
            trace.judged_counts["promise 10, erased deliveries"] += 1
            is_erased = any(event.position <= call.head_after for event in delivery.list_events("content-erased"))
            if not is_erased or trace.statuses[delivery.id].to is not None:
                yield f"{delivery.id} kept its content after erase returned"
            if any(start.position > call.head_after for start in delivery.attempt_starts.values()):
                yield f"{delivery.id} was attempted after erase returned"
        erased = {delivery for delivery, event in changes[call.arguments["actor"]] if event.type == "content-erased"}
        for delivery in sorted(erased - {*trace.list_siblings(d) for d in addressed}, key=lambda d: d.id):
            yield f"erase removed {delivery.id}, which belongs to another address or tenant"
        if call.result.deliveries != len(erased):
            yield f"erase reported {call.result.deliveries} deliveries, and erased {len(erased)}"
        if position is not None:
            for delivery in sorted(erased, key=lambda delivery: delivery.id):
                if delivery.events[0].position > position:
                    yield f"erase removed {delivery.id}, which was recorded after its preview"
