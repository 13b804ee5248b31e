"""Compares the Ledger with a model of the documented rules that shares no code with it."""

from dataclasses import dataclass, field
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from sendbook import Breaker, Channel, Conflict, IllegalTransition, Outcome, OutcomeKind, Retry
from sendbook.commands.unit_of_work import run_command
from sendbook.ledger.domain.attempts import release_attempt
from sendbook.ledger.domain.delivery import Delivery
from tests.support.internals import get_store

MAX_ATTEMPTS = 3
LIFETIME_HOURS = 5
KEYS, ADDRESSES = st.sampled_from("abc"), st.sampled_from(["ana", "bo"])
STATUS_BY_TERMINAL_OUTCOME = {
    "invalid-address": "failed",
    "mailbox-full": "failed",
    "undeliverable": "failed",
    "content-rejected": "failed",
    "opted-out": "suppressed",
    "policy": "suppressed",
}
OUTCOMES = st.sampled_from(["transient", "uncertain", "accepted", "transient", "uncertain", *OutcomeKind])


@dataclass
class DeliveryModel:
    """`outcomes` are those since the last manual retry, with None for an attempt in flight."""

    to: str
    body: str
    remaining_hours: int = LIFETIME_HOURS
    outcomes: list = field(default_factory=list)
    earlier_outcomes: list = field(default_factory=list)
    generation: int = 1
    in_backoff: bool = False
    terminal_status: str | None = None
    evidence: set = field(default_factory=set)
    discarded: bool = False

    @property
    def in_flight(self):
        return None in self.outcomes

    @property
    def is_open(self):
        return not (self.terminal_status or self.evidence)

    @property
    def status(self):
        if self.discarded:
            return "cancelled"
        for kind, status in (("bounced", "failed"), ("delivered", "delivered"), ("accepted", "sent-to-provider")):
            if kind in self.evidence:
                return status
        if self.terminal_status or self.in_flight:
            return self.terminal_status or "sending"
        return "uncertain" if "uncertain" in self.outcomes else "delayed" if self.outcomes else "queued"

    def end_attempt(self, outcome, in_backoff):
        self.outcomes[-1], self.in_backoff = outcome, in_backoff
        if outcome in ("accepted", "duplicate"):
            self.evidence.add("accepted")
        if self.is_open:
            is_exhausted = len(self.outcomes) == MAX_ATTEMPTS or self.outcomes.count("uncertain") == 2
            if outcome in STATUS_BY_TERMINAL_OUTCOME:
                self.terminal_status = STATUS_BY_TERMINAL_OUTCOME[outcome]
            elif is_exhausted:
                self.terminal_status = "failed"
            elif self.remaining_hours <= 0:
                self.terminal_status = "expired"


class LedgerStateMachine(RuleBasedStateMachine):
    """Each example has its own channel and tenant. One hour exceeds every lease and backoff."""

    def __init__(self, open_ledger, clock, name):
        super().__init__()
        channel = Channel(
            retry=Retry(max_attempts=MAX_ATTEMPTS, expire_after=f"{LIFETIME_HOURS}h"), breaker=Breaker(failures=0)
        )
        self.ledger, self.clock, self.name = open_ledger(channels={name: channel}), clock, name
        self.tenant_scope = {"tenant": name}
        self.models, self.claims, self.suppressed_addresses = {}, {}, set()

    def teardown(self):
        for key in self.models:
            self.ledger.cancel(key, **self.tenant_scope)
        self.ledger.report_many((claim, Outcome.transient("x")) for claim in self.claims.values())
        self.ledger.close()

    @initialize()
    def send_initial_messages(self):
        for key, to in zip("ab", ("ana", "bo"), strict=True):
            self.send_message(key, to, "hello")

    @rule(key=KEYS, to=ADDRESSES, body=st.sampled_from(["hello", "bye"]))
    def send_message(self, key, to, body):
        model = self.models.get(key)
        row = {"key": key, "channel": self.name, "to": to, "body": body, **self.tenant_scope}
        if model and (model.to, model.body) != (to, body):
            with pytest.raises(Conflict):
                self.ledger.send(row)
        else:
            assert self.ledger.send(row).duplicate == bool(model)
            self.models.setdefault(key, DeliveryModel(to, body))

    @rule()
    def claim_due_deliveries(self):
        expected = {}
        for key, model in self.models.items():
            if model.is_open and not (model.in_flight or model.in_backoff):
                if model.remaining_hours <= 0 or model.to in self.suppressed_addresses:
                    model.terminal_status = "expired" if model.remaining_hours <= 0 else "suppressed"
                    continue
                model.outcomes.append(None)
                expected[key] = (len(model.earlier_outcomes) + len(model.outcomes), model.generation, model.body)
        claims = {}
        while claimed := self.ledger.claim(self.name, 10):
            claims |= {claim.message.key: claim for claim in claimed}
        assert {key: get_attempt_generation_and_body(claim.message) for key, claim in claims.items()} == expected
        self.claims |= claims

    @precondition(lambda self: self.claims)
    @rule(data=st.data(), outcome=OUTCOMES, should_advance_time=st.booleans())
    def report_result(self, data, outcome, should_advance_time):
        key = data.draw(st.sampled_from(sorted(self.claims)))
        self.ledger.report(self.claims.pop(key), Outcome(OutcomeKind(outcome), "x", blocks_address=False))
        self.models[key].end_attempt(outcome, in_backoff=True)
        if should_advance_time:
            self.advance_time(1)

    @precondition(lambda self: self.claims)
    @rule(data=st.data())
    def release_claim(self, data):
        """Do what a worker does with a prefetched claim that it could not start."""
        key = data.draw(st.sampled_from(sorted(self.claims)))
        if self.models[key].evidence:
            return  # No receipt can exist for a claim that was never sent.
        claim = self.claims.pop(key)

        def decide_events(unit_of_work):
            delivery = unit_of_work.load_aggregate(Delivery, claim.id)
            event = release_attempt(delivery, claim.message.attempt, delivery.release_count)
            unit_of_work.append_event(delivery, event)

        run_command(get_store(self.ledger), decide_events)
        self.models[key].outcomes.pop()

    @rule(hours=st.sampled_from([1, 1, LIFETIME_HOURS]))
    def advance_time(self, hours):
        self.clock.advance(f"{hours}h")
        self.claims.clear()
        for model in self.models.values():
            model.remaining_hours, model.in_backoff = model.remaining_hours - hours, False
            if model.in_flight:
                model.end_attempt("uncertain", in_backoff=False)
        self.claim_due_deliveries()

    @rule(key=KEYS)
    def cancel_delivery(self, key):
        if model := self.models.get(key):
            result = self.ledger.cancel(key, **self.tenant_scope)
            if "bounced" in model.evidence and (model.terminal_status or not model.in_flight):
                model.discarded = True
                assert result != "too-late"
            elif model.evidence or model.terminal_status in ("expired", "suppressed"):
                assert result == "too-late"
            else:
                model.terminal_status = "cancelled"
                if model.generation == 1:
                    unresolved_outcomes = {None, "uncertain"} & {*model.earlier_outcomes, *model.outcomes}
                    assert result == ("may-still-arrive" if unresolved_outcomes else "stopped")

    @rule(key=KEYS, new_copy=st.booleans())
    def retry_delivery(self, key, new_copy):
        if not (model := self.models.get(key)):
            return
        try:
            retried = self.ledger.retry(key, new_copy=new_copy, **self.tenant_scope).result == "retrying"
        except IllegalTransition:
            retried = False
        is_already_accepted = model.evidence and "bounced" not in model.evidence and not new_copy
        is_suppressed = model.to in self.suppressed_addresses
        assert retried == (not (model.is_open or model.in_flight or is_suppressed or is_already_accepted))
        if retried:
            generation = model.generation + bool(new_copy or model.evidence)
            self.models[key] = DeliveryModel(
                model.to, model.body, earlier_outcomes=model.earlier_outcomes + model.outcomes, generation=generation
            )

    @rule(key=KEYS, kind=st.sampled_from(["accepted", "delivered", "bounced"]))
    def receive_receipt(self, key, kind):
        if (model := self.models.get(key)) and model.outcomes:
            self.ledger.receipt(kind=kind, id=self.ledger.status(key, **self.tenant_scope).handoff_key)
            model.evidence |= {kind, "accepted"}

    @rule(to=ADDRESSES)
    def suppress_or_lift(self, to):
        self.suppressed_addresses ^= {to}
        if to in self.suppressed_addresses:
            assert self.ledger.suppress(to, **self.tenant_scope) == "suppressed"
        else:
            assert self.ledger.unsuppress(to, **self.tenant_scope) == "lifted"

    @invariant()
    def assert_statuses_match_model(self):
        actual = {
            status.key: (status.status, [attempt.outcome for attempt in status.attempt_log])
            for status in self.ledger.list(**self.tenant_scope)
        }
        assert actual == {
            key: (model.status, model.earlier_outcomes + model.outcomes) for key, model in self.models.items()
        }


def get_attempt_generation_and_body(message):
    return message.attempt, int(message.handoff_key.partition("-")[2] or 1), message.body


@pytest.mark.parametrize("examples", [8, pytest.param(60, marks=pytest.mark.slow)])
def test_ledger_matches_independent_model(open_ledger, clock, examples):
    names = (f"run{number}" for number in count())
    run_state_machine_as_test(
        lambda: LedgerStateMachine(open_ledger, clock, next(names)),
        settings=settings(max_examples=examples, stateful_step_count=30),
    )
