"""Promise 9: a suppression reaches exactly as far as its evidence."""

from tests.simulation.suppression_model import OPERATOR_SOURCES, OptIn


def check_scope(trace):
    """No delivery is suppressed beyond the scope of its evidence, and none that it covers is sent."""
    model = trace.suppression_model
    for delivery, to, position in iter_suppressions(trace):
        trace.judged_counts["promise 9, suppressed deliveries"] += 1
        given = model.list_given_evidence(to, position)
        if not any(evidence.scope.covers_intent(delivery.intent) for evidence in given):
            sources = ", ".join(sorted({evidence.source for evidence in given})) or "none"
            yield f"{delivery.id} was suppressed beyond the scope of the evidence for its address ({sources})"
        elif was_lifted_by(OptIn, model, delivery, to, position):
            yield f"{delivery.id} was suppressed after its recipient opted in"
    for delivery, to, position in iter_attempts(trace):
        trace.judged_counts["promise 9, attempts after an opt-in"] += was_lifted_by(
            OptIn, model, delivery, to, position
        )
        in_force = [item for item in model.list_certain_evidence(to, position) if item.source not in OPERATOR_SOURCES]
        trace.judged_counts["promise 9, attempts to an address with evidence in force"] += bool(in_force)
        for evidence in in_force:
            if evidence.scope.covers_intent(delivery.intent):
                yield f"{delivery.id} was attempted although the evidence {evidence.source} covers it"


def iter_suppressions(trace):
    """Yield the delivery, the address and the position of each suppression that its own outcome does not explain."""
    for delivery in trace.deliveries.values():
        for cycle in delivery.cycles:
            if (event := cycle.terminal_event) and event.type == "suppressed":
                requests = trace.requests.get(delivery.id, ())
                attempts = {start.data["attempt"] for start in cycle.attempt_starts}
                if event.data["cause"] not in {
                    request.outcome.kind for request in requests if request.attempt in attempts
                }:
                    yield delivery, trace.get_address(delivery, event.position), event.position


def iter_attempts(trace):
    """Yield the delivery, the address and the position of each attempt to an address that ever had evidence."""
    for (id, attempt), claim in trace.history.claims.items():
        has_evidence = claim.to in trace.suppression_model.evidence_by_address
        if has_evidence and (start := trace.deliveries[id].attempt_starts.get(attempt)):
            yield trace.deliveries[id], claim.to, start.position


def was_lifted_by(lift_class, model, delivery, to, position):
    """Return whether all the evidence that covers `delivery` had been lifted, some of it by a `lift_class`."""
    return any(isinstance(lift, lift_class) for lift in model.list_certain_lifts(to, delivery.intent, position))
