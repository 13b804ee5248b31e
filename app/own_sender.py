"""Claims and reports for an application that sends messages itself, in place of a worker."""

import threading
from collections.abc import Iterable, Mapping
from itertools import batched

from sendbook.channels.base import Channel
from sendbook.channels.redaction import redact_secrets
from sendbook.commands.dispatch.claim import Claim
from sendbook.commands.dispatch.dispatcher import Capacity, Dispatcher
from sendbook.commands.dispatch.record_results import AttemptResult
from sendbook.commands.drain_inbox import drain_inbox
from sendbook.commands.receipts import match_pending_receipts
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.outcome import Outcome
from sendbook.projections.engine.runner import ViewRunner


class OwnSender:
    """Thread-safe. All of its claims have the same lease owner."""

    def __init__(self, dispatcher: Dispatcher, view_runner: ViewRunner, channels: Mapping[str, Channel]) -> None:
        self._dispatcher = dispatcher
        self._store = dispatcher.store
        self._view_runner = view_runner
        self._channels = channels
        self._dispatch_lock = threading.Lock()
        self._served_until_ms: dict[str, int] = {}

    def claim_deliveries(self, channel: str, limit: int) -> list[Claim]:
        policies = self._dispatcher.policies
        if not 1 <= limit <= MAX_BATCH_ITEMS:
            raise InvalidInput(f"limit: must be from 1 to {MAX_BATCH_ITEMS}; got {limit}.")
        if channel not in policies:
            raise policies.build_unknown_channel_error(channel)
        drain_inbox(self._store, policies, None)
        with self._dispatch_lock:
            self._record_heartbeat(channel)
            while True:
                cycle = self._dispatcher.run_dispatch_cycle([], Capacity({channel: limit}))
                if cycle.claims or not cycle.progressed:
                    return cycle.claims

    def renew_claims(self, claims: Iterable[Claim]) -> list[Claim]:
        claims = list(claims)
        # The lease alone cannot distinguish an attempt from a later one with the same owner.
        deliveries = self._store.repository.get_deliveries(claim.id for claim in claims)
        current = [claim for claim in claims if claim.id in deliveries and claim.is_current(deliveries[claim.id])]
        return self._dispatcher.renew_leases(current)

    def report_outcomes(self, outcomes: Iterable[tuple[Claim, Outcome | None]]) -> None:
        now_ms = self._store.database.get_time_ms()
        results = [
            AttemptResult(claim, self._sanitize_outcome(claim, outcome), max(0, now_ms - claim.message.started_at_ms))
            for claim, outcome in outcomes
        ]
        for batch in batched(results, MAX_BATCH_ITEMS, strict=False):
            with self._dispatch_lock:
                self._dispatcher.run_dispatch_cycle(batch, None)
        # A receipt that names a provider ID may have arrived before its report.
        if any(result.outcome and result.outcome.provider_id for result in results):
            self._view_runner.advance_to_head()
            match_pending_receipts(self._store, self._dispatcher.policies)

    def _record_heartbeat(self, channel: str) -> None:
        """Register as serving `channel` for one lease, along with the other channels claimed within the last lease."""
        now_ms = self._store.database.get_time_ms()
        expires_at_ms = self._served_until_ms[channel] = now_ms + self._dispatcher.lease_ms
        served_channels = [name for name, until_ms in self._served_until_ms.items() if until_ms > now_ms]
        # A negative ID excludes this sender from the election of the maintenance leader.
        self._store.worker_registry.record_heartbeat(-self._dispatcher.owner, served_channels, now_ms, expires_at_ms)

    def _sanitize_outcome(self, claim: Claim, outcome: Outcome | None) -> Outcome | None:
        """Return `outcome` with the channel's secrets redacted. Only a lookup may report None."""
        if not isinstance(outcome, Outcome) and not (outcome is None and claim.is_lookup):
            actual = type(outcome).__name__
            raise InvalidInput(f"outcome: must be an Outcome, such as Outcome.accepted(); got {actual}.")
        channel = self._channels.get(claim.message.channel)
        if outcome and outcome.detail and channel:
            return outcome.with_detail(redact_secrets(channel, outcome.detail))
        return outcome
