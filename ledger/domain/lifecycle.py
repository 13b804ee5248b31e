"""A delivery's statuses, phases and transition table."""

from enum import StrEnum


class Status(StrEnum):
    """The user-visible state of a delivery, derived from its phase and the evidence."""

    QUEUED = "queued"
    SENDING = "sending"
    DELAYED = "delayed"
    UNCERTAIN = "uncertain"
    SENT = "sent-to-provider"
    DELIVERED = "delivered"
    FAILED = "failed"
    EXPIRED = "expired"
    SUPPRESSED = "suppressed"
    CANCELLED = "cancelled"


# The phases, which determine the dispatcher's next action.
NEW = "new"  # No event has been applied.
STANDBY = "standby"  # A fallback target that has not been opened.
WAITING = "waiting"  # An attempt is scheduled.
SENDING = "sending"  # An attempt is in flight.
DECIDING = "deciding"  # An attempt has ended, and the next step is not decided yet.
CLOSED = "closed"  # No further attempt is scheduled.

_TERMINAL_TRANSITIONS = dict.fromkeys(("acknowledged", "dead-lettered", "expired", "suppressed", "cancelled"), CLOSED)
_RESULT_EVENT_TYPES = ("sink-accepted", "attempt-failed", "attempt-uncertain")

# Maps a phase and an event type to the next phase.
TRANSITIONS: frozendict[str, dict[str, str]] = frozendict(
    {
        NEW: {"intent-recorded": WAITING},
        STANDBY: {"fallback-started": WAITING, "cancelled": CLOSED, "expired": CLOSED},
        WAITING: {"attempt-started": SENDING, "step-extended": WAITING, **_TERMINAL_TRANSITIONS},
        SENDING: {**dict.fromkeys(_RESULT_EVENT_TYPES, DECIDING), "attempt-released": WAITING, "cancelled": CLOSED},
        DECIDING: {"lookup-recorded": DECIDING, "retry-scheduled": WAITING, **_TERMINAL_TRANSITIONS},
        CLOSED: {"retry-authorized": WAITING, "fallback-started": WAITING, "cancelled": CLOSED},
    }
)

# These are valid in any phase after NEW. They change the phase only if they end the attempt in flight.
EVIDENCE_EVENT_TYPES = frozenset(
    {
        *_RESULT_EVENT_TYPES,
        *("attempt-released", "lookup-recorded", "receipt-recorded", "content-erased", "delivery-restored"),
    }
)
DELIVERY_EVENT_TYPES = EVIDENCE_EVENT_TYPES.union(*TRANSITIONS.values())


def render_diagram() -> str:
    """Return TRANSITIONS as a Mermaid state diagram, for the docs."""
    lines = ["stateDiagram-v2", f"    {NEW} --> {STANDBY}: intent-recorded (a fallback target)"]
    for phase, transitions in TRANSITIONS.items():
        for next_phase in dict.fromkeys(transitions.values()):
            event_types = [event_type for event_type in transitions if transitions[event_type] == next_phase]
            lines.append(f"    {phase} --> {next_phase}: {', '.join(event_types)}")
    return "\n".join(lines)
