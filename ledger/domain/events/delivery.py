"""The events of a delivery's lifecycle."""

from typing import Literal, NamedTuple

from sendbook.ledger.domain.addresses import Medium
from sendbook.ledger.domain.events.base import Event, Intervention
from sendbook.ledger.domain.outcome import OutcomeKind, Party
from sendbook.ledger.domain.retry import RetryProfile

Fallback = Literal["if-not-arrived", "even-if-uncertain"]


class IntentRecorded(Event):
    """A notification was recorded for the target at `index`, of `targets` in total. `size` is in bytes.

    In a fallback chain, `timeout_ms` is the target's own time budget, and `step_deadline` ends that of the first step.
    It is None for the default: an equal share of the time until `expires_at`, up to an hour.
    """

    type = "intent-recorded"
    channel: str
    # The fields of RetryProfile. A plain tuple validates much faster, and few deliveries need the names.
    profile: tuple[int, int, int, int, int, int]
    expires_at: int
    size: int
    message_digest: bytes
    tenant: str | None = None
    kind: str | None = None
    category: str | None = None
    priority: int = 0
    send_at: int | None = None
    fixed_expiry: bool = False
    ordered: bool = False
    destination: str = ""
    index: int = 0
    targets: int = 1
    fallback: Fallback | None = None
    medium: Medium | None = None
    timeout_ms: int | None = None
    step_deadline: int | None = None

    @property
    def retry(self) -> RetryProfile:
        return RetryProfile(*self.profile)


class AttemptStarted(Event):
    """A worker claimed the delivery for an attempt. `probe` marks the test attempt of an open circuit breaker."""

    type = "attempt-started"
    attempt: int
    scheduled_at: int
    may_duplicate: bool = False
    probe: bool = False


class AttemptReleased(Event):
    """The worker returned its claim without calling the channel, so the attempt does not count and is due again."""

    type = "attempt-released"
    attempt: int


class AttemptFailed(Event):
    """The sink did not accept the attempt. `took_ms` is its duration, and `hint_ms` the provider's retry-after."""

    type = "attempt-failed"
    attempt: int
    outcome: OutcomeKind
    took_ms: int
    code: str | None = None
    provider_id: str | None = None
    hint_ms: int | None = None
    party: Party | None = None  # As the channel reported it. `resolve_party` supplies the default.


class AttemptUncertain(Event):
    """The sink may have accepted the attempt. `took_ms` is its duration, and `hint_ms` the provider's retry-after."""

    type = "attempt-uncertain"
    attempt: int
    review_at: int  # When to decide on a lookup or a resend.
    may_duplicate: bool = False
    took_ms: int | None = None  # None if the lease expired with no report.
    code: str | None = None
    provider_id: str | None = None
    hint_ms: int | None = None
    party: Party | None = None  # As the channel reported it. `resolve_party` supplies the default.


class LookupRecorded(Event):
    """The provider was queried about an uncertain attempt. `again_at` is the time of the next lookup, if any."""

    type = "lookup-recorded"
    attempt: int
    result: Literal["found", "not-found", "failed"]
    code: str | None = None
    again_at: int | None = None


class SinkAccepted(Event):
    """The sink has the message, which does not imply delivery. `edition` is the generation, `took_ms` the duration."""

    type = "sink-accepted"
    attempt: int | None = None
    source: Literal["reply", "lookup", "receipt"] = "reply"
    took_ms: int | None = None
    duplicate: bool = False
    may_duplicate: bool = False
    code: str | None = None
    provider_id: str | None = None
    edition: int = 1


class Acknowledged(Event):
    """The delivery was closed because the sink has the message."""

    type = "acknowledged"
    result: Literal["accepted", "duplicate"] = "accepted"


class RetryScheduled(Event):
    """The next automatic attempt is due at `due_at`."""

    type = "retry-scheduled"
    due_at: int


class Failure(NamedTuple):
    """The result of an unsuccessful attempt, as listed in a dead letter."""

    attempt: int
    outcome: OutcomeKind
    code: str | None


class DeadLettered(Event):
    """The delivery failed permanently. Only a manual retry reopens it."""

    type = "dead-lettered"
    cause: Literal[
        "invalid-address",
        "mailbox-full",
        "undeliverable",
        "content-rejected",
        "attempts-exhausted",
        "uncertain",
        "content-missing",
    ]
    errors: tuple[Failure, ...]
    may_have_arrived: bool = False


class Expired(Event):
    """The delivery was closed because no further attempt could start before its expiry.

    The cause "timed-out" ends a fallback step at its time budget. If the step resumes, it is due at `retry_at`.
    `yielded` is True if it ended earlier, because it could not start an attempt and a step that had timed out could.
    """

    type = "expired"
    may_have_arrived: bool = False
    cause: Literal["expired", "timed-out"] = "expired"
    retry_at: int | None = None
    yielded: bool = False


class Suppressed(Event):
    """The delivery was closed by a suppression, the allow list, or an opt-out or policy outcome.

    `step_only` is True if an operator suppressed only this channel or medium, so that its fallback chain continues.
    """

    type = "suppressed"
    cause: str
    may_have_arrived: bool = False
    step_only: bool = False


class Cancelled(Intervention):
    """Future attempts were cancelled. `may_still_arrive` is True if an attempt may have reached the sink."""

    type = "cancelled"
    cause: Literal["requested", "erased", "not-needed", "chain-ended"] = "requested"
    may_still_arrive: bool = False


class RetryAuthorized(Intervention):
    """A manual retry reopened the delivery. `edition` is the generation, `command` the idempotency key's digest.

    `pace` is the ID of a bulk retry, and the minimum interval between its first attempts in microseconds.
    `step_deadline` ends the time budget of a fallback step, which has none if it is None.
    `arguments` is a keyed digest of the idempotency key together with the retry's arguments.
    """

    type = "retry-authorized"
    due_at: int
    expires_at: int
    edition: int = 1
    fixed_expiry: bool = False
    new_address: bool = False
    destination: str = ""
    command: bytes | None = None
    arguments: bytes | None = None
    pace: tuple[int, int] | None = None
    step_deadline: int | None = None


class FallbackStarted(Event):
    """This fallback target was opened because the other targets ended without a confirmed arrival.

    `resumed` is True if it had timed out before. `due_at` is None if it is due at once. `step_deadline` ends its time
    budget, and has the same default as in IntentRecorded. `review_at` is when to check whether it should yield.
    """

    type = "fallback-started"
    expires_at: int
    step_deadline: int | None = None
    due_at: int | None = None
    resumed: bool = False
    review_at: int | None = None


class StepExtended(Event):
    """This fallback step stays open until `step_deadline`, as it waits for a worker or for an earlier message.

    With `review_at`, the deadline is unchanged: the step did not yield, and that is checked again at `review_at`.
    """

    type = "step-extended"
    step_deadline: int
    review_at: int | None = None


class DeliveryRestored(Intervention):
    """The ledger is a copy, and its original may have sent the message at or after `since`, which is 0 if unknown.

    `until` is when the copy took over. If that is before `since`, the original sent nothing, and the mark is cleared.
    """

    type = "delivery-restored"
    since: int
    until: int | None = None
