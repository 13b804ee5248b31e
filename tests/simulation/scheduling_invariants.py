"""Checks of leases, ordering keys and fallbacks. Each takes a RunTrace, and yields a message for each violation."""

# After any of these events, a chain may have a valid reason not to continue.
_CHAIN_ENDING_TYPES = frozenset({"attempt-uncertain", "receipt-recorded", "cancelled", "content-erased"})


def check_leases(trace):
    """A renewed lease is not reaped before it ends."""
    for (id, attempt), renewals in trace.history.renewals.items():
        expiry = trace.deliveries[id].find_lease_expiry(attempt) if id in trace.deliveries else None
        lease_ends_ms = [
            renewal.lease_end_ms for renewal in renewals if expiry and renewal.head_after < expiry.position
        ]
        if lease_ends_ms and (remaining_ms := lease_ends_ms[-1] - expiry.recorded_at_ms) > 0:
            yield f"attempt {attempt} of {id} was reaped {remaining_ms} ms before its lease ended"


def check_ordering(trace):
    """The deliveries of an ordering group start one at a time, in order of sequence and then of due time."""
    for group in trace.ordering_groups:
        for member in group:
            if member.cycle.attempt_starts:
                yield from _check_first_attempt(trace, member, group)


def _check_first_attempt(trace, member, group):
    start = member.cycle.attempt_starts[0]
    claim = trace.history.claims.get((member.id, start.data["attempt"]))
    for other in group:
        if other.id != member.id and other.cycle.is_open_at(start.position):
            if other.cycle.attempt_starts and other.cycle.attempt_starts[0].position < start.position:
                yield f"{member.id} started while {other.id} was in progress"
            elif other.rank < member.rank and claim and other.cycle.start_position <= claim.head_before:
                reason = "has a lower sequence" if other.sequence < member.sequence else "was due earlier"
                yield f"{member.id} started before {other.id}, which {reason}"


def check_fallbacks(trace):
    """A step opens only when no other is in progress and, if it requires so, none has arrived."""
    for delivery in (delivery for delivery in trace.deliveries.values() if "fallback" in delivery.intent):
        others = [other for other in trace.list_siblings(delivery) if other is not delivery]
        for event in delivery.list_events("fallback-started"):
            previous_cycle = [cycle for cycle in delivery.cycles if cycle.start_position < event.position][-1]
            if event.data["expires_at"] > previous_cycle.expires_at_ms:
                yield f"the fallback {delivery.id} started with a later expiry than its status had shown"
            for other in others:
                if any(cycle.attempt_starts and cycle.is_open_at(event.position) for cycle in other.cycles):
                    yield f"the fallback {delivery.id} started while {other.id} was in progress"
                if delivery.intent["fallback"] == "if-not-arrived" and trace.has_arrived(other, event.position):
                    yield f"the fallback {delivery.id} started although {other.id} arrived"
        if trace.statuses[delivery.id].cause == "timed-out" and _should_have_resumed(delivery, others):
            yield f"{delivery.id} timed out, and did not resume when every other step had failed"


def _should_have_resumed(delivery, others):
    """Return whether all of `others` were dead-lettered before the expiry of `delivery`, with no possible arrival."""
    for other in others:
        event = other.cycles[-1].terminal_event
        if event is None or event.type != "dead-lettered" or event.recorded_at_ms >= delivery.cycles[-1].expires_at_ms:
            return False
    return _CHAIN_ENDING_TYPES.isdisjoint(event.type for step in (delivery, *others) for event in step.events)


SCHEDULING_CHECKS = frozendict(leases=check_leases, ordering=check_ordering, fallback=check_fallbacks)
