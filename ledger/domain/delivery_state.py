"""The state of a delivery, and what can be derived from it. `Delivery` adds how events change it."""

from typing import NamedTuple

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.aggregate import Aggregate
from sendbook.ledger.domain.attempt import Attempt
from sendbook.ledger.domain.errors import IllegalTransition
from sendbook.ledger.domain.identity import get_delivery_id
from sendbook.ledger.domain.lifecycle import DECIDING, NEW, STANDBY, WAITING, Status
from sendbook.ledger.domain.outcome import RETRYABLE_OUTCOMES, OutcomeKind, Party
from sendbook.ledger.domain.receipt import ACCEPTANCE_RECEIPT_KINDS

TerminalEvent = ev.Acknowledged | ev.DeadLettered | ev.Expired | ev.Suppressed | ev.Cancelled
# The outcomes with which an attempt may have created a copy. None is an attempt in flight.
_POSSIBLE_COPY_OUTCOMES = frozenset({None, OutcomeKind.UNCERTAIN, OutcomeKind.ACCEPTED})
# Attribute lookups on an enum class are slow, and these members are on the hot path.
_QUEUED, _SENDING, _SENT = Status.QUEUED, Status.SENDING, Status.SENT
STATUS_BY_TERMINAL_TYPE = frozendict(
    {
        "dead-lettered": Status.FAILED,
        "expired": Status.EXPIRED,
        "suppressed": Status.SUPPRESSED,
        "cancelled": Status.CANCELLED,
    }
)
# A block or a timeout may concern the sender.
_PARTY_BY_BOUNCE_CAUSE: frozendict[str | None, Party | None] = frozendict(
    {"content-rejected": "message", "policy": None, "expired": None}
)


def get_bounce_party(cause: str | None) -> Party | None:
    """Return the party at fault for a bounce with `cause`, or None if it is unknown."""
    return _PARTY_BY_BOUNCE_CAUSE.get(cause, "recipient")


class Restore(NamedTuple):
    """The original of a restored ledger may have sent `generation` at or after `since`.

    `retry_count` is the number of manual retries before the restore.
    """

    since: int
    generation: int
    retry_count: int


class DeliveryState(Aggregate):
    """The state of one notification for one target. Times are milliseconds since the Unix epoch.

    `accepted`, `delivered` and `bounce_cause` describe the current generation, whatever the order of the evidence.

    Attributes:
        intent: The first event, with the channel, retry profile and other fixed properties.
        phase: The state in `lifecycle.TRANSITIONS`. Users see `status`, which also reflects the evidence.
        terminal_event: The event that closed the delivery, or None while it is open.
        recorded_at, updated_at: The times of the first and the latest event.
        due_at: When the next attempt, or the review of an uncertain one, is due.
        expires_at: No attempt starts at or after this time.
        fixed_expiry: The caller set `expires_at`, so a manual retry does not extend it.
        step_deadline: The end of a fallback step's time budget, or None if it has all the time until `expires_at`.
        step_review_at: When to check whether this fallback step should yield to one that timed out, or None.
        timeout_count: How often it has timed out as a fallback step.
        is_step_extended: Its time budget was restarted. Set only if there is a `step_deadline`.
        opened_position: The log position of the latest event that opened or reopened it, or 0 if there is none.
        pace: The ID of the bulk retry that reopened it, and that retry's interval in microseconds, or None.
        restore: Set if the ledger is a copy that was made while the delivery was open.
        attempts: Every attempt, in order.
        in_flight: The attempt that has no outcome yet, if any.
        release_count: The number of claims that were released unsent. Their attempt numbers are used again.
        first_current_attempt_index: The index in `attempts` at which the latest manual retry starts.
        generation: Starts at 1. A manual retry that sends a new copy increments it, which changes the handoff key.
        retry_command_digests: The digest of each manual retry's idempotency key, or None if it had no key.
        retry_argument_digests: The digest of each manual retry's arguments, or None if it was not recorded.
        accepted: The sink has the message.
        delivered: A receipt confirmed delivery.
        bounce_cause: The cause of the bounce, if there was one.
        receipts: The receipts of all generations, by identity.
        recipient_refused: A receipt reported a complaint or an opt-out.
        destination: The digest of the receiving server, for its circuit breaker. Empty if the channel has none.
        address_position: The log position of the event whose personal data has the current address.
        fallback_started: The delivery was opened as a fallback target.
        discarded: An operator cancelled it after it was dead-lettered.
        bounce_discarded: An operator cancelled it after it bounced.
        erased: Its content was erased.
        erased_ordering_group: Its ordering group, if it was erased during an attempt. Set only once `erased`.
        erased_fingerprint: The digest of its fingerprint, or None if none was kept. Set only once `erased`.
    """

    __slots__ = (
        *("intent", "phase", "terminal_event", "recorded_at", "updated_at", "due_at", "expires_at", "fixed_expiry"),
        *("attempts", "in_flight", "first_current_attempt_index", "generation", "retry_command_digests"),
        *("accepted", "delivered", "bounce_cause", "receipts", "recipient_refused"),
        *("destination", "address_position", "fallback_started", "discarded", "bounce_discarded"),
        *("erased", "erased_ordering_group", "erased_fingerprint", "release_count"),
        *("step_deadline", "timeout_count", "is_step_extended", "opened_position", "pace", "restore"),
        *("step_review_at", "retry_argument_digests"),
    )
    intent: ev.IntentRecorded
    recorded_at: int
    updated_at: int
    due_at: int
    expires_at: int
    fixed_expiry: bool
    destination: str
    address_position: int
    erased_ordering_group: bytes | None
    erased_fingerprint: bytes | None
    is_step_extended: bool

    def __init__(self, id: bytes) -> None:
        self.id = id
        self.first_position = self.version = self.first_current_attempt_index = self.release_count = 0
        self.timeout_count = self.opened_position = 0
        self.step_deadline: int | None = None
        self.step_review_at: int | None = None
        self.pace: tuple[int, int] | None = None
        self.restore: Restore | None = None
        self.phase = NEW
        self.terminal_event: TerminalEvent | None = None
        self.attempts: list[Attempt] = []
        self.in_flight: Attempt | None = None
        self.generation = 1
        self.retry_command_digests: tuple[bytes | None, ...] = ()
        self.retry_argument_digests: tuple[bytes | None, ...] = ()
        self.accepted = self.delivered = self.recipient_refused = False
        self.bounce_cause: str | None = None
        self.receipts: dict[bytes, ev.ReceiptRecorded] = {}
        self.fallback_started = self.discarded = self.bounce_discarded = self.erased = False

    @property
    def status(self) -> Status:
        if self.bounce_cause:
            return Status.CANCELLED if self.bounce_discarded else Status.FAILED
        if self.accepted:
            return Status.DELIVERED if self.delivered else _SENT
        if self.terminal_event:
            return STATUS_BY_TERMINAL_TYPE[self.terminal_event.type]
        if self.in_flight:
            return _SENDING
        if len(self.attempts) == self.first_current_attempt_index:
            return Status.DELAYED if self.phase is STANDBY else _QUEUED
        is_uncertain = any(attempt.outcome is OutcomeKind.UNCERTAIN for attempt in self.current_attempts)
        return Status.UNCERTAIN if is_uncertain else Status.DELAYED

    @property
    def cause(self) -> str | None:
        """The reason why the delivery ended without arriving, or None."""
        if self.accepted or self.terminal_event is None or isinstance(self.terminal_event, ev.Acknowledged):
            return self.bounce_cause
        return self.terminal_event.cause

    @property
    def current_attempts(self) -> list[Attempt]:
        """The attempts since the latest manual retry."""
        return self.attempts[self.first_current_attempt_index :]

    @property
    def may_have_arrived(self) -> bool:
        """True if the recipient may have a copy. A bounce rules out only one copy, of its own generation."""
        if self.accepted and not self.bounce_cause:
            return True
        copies = [a.generation for a in self.attempts if a.outcome in _POSSIBLE_COPY_OUTCOMES]
        if self.restore:
            copies.append(self.restore.generation)
        confirmed = {a.generation for a in self.attempts if a.outcome is OutcomeKind.DUPLICATE}
        confirmed.update(r.edition for r in self.receipts.values() if r.kind in ACCEPTANCE_RECEIPT_KINDS)
        bounced = {r.edition for r in self.receipts.values() if r.kind == "bounced"}
        return any(generation not in bounced or copies.count(generation) > 1 for generation in {*copies, *confirmed})

    @property
    def may_be_duplicated(self) -> bool:
        """True if the recipient may have two copies. A "duplicate" outcome does not rule out another resend's copy."""
        deduplicated = {a.generation for a in self.attempts if a.outcome is OutcomeKind.DUPLICATE}
        resends = (attempt for attempt in self.attempts if attempt.may_duplicate)
        return any(a.outcome in _POSSIBLE_COPY_OUTCOMES or a.generation not in deduplicated for a in resends)

    @property
    def handoff_key(self) -> str:
        """The idempotency key for the provider. It is constant within a generation."""
        return self.id.hex() if self.generation == 1 else f"{self.id.hex()}-{self.generation}"

    @property
    def sibling_ids(self) -> list[bytes]:
        """The IDs of all deliveries of the same notification, including this one, in target order."""
        return [get_delivery_id(self.id, index) for index in range(self.intent.targets)]

    @property
    def is_scheduled(self) -> bool:
        """True if the delivery needs a schedule row. A cancelled delivery does until its attempt in flight ends."""
        return self.in_flight is not None or self.phase is WAITING or self.phase is DECIDING

    @property
    def fallback_at(self) -> int | None:
        """When this fallback step times out. None if it has no time budget, or if it must not be abandoned."""
        if self.step_deadline is None or self.accepted or not self.is_scheduled:
            return None
        return None if self.is_fallback_unsafe else self.step_deadline

    @property
    def deadline_at(self) -> int:
        """When the schedule row is overdue: at `ends_at`, or earlier if a waiting fallback step is to be reviewed."""
        if self.step_deadline is None:
            return self.expires_at
        if self.step_review_at is None or self.phase is not WAITING or self.fallback_at is None:
            return self.ends_at
        return min(self.step_review_at, self.ends_at)

    @property
    def ends_at(self) -> int:
        """When the delivery ends unless an attempt is in flight: at its expiry, or earlier if it times out."""
        if self.step_deadline is None or (fallback_at := self.fallback_at) is None:
            return self.expires_at
        # Format 1 scheduled retries without regard to a time budget.
        return max(fallback_at, self.due_at) if self.phase is WAITING else fallback_at

    @property
    def is_fallback_unsafe(self) -> bool:
        """True if it may have arrived, and its notification does not allow another target to follow in that case."""
        return self.intent.fallback != "even-if-uncertain" and self.may_have_arrived

    @property
    def is_timed_out(self) -> bool:
        return isinstance(self.terminal_event, ev.Expired) and self.terminal_event.cause == "timed-out"

    @property
    def is_resumable(self) -> bool:
        """True if this fallback step timed out, and another attempt could still succeed."""
        if not self.is_timed_out or self.erased or self.accepted:
            return False
        attempts = self.current_attempts
        is_retryable = not attempts or attempts[-1].outcome in (*RETRYABLE_OUTCOMES, OutcomeKind.UNCERTAIN)
        return is_retryable and len(attempts) < self.intent.retry.max_attempts

    @property
    def can_open(self) -> bool:
        """True if its fallback chain may yet open or resume it."""
        return self.is_unused_fallback or self.is_resumable

    @property
    def is_restore_unresolved(self) -> bool:
        """True if it was restored, and no operator has accepted the risk of a duplicate by retrying it since."""
        return self.restore is not None and self.restore.retry_count == len(self.retry_command_digests)

    @property
    def handoff_generations(self) -> set[int]:
        """The generations that this ledger attempted, or that the original of a restored ledger may have."""
        generations = {attempt.generation for attempt in self.attempts}
        # A target on standby has no schedule row and no terminal event, so an acceptance could never close it.
        return generations | {self.restore.generation} if self.restore and self.phase is not STANDBY else generations

    @property
    def is_unused_fallback(self) -> bool:
        """True if this is a fallback target that can still be opened."""
        event = self.terminal_event
        was_skipped = isinstance(event, ev.Cancelled) and event.cause in ("not-needed", "chain-ended")
        return (self.phase is STANDBY or was_skipped) and not (self.erased or self.accepted)

    def get_attempt(self, number: int | None) -> Attempt:
        """Return the attempt with this 1-based `number`. Raise IllegalTransition if it never started."""
        if number is None or not 1 <= number <= len(self.attempts):
            raise self.build_transition_error(f"attempt {number} never started")
        return self.attempts[number - 1]

    def build_transition_error(self, reason: str) -> IllegalTransition:
        return IllegalTransition(self.id.hex(), "not recorded" if self.phase is NEW else self.status.value, reason)
