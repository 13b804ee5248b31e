"""Badges and explanations for delivery statuses. They contain no personal data, so they need no masking."""

from typing import Literal, NamedTuple

from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.domain.outcome import OutcomeKind
from sendbook.projections.queries.status import DeliveryStatus

Severity = Literal["success", "info", "warning", "error", "neutral"]
"""Also the name of the CSS class that sets the colour."""


class Badge(NamedTuple):
    label: str
    severity: Severity


class StatusExplanation(NamedTuple):
    headline: str
    advice: str


STATUS_BADGES = frozendict(
    {
        Status.QUEUED: Badge("Queued", "info"),
        Status.SENDING: Badge("Sending", "info"),
        Status.DELAYED: Badge("Delayed", "warning"),
        Status.UNCERTAIN: Badge("Uncertain", "warning"),
        Status.SENT: Badge("Sent to provider", "info"),
        Status.DELIVERED: Badge("Delivered", "success"),
        Status.FAILED: Badge("Failed", "error"),
        Status.EXPIRED: Badge("Expired", "error"),
        Status.SUPPRESSED: Badge("Suppressed", "neutral"),
        Status.CANCELLED: Badge("Cancelled", "neutral"),
    }
)
_STATUS_EXPLANATIONS = frozendict(
    {
        Status.QUEUED: StatusExplanation(
            "Waiting for its first attempt", "If it stays here, check that a worker is running."
        ),
        Status.SENDING: StatusExplanation(
            "Being sent now", "An attempt has started, and the provider has not answered yet."
        ),
        Status.DELAYED: StatusExplanation("Waiting for its next attempt", "It goes out by itself."),
        Status.UNCERTAIN: StatusExplanation(
            "The provider may or may not have it", "An attempt got no clear answer, and nothing has settled it yet."
        ),
        Status.SENT: StatusExplanation(
            "The provider accepted it",
            "No receipt has confirmed delivery, and some providers send none. If it is missing, ask the provider.",
        ),
        Status.DELIVERED: StatusExplanation(
            "The provider confirmed delivery",
            "That doesn't show that anyone saw it. Ask the recipient to check their spam folder and filters.",
        ),
    }
)
_WAIT_EXPLANATIONS = frozendict(
    {
        "pause": StatusExplanation(
            "The channel is paused", "It goes out once the channel is resumed, unless it expires first."
        ),
        "worker": StatusExplanation(
            "No running worker has this channel", "Start a worker whose settings include the channel."
        ),
        "breaker": StatusExplanation(
            "Held by an open circuit breaker",
            "The last line of the timeline says what keeps failing. Sending resumes by itself when a probe succeeds.",
        ),
        "earlier-message": StatusExplanation(
            "Waiting behind an earlier message", "Messages with the same ordering key go one at a time."
        ),
        "rate-limit": StatusExplanation(
            "Held by the channel's rate limit", "It goes out by itself when its turn comes."
        ),
        "earlier-target": StatusExplanation(
            "Standing by as a fallback", "It is sent only if the earlier targets fail or time out."
        ),
        "evidence": StatusExplanation(
            "Waiting to learn whether the provider has it",
            "An attempt got no clear answer. Sending again straight away could deliver it twice.",
        ),
        "retry": StatusExplanation("Waiting to be tried again", "The retry is automatic."),
        "send-at": StatusExplanation("Scheduled for later", "It is not due yet."),
    }
)
_CAUSE_EXPLANATIONS = frozendict(
    {
        "invalid-address": StatusExplanation(
            "The address is not valid", "Confirm the address, then retry with the right one."
        ),
        "content-rejected": StatusExplanation(
            "The content was rejected",
            "The same content is likely to be rejected again. Fix it and send a new message.",
        ),
        "content-missing": StatusExplanation(
            "Its content is missing from the ledger", "It was not erased, so tell whoever runs the ledger to verify it."
        ),
        "attempts-exhausted": StatusExplanation(
            "Every allowed attempt failed", "The timeline has the errors. Retry once their cause is fixed."
        ),
        "uncertain": StatusExplanation(
            "The provider never gave a clear answer",
            "Ask the recipient or the provider first: a retry could repeat it.",
        ),
        "mailbox-full": StatusExplanation(
            "The recipient's mailbox is full", "The address is valid. Retry once the recipient has freed some space."
        ),
        "undeliverable": StatusExplanation(
            "The provider could not deliver it",
            "The timeline has its reason, such as a phone that is off. Retry later.",
        ),
        "policy": StatusExplanation(
            "Blocked by the provider's policy", "Take it up with the provider before you retry."
        ),
        "expired": StatusExplanation("Time ran out before it was delivered", "Retry if the message is still of use."),
        "timed-out": StatusExplanation(
            "This fallback target ran out of time", "It resumes if no other target takes the message in time."
        ),
        "hard-bounce": StatusExplanation(
            "The address is blocked after a bounce",
            "Retry with a corrected address. If this one works now, lift its suppression first.",
        ),
        "opted-out": StatusExplanation(
            "The recipient opted out", "Lift the suppression only if they ask for these messages again."
        ),
        "complaint": StatusExplanation(
            "The recipient reported an earlier message as spam",
            "Lift the suppression only if they ask for these messages again.",
        ),
        "manual": StatusExplanation("An operator blocked the address", "Ask them before you lift the suppression."),
        "not-on-allow-list": StatusExplanation(
            "The address is not on the allow-list", "Add it to allow_only, then retry."
        ),
        "requested": StatusExplanation("Cancelled on request", "The timeline says who cancelled it."),
        "erased": StatusExplanation("Cancelled when the recipient's data was erased", "It can't be sent again."),
        "not-needed": StatusExplanation("An earlier target took the message", "This fallback was not needed."),
        "chain-ended": StatusExplanation(
            "This fallback was not tried", "The timeline says which earlier target ended the chain, and why."
        ),
    }
)
MOVED_EXPLANATION = StatusExplanation(
    "This ledger was moved to another database", "Look the delivery up there: it may have been sent since the move."
)
_RESTORED_EXPLANATION = StatusExplanation(
    "It may have been sent before this ledger was restored",
    "Ask the recipient or the provider first: a retry could repeat it.",
)
_PARTY_TEXTS = frozendict(
    message="The last failure concerns this message only.",
    recipient="The last failure concerns this recipient only.",
    destination="The last failure was at the receiver's URL or server, and concerns no other destination.",
    channel="The last failure was on the sending side: the channel's credentials, settings or provider.",
)


def describe_cause(cause: str) -> StatusExplanation:
    """Return the explanation of `cause`. An unknown cause is a user-defined suppression source."""
    if cause in _CAUSE_EXPLANATIONS:
        return _CAUSE_EXPLANATIONS[cause]
    return StatusExplanation(f"The address is suppressed ({cause})", "Lift the suppression, then retry.")


def has_uncertain_attempt(delivery: DeliveryStatus) -> bool:
    return any(attempt.outcome is OutcomeKind.UNCERTAIN for attempt in delivery.attempt_log)


def describe_status(delivery: DeliveryStatus) -> StatusExplanation:
    """Return the most specific explanation: of the cause, else of the wait reason, else of the status."""
    if delivery.cause == "uncertain" and not has_uncertain_attempt(delivery):
        explanation = _RESTORED_EXPLANATION
    elif delivery.cause:
        explanation = describe_cause(delivery.cause)
    elif delivery.waiting_for:
        explanation = _WAIT_EXPLANATIONS[delivery.waiting_for]
    else:
        explanation = _STATUS_EXPLANATIONS[delivery.status]
    if delivery.party:
        return explanation._replace(advice=f"{explanation.advice} {_PARTY_TEXTS[delivery.party]}")
    return explanation
