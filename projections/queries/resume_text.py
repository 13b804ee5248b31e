"""Tells an operator what a resume left held, and what its pause cost."""

from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.projections.queries.holds import Hold

_MAX_NAMED_CHANNELS = 10
_REMAINING_HOLD_TEXTS = frozendict(
    pause="Still paused, until resumed by name: {}.",
    breaker="Still held by an open circuit breaker: {}.",
    worker="Still held, as no running worker serves it: {}.",
)


def describe_resume_effects(channel: str, holds_before: list[Hold], holds_after: list[Hold]) -> list[str]:
    """Return a sentence for each kind of hold that remains on `channel`, and one for the deliveries that expired."""
    pause = next((hold for hold in holds_before if (hold.kind, hold.channel) == ("pause", channel)), None)
    remaining = [
        hold
        for hold in holds_after
        if not hold.destination and (ALL_CHANNELS in (channel, hold.channel) or hold.channel == channel)
    ]
    sentences = []
    for kind, template in _REMAINING_HOLD_TEXTS.items():
        names = sorted(hold.channel for hold in remaining if hold.kind == kind)
        if kind == "pause" and ALL_CHANNELS in names:
            state = "no longer has a pause of its own" if pause else "has no pause of its own"
            sentences.append(f'{channel} {state}, but is still held: every channel is paused. Resume "*" to send.')
        elif names:
            if kind == "pause":
                sentences.append("The pause of every channel has ended." if pause else 'There is no pause of "*".')
            sentences.append(template.format(_format_channel_names(names)))
    if pause and pause.expired:
        subject = "1 delivery" if pause.expired == 1 else f"{pause.expired:,} deliveries"
        sentences.append(f"{subject} expired during the pause, and will not be sent unless retried.")
    return sentences


def _format_channel_names(names: list[str]) -> str:
    text = ", ".join("the inbox" if name == ALL_CHANNELS else name for name in names[:_MAX_NAMED_CHANNELS])
    return f"{text} and {len(names) - _MAX_NAMED_CHANNELS} more" if len(names) > _MAX_NAMED_CHANNELS else text
