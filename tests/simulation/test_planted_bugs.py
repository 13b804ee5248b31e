"""Mutation tests of the checker: each bug is patched into the product alone, and must cause a specific violation."""

from dataclasses import replace

import pytest

from sendbook import Ledger, StoreUnavailable
from sendbook.commands import bulk, send
from sendbook.commands.dispatch import failure_counter
from sendbook.commands.dispatch.crash_isolation import CrashIsolation
from sendbook.commands.dispatch.dispatcher import Dispatcher
from sendbook.commands.dispatch.fair_shares import PriorityReserve
from sendbook.commands.unit_of_work import UnitOfWork
from sendbook.ledger.domain import attempts, fallback, interventions, receipt_rules, suppression_rules
from sendbook.ledger.domain import delivery as delivery_module
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.identity import IdFactory
from sendbook.ledger.domain.outcome import OutcomeKind
from sendbook.ledger.domain.recipient import Recipient
from sendbook.ledger.store.recorder import LogRecorder
from sendbook.ledger.store.schedule import Schedule
from sendbook.projections.views.deliveries import DeliveriesView
from sendbook.suppressions import SuppressRequest
from sendbook.worker.slots import ChannelSlots
from tests.simulation.runner import run_simulation
from tests.simulation.settings import SMALL

SEEDS = range(40)
PLANTED_BUGS = []


def register_bug(owner, name, check_name, expected_message):
    """Register a replacement for `owner.name`, which receives the original function and then its arguments.

    The check `check_name` must report a violation that contains `expected_message`.
    """

    def add_parameters(bug):
        PLANTED_BUGS.append(pytest.param(owner, name, bug, check_name, expected_message, id=bug.__name__))

    return add_parameters


@register_bug(attempts, "record_result", "promise 5", "attempt_log differs")
def record_result_without_fencing(record_result, delivery, attempt, *arguments):
    return record_result(delivery, len(delivery.attempts), *arguments)


@register_bug(Schedule, "renew_leases", "leases", "before its lease ended")
def skip_lease_renewal(renew_leases, schedule, first_positions, owner, until_ms):
    return schedule.filter_owned(first_positions, owner)


@register_bug(Dispatcher, "run_dispatch_cycle", "promise 3", "used the wrong handoff key")
def replace_handoff_key_on_retry(run_dispatch_cycle, *arguments):
    result = run_dispatch_cycle(*arguments)
    for claim in result.claims:
        claim.message.handoff_key += "r" * (claim.message.attempt - 1)
    return result


@register_bug(UnitOfWork, "commit", "promise 1", "is not in the log")
def confirm_send_without_commit(commit, unit_of_work):
    try:
        return commit(unit_of_work)
    except StoreUnavailable:
        if {row.type for row in unit_of_work.write_set.events} != {"intent-recorded"}:
            raise
        return True


@register_bug(Dispatcher, "run_dispatch_cycle", "promise 2", "was sent twice")
def dispatch_claim_twice(run_dispatch_cycle, *arguments):
    result = run_dispatch_cycle(*arguments)
    result.claims += [replace(claim, delivery=None) for claim in result.claims if claim.message.channel == "plain"]
    return result


@register_bug(LogRecorder, "append_write_set", "promise 4", "started after its channel was paused")
def skip_version_check_of_read_only_streams(append_write_set, recorder, write_set):
    written_positions = {row.first_position for row in write_set.events}.union(write_set.schedule_deletes)
    written_ids = {row.stream_id for row in write_set.events}
    write_set.expected_versions = {
        position: version for position, version in write_set.expected_versions.items() if position in written_positions
    }
    write_set.expected_absent = [id for id in write_set.expected_absent if id in written_ids]
    return append_write_set(recorder, write_set)


@register_bug(attempts, "expire_lease", "promise 5", "refers to a request that the sink accepted")
def record_expired_lease_as_failure(expire_lease, delivery, *arguments):
    return ev.AttemptFailed(attempt=delivery.in_flight.number, outcome=OutcomeKind.TRANSIENT, took_ms=0)


@register_bug(attempts, "has_resend_budget", "promise 3", "exceeds max_uncertain_resends")
def skip_resend_budget(has_resend_budget, *arguments):
    return True


@register_bug(attempts, "can_duplicate", "promise 3", "may_be_duplicated is False")
def skip_duplicate_flag(can_duplicate, *arguments):
    return False


@register_bug(attempts, "start_attempt", "promise 4", "started after its expiry")
def skip_expiry_check(start_attempt, delivery, now_ms, *arguments):
    return start_attempt(delivery, min(now_ms, max(delivery.due_at, delivery.expires_at - 1)), *arguments)


@register_bug(Recipient, "get_suppression_source", "promise 4", "its recipient was suppressed")
def skip_category_suppressions(get_suppression_source, recipient, tenant, category, **options):
    return get_suppression_source(recipient, tenant, None, **options)


@register_bug(interventions, "cancel_delivery", "promise 5", 'cancel returned "stopped"')
def report_every_cancel_as_stopped(cancel_delivery, *arguments):
    result, event = cancel_delivery(*arguments)
    return "stopped" if result == "may-still-arrive" else result, event


@register_bug(attempts, "record_lookup", "promise 5", "has no earlier accepted request")
def record_failed_lookup_as_hit(record_lookup, delivery, attempt, outcome, *arguments):
    return record_lookup(delivery, attempt, outcome and replace(outcome, kind=OutcomeKind.ACCEPTED), *arguments)


@register_bug(receipt_rules, "record_receipt", "promise 5", "the sink never")
def apply_receipt_to_later_generation(record_receipt, delivery, receipt, generation):
    return record_receipt(delivery, receipt, delivery.generation)


@register_bug(Schedule, "acquire_overdue_rows", "promise 6", "is still sending")
def skip_overdue_rows(acquire_overdue_rows, *arguments):
    return []


@register_bug(fallback, "_should_end_chain", "fallback", "started although")
def start_fallback_after_uncertain_attempt(should_end_chain, delivery):
    return should_end_chain(delivery) and not delivery.may_have_arrived


@register_bug(fallback, "_list_allowed_steps", "promise 8", "did not resume")
def abandon_timed_out_steps(list_allowed_steps, chain):
    return [step for step in list_allowed_steps(chain) if not step.is_timed_out]


@register_bug(LogRecorder, "append_write_set", "ordering", "which has a lower sequence")
def sort_ordering_groups_in_reverse(append_write_set, recorder, write_set):
    rows = write_set.schedule_inserts
    write_set.schedule_inserts = [row._replace(sequence=row.sequence and -row.sequence) for row in rows]
    return append_write_set(recorder, write_set)


@register_bug(DeliveriesView, "apply_batch", "promise 7", "the rebuilt table deliveries differs")
def make_view_depend_on_batch_boundaries(apply_batch, view, event_batch, tables):
    with pytest.MonkeyPatch.context() as patch:
        for transition in event_batch.transitions.values():
            if transition.previous_status:
                patch.setattr(transition, "cause", None)
        apply_batch(view, event_batch, tables)


@register_bug(failure_counter.ConsecutiveFailureCounter, "_count_failure", "promise 8", "beside full mailbox")
def count_recipient_failures_toward_channel_breaker(count_failure, counter, claim, outcome):
    message = replace(claim.message, to=claim.message.id)
    return count_failure(counter, replace(claim, message=message), replace(outcome, party=None))


@register_bug(PriorityReserve, "compute_reserved_count", "promise 8", "beside backlog")
def give_every_slot_to_highest_priority(compute_reserved_count, *arguments):
    return 0


@register_bug(ChannelSlots, "move_to_slow_pool", "promise 8", "beside hang")
def keep_hanging_sends_in_regular_slots(move_to_slow_pool, *arguments):
    return False


@register_bug(delivery_module, "compute_default_deadline", "promise 8", "was not tried in time")
def give_fallback_steps_no_time_budget(compute_default_deadline, start_at, expires_at, step_count):
    return expires_at


@register_bug(IdFactory, "compute_ordering_group", "promise 8", "was healthy but waited")
def share_ordering_groups_between_channels(compute_ordering_group, id_factory, tenant, ordering_key, *arguments):
    return compute_ordering_group(id_factory, tenant, ordering_key, "", "")


@register_bug(CrashIsolation, "_classify_resend", "promise 8", "the poison message")
def resend_lapsed_attempts_together(classify_resend, *arguments):
    return None


@register_bug(suppression_rules, "build_evidence_key", "promise 9", "beyond the scope of the evidence")
def widen_evidence_to_every_channel(build_evidence_key, *arguments):
    key = build_evidence_key(*arguments)
    return key._replace(scope=key.scope._replace(medium=None, channel=None, suppression_group=None))


@register_bug(suppression_rules, "build_evidence_key", "promise 9", "although the evidence")
def narrow_evidence_to_its_own_channel(build_evidence_key, source, evidence, *arguments):
    return build_evidence_key(source, evidence._replace(channel=evidence.channel._replace(medium=None)), *arguments)


@register_bug(suppression_rules, "record_opt_in", "promise 9", "after its recipient opted in")
def ignore_opt_ins(record_opt_in, *arguments):
    return []


@register_bug(SuppressRequest, "to_key", "promise 10", "after suppress returned")
def suppress_only_messages_without_tenant(to_key, request):
    key = to_key(request)
    return key._replace(scope=key.scope._replace(all_tenants=False))


@register_bug(suppression_rules, "lift_suppressions", "promise 10", "after unsuppress")
def record_lift_without_removing_suppression(lift_suppressions, *arguments):
    return [event.model_copy(update={"source": "other"}) for event in lift_suppressions(*arguments)]


@register_bug(bulk.BulkCommand, "__init__", "promise 10", "had not failed at its preview")
def ignore_position_of_preview(initialize, command, store, view_runner, query, position, progress):
    initialize(command, store, view_runner, query, None, progress)


@register_bug(send, "_record_repeated_key", "promise 10", "with other content reported success")
def treat_every_erased_key_as_duplicate(record_repeated_key, unit_of_work, intent, fingerprint):
    return record_repeated_key(unit_of_work, intent, None if isinstance(fingerprint, bytes) else fingerprint)


@register_bug(interventions, "authorize_retry", "promise 10", "before its send_at")
def ignore_send_at_on_retry(authorize_retry, delivery, request, *arguments):
    return authorize_retry(delivery, request, *arguments).model_copy(update={"due_at": request.due_at})


@register_bug(Ledger, "resume", "promise 10", "was still paused")
def report_channel_under_global_pause_as_resumed(resume, *arguments, **options):
    return resume(*arguments, **options).replace("still-paused", "resumed")


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name", "bug", "check_name", "expected_message"), PLANTED_BUGS)
def test_simulation_detects_planted_bug(owner, name, bug, check_name, expected_message, monkeypatch, tmp_path):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: bug(original, *arguments, **options))
    results = (run_simulation(str(tmp_path / f"{seed}.db"), seed, SMALL) for seed in SEEDS)
    messages = (message for result in results for message in result.violations.get(check_name, ()))
    assert any(expected_message in message for message in messages)
