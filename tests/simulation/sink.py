"""The simulated providers. Their record of requests is the ground truth against which the ledger is checked."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from sendbook import Message, Outcome
from tests.simulation.process import Crash
from tests.simulation.settings import CHANNELS, MAX_CLOCK_SETBACK_MS, ROUND_MS, SLOW_CHANNEL

_FAILURES = (
    *[Outcome.transient("503", "try later")] * 8,
    Outcome.rate_limited("429", retry_after=20),
    Outcome.rate_limited("429", retry_after=1e12),
    Outcome.channel_fault("401"),
    Outcome.invalid_address("550"),
    Outcome.content_rejected("422"),
    Outcome.opted_out("410"),
    Outcome.opted_out("STOP", all_categories=True),
    Outcome.mailbox_full("552"),
    Outcome.undeliverable("554"),
    Outcome.policy("blocked"),
    *[Outcome.uncertain("timeout")] * 4,
)


class PoisonCrash(Crash):
    """Sending a message terminated its worker."""


class Response(NamedTuple):
    outcome: Outcome | None
    latency_ms: int = 0


class PendingReceipt(NamedTuple):
    """The `fields` of a receipt, and the message that it concerns. `message` is None if it concerns only an address."""

    fields: dict
    message: Message | None


@dataclass(slots=True)
class Request:
    attempt: int
    handoff_key: str
    to: str
    body: str
    head_position: int
    """The log's last position when the request arrived."""
    outcome: Outcome | None = None
    is_accepted: bool = False
    is_copy: bool = False
    """Whether it was accepted and not deduplicated, so that a copy went to the recipient."""
    receipt_kind: str | None = None
    """The kind of its final receipt, if it has one: "delivered" or "bounced"."""
    receipt_has_handoff_key: bool = False


class Sink:
    def __init__(self, random, clock):
        self._random = random
        self._clock = clock
        self._accepted_at_ms = {}
        self.requests = defaultdict(list)
        self.pending_receipts = []
        self.failure_rate = 0.0
        self.faults = []

    def handle_send(self, message, head_position):
        """Return the Response to `message`. Raise PoisonCrash if sending it terminates the worker."""
        fault = self.faults and next((fault for fault in self.faults if fault.affects_message(message)), None)
        if fault and fault.kind == "poison message":
            raise PoisonCrash
        request = Request(message.attempt, message.handoff_key, message.to, message.body, head_position)
        self.requests[message.id].append(request)
        if fault and fault.outcome:
            request.outcome = fault.outcome
            return Response(fault.outcome, fault.latency_ms)
        request.outcome = self._choose_outcome(message, request)
        return Response(request.outcome, ROUND_MS if message.channel == SLOW_CHANNEL else 0)

    def _choose_outcome(self, message, request):
        sample = self._random.random()
        if sample < self.failure_rate * 0.7:
            return self._random.choice(_FAILURES)
        outcome = self._accept_request(message, request)
        return Outcome.uncertain("reply-lost") if sample < self.failure_rate else outcome

    def handle_lookup(self, message):
        sample = self._random.random()
        if sample < self.failure_rate:
            # The provider's index can lag, so a miss does not prove that the message is absent.
            return None if sample < self.failure_rate / 2 else Outcome.transient("503")
        return Outcome.accepted() if message.handoff_key in self._accepted_at_ms else None

    def _accept_request(self, message, request):
        request.is_accepted = True
        if self._is_duplicate(message):
            return Outcome.duplicate() if self._random.random() < 0.5 else Outcome.accepted()
        self._accepted_at_ms[message.handoff_key] = self._clock.max_ms
        request.is_copy = True
        if not CHANNELS[message.channel].confirms:
            return Outcome.accepted()
        provider_id = f"{message.id}.{message.attempt}"
        self._queue_receipts(message, request, provider_id)
        return Outcome.accepted(provider_id)

    def _is_duplicate(self, message):
        window_ms = CHANNELS[message.channel].promises.deduplicates_for_ms
        accepted_at_ms = self._accepted_at_ms.get(message.handoff_key)
        if not window_ms or accepted_at_ms is None:
            return False
        # The sink's clock is monotonic and the ledger's is not, so keys are kept longer by the maximum difference.
        return self._clock.max_ms < accepted_at_ms + window_ms + MAX_CLOCK_SETBACK_MS

    def _queue_receipts(self, message, request, provider_id):
        random = self._random
        if random.random() > 0.05 + 3 * self.failure_rate:
            return
        kind = "bounced" if random.random() < 0.3 else "delivered"
        cause = random.choice(("invalid-address", "undeliverable", "policy")) if kind == "bounced" else None
        final_receipt = {"kind": kind, "cause": cause}
        receipts = [final_receipt, *({"kind": other} for other in ("accepted", "delayed") if random.random() < 0.2)]
        if kind == "delivered" and random.random() < 0.2:
            receipts.append({"kind": random.choice(("complained", "opted-out"))})
        for receipt in receipts:
            receipt |= {"channel": message.channel, "provider_id": provider_id}
            if random.random() < 0.6:
                receipt["id"] = message.handoff_key
            self.pending_receipts += [PendingReceipt(receipt, message)] * random.choice((1, 1, 2))
        request.receipt_kind, request.receipt_has_handoff_key = kind, "id" in final_receipt
