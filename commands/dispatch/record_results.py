"""Step 1 of the dispatch cycle: records the results of attempts and lookups, and the events that follow from them."""

from collections.abc import Sequence
from typing import NamedTuple

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.dispatch.circuit_breaker import close_probed_breakers
from sendbook.commands.dispatch.claim import Claim
from sendbook.commands.suppress import suppress_on_evidence
from sendbook.commands.unit_of_work import UnitOfWork
from sendbook.ledger.domain import attempts
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind, clean_text
from sendbook.ledger.domain.recipient import HARD_BOUNCE, OPTED_OUT

WORKER_STOPPED = "worker-stopped"
"""The code of an attempt that its worker aborted, which is no other party's fault."""
_SUPPRESSION_SOURCES = frozendict({OutcomeKind.INVALID_ADDRESS: HARD_BOUNCE, OutcomeKind.OPTED_OUT: OPTED_OUT})


class AttemptResult(NamedTuple):
    """`outcome` is None for a lookup that found nothing, and for a claim that is released."""

    claim: Claim
    outcome: Outcome | None
    duration_ms: int


def record_results(unit_of_work: UnitOfWork, policies: ChannelPolicies, results: Sequence[AttemptResult]) -> None:
    """Append each result, and then the next event of its delivery, such as an acknowledgement or a retry."""
    deliveries = _load_claimed_deliveries(unit_of_work, results)
    now_ms, jitter = unit_of_work.now_ms, unit_of_work.store.random.random
    for claim, outcome, duration_ms in results:
        delivery, attempt_number = deliveries[claim.id], claim.message.attempt
        capabilities = policies.get_capabilities(claim.message.channel)
        if claim.is_released:
            _release_claim(unit_of_work, delivery, claim)
        elif claim.is_lookup or outcome is None:
            for lookup_event in attempts.record_lookup(delivery, attempt_number, outcome, now_ms, jitter):
                unit_of_work.append_event(delivery, lookup_event)
        elif event := attempts.record_result(delivery, attempt_number, outcome, duration_ms, now_ms, capabilities):
            detail = clean_text(outcome.detail)
            unit_of_work.append_with_personal_data(delivery, event, {"detail": detail} if detail else None)
            if outcome.kind in _SUPPRESSION_SOURCES or delivery.attempts[attempt_number - 1].probe:
                _record_side_effects(unit_of_work, policies, delivery, claim, outcome)
        if next_event := attempts.decide_next_event(delivery, now_ms, capabilities, jitter):
            unit_of_work.append_event(delivery, next_event)


def _load_claimed_deliveries(unit_of_work: UnitOfWork, results: Sequence[AttemptResult]) -> dict[bytes, Delivery]:
    """Return the deliveries by ID, using the copies that the claims carry where possible."""
    ids = {claim.id: None for claim, _, _ in results}
    # If two claims carry the same delivery, one of the copies is stale.
    are_ids_unique = len(ids) == len(results)
    for claim, _, _ in results:
        if claim.delivery is not None and are_ids_unique:
            unit_of_work.track_aggregate(claim.delivery)
        # Appending mutates the copy, so a run after a version conflict must read the stream.
        claim.delivery = None
    return unit_of_work.load_aggregates(Delivery, ids)


def _release_claim(unit_of_work: UnitOfWork, delivery: Delivery, claim: Claim) -> None:
    """Make the delivery due again, unless the claim has been superseded."""
    if not claim.is_lookup:
        if event := attempts.release_attempt(delivery, claim.message.attempt, claim.release_count):
            unit_of_work.append_event(delivery, event)
    elif unit_of_work.store.schedule.filter_owned([claim.first_position], claim.owner):
        unit_of_work.write_set.expected_leases[claim.first_position] = claim.owner
        unit_of_work.release_lease(delivery)


def _record_side_effects(
    unit_of_work: UnitOfWork, policies: ChannelPolicies, delivery: Delivery, claim: Claim, outcome: Outcome
) -> None:
    """Close the breaker after a successful probe, and suppress an address that is invalid or has opted out."""
    message, attempt = claim.message, delivery.get_attempt(claim.message.attempt)
    if attempt.probe:
        close_probed_breakers(unit_of_work, message.channel, claim.destination, outcome.kind, attempt.party)
    policy, source = policies.get(message.channel), _SUPPRESSION_SOURCES.get(outcome.kind)
    if source and outcome.blocks_address and message.to and policy and policy.uses_address:
        suppress_on_evidence(
            unit_of_work, delivery, message.to, source, attempt.started_at, outcome.all_categories, policy
        )
