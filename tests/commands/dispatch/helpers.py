"""A channel with destinations, and a worker whose cycles and sends a test runs step by step."""

from typing import override

from sendbook import Channel, Outcome
from sendbook.commands.dispatch.dispatcher import Capacity
from sendbook.commands.dispatch.record_results import AttemptResult
from sendbook.worker.slots import ChannelSlots
from sendbook.worker.tuning import WorkerTuning
from tests.support.internals import create_dispatcher, get_store


class UrlChannel(Channel):
    @override
    def destination(self, to):
        return to


def make_hook(key, to, **fields):
    return {"key": str(key), "channel": "hooks", "to": f"https://{to}", "body": "b", **fields}


def make_hooks(count, to, **fields):
    return [make_hook(f"{to}#{number}", to, **fields) for number in range(count)]


def list_breakers(ledger):
    return [hold for hold in ledger.holds() if hold.kind == "breaker"]


def list_claimed_keys(claims):
    return [claim.message.key for claim in claims]


def count_parked_rows(ledger):
    return get_store(ledger).database.fetch_rows("SELECT count(*) FROM sendbook_schedule WHERE parked")[0][0]


class SteppedWorker:
    """Has a real worker's dispatcher and slot rules, on the injected clock. Its sends hang until they are finished."""

    def __init__(self, ledger, clock):
        self.dispatcher = create_dispatcher(ledger)
        self.claims = []
        self._clock, self._results = clock, []
        self._units = {name: policy.concurrency for name, policy in self.dispatcher.policies.items()}

    def run_cycles(self):
        """Run dispatch cycles until one makes no progress, and return the new claims."""
        new_claims = []
        while True:
            free_slots = dict(self._units)
            for claim in self.claims:
                free_slots[claim.message.channel] -= not claim.is_in_slow_pool
            capacity = Capacity(free_slots, self.claims, slow_pool_units=self._units, can_defer_resends=True)
            results, self._results = self._results, []
            cycle = self.dispatcher.run_dispatch_cycle(results, capacity)
            self.claims += cycle.claims
            new_claims += cycle.claims
            if not (cycle.progressed or results):
                return new_claims

    def advance_clock(self, duration):
        """Advance the clock, renew the leases, and move the sends that have outlasted their slots."""
        self._clock.advance(duration)
        self.dispatcher.renew_leases(self.claims)
        for channel, unit in self._units.items():
            claims = [claim for claim in self.claims if claim.message.channel == channel]
            slots = ChannelSlots(self.dispatcher.policies[channel], WorkerTuning(), unit)
            slots.overflow_count = sum(claim.has_overflowed for claim in claims)
            for claim in claims:
                slots.move_to_slow_pool(claim, self._get_elapsed_ms(claim))

    def finish_claims(self, claims, outcome=None):
        for claim in list(claims):
            self.claims.remove(claim)
            self._results.append(AttemptResult(claim, outcome or Outcome.accepted(), self._get_elapsed_ms(claim)))

    def _get_elapsed_ms(self, claim):
        return self.dispatcher.store.database.get_time_ms() - claim.message.started_at_ms
