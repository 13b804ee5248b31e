"""The text of each history line. It is released output, and must claim no more than its event proves."""

from typing import NamedTuple

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.attempts import LEASE_EXPIRED
from sendbook.ledger.domain.content import PersonalData
from sendbook.ledger.domain.outcome import Party, resolve_party
from sendbook.ledger.domain.times import to_datetime
from sendbook.projections.queries.wait_reasons import WaitReason

_FAILURE_TEXTS = frozendict(
    {
        "transient": "failed for now",
        "rate-limited": "was told to slow down",
        "channel-fault": "failed because of our own credentials or settings",
        "invalid-address": "was refused, as the address is not valid",
        "mailbox-full": "was refused, as the mailbox is full",
        "undeliverable": "was refused, as the recipient can't be reached",
        "content-rejected": "was refused because of its content",
        "opted-out": "was refused, as the recipient has opted out",
        "policy": "was refused by the provider's policy",
    }
)
# By party and outcome, where the outcome's own text would name no party or the wrong one.
_ATTRIBUTED_FAILURE_TEXTS: frozendict[tuple[Party | None, str], str] = frozendict(
    {
        ("channel", "transient"): "failed for now, because of a fault of the channel or its provider",
        ("destination", "transient"): "failed for now, because of a fault at the receiver",
        ("destination", "rate-limited"): "was told by the receiver to slow down",
        ("destination", "channel-fault"): "was refused by the receiver",
        ("recipient", "transient"): "failed for now, for this recipient only",
        ("recipient", "rate-limited"): "was told to slow down, for this recipient only",
        ("recipient", "channel-fault"): "was refused, for this recipient only",
        ("message", "undeliverable"): "was refused, as the provider has no route for it",
        ("message", "transient"): "failed for now, for this message only",
        ("message", "rate-limited"): "was told to slow down, for this message only",
        ("message", "channel-fault"): "was refused, for this message only",
    }
)
_DEAD_LETTER_TEXTS = frozendict(
    {
        "invalid-address": "the address is not valid",
        "mailbox-full": "the mailbox is full",
        "undeliverable": "the {sink} can't deliver it",
        "content-rejected": "the {sink} rejected the content",
        "content-missing": "its content is missing from the database, which `sendbook verify` can look into",
        "attempts-exhausted": "every allowed attempt was used",
        "uncertain": "another try could send one copy too many",
    }
)
_SUPPRESSION_TEXTS = frozendict(
    {
        "hard-bounce": "the address is known not to work",
        "opted-out": "the recipient has opted out",
        "complaint": "the recipient reported an earlier message as spam",
        "manual": "an operator has blocked the address",
        "not-on-allow-list": "the address is not on the allow-list",
        "policy": "the provider's policy forbids it",
    }
)
_RECEIPT_TEXTS = frozendict(
    {
        "accepted": "The provider confirmed that it has the message",
        "delayed": "The provider reported a delay, and is still trying",
        "delivered": "The provider confirmed delivery",
        "bounced": "The provider reported that it could not be delivered",
        "complained": "The recipient reported it as spam",
        "opted-out": "The recipient opted out",
        "opted-in": "The recipient opted in again",
        "unreadable": "The provider sent a receipt that could not be read",
    }
)
_BOUNCE_TEXTS = frozendict(
    {
        "invalid-address": ": the address does not exist",
        "mailbox-full": ": the mailbox is full",
        "content-rejected": ": the content was rejected",
        "policy": ": it was blocked",
        "expired": ": time ran out",
    }
)
_LOOKUP_TEXTS = frozendict(
    {
        "found": "it has the message",
        "not-found": "it shows no such message, which doesn't prove that it has none",
        "failed": "it couldn't say",
    }
)
_CANCELLATION_TEXTS = frozendict(
    {
        "erased": "Cancelled, as the recipient's data was erased.",
        "not-needed": "Not needed, as an earlier target took the message.",
        "chain-ended": (
            "Not tried, as an earlier target was cancelled, was refused by the recipient or may have arrived."
        ),
    }
)
_HOLD_TEXTS = frozendict(
    {
        "pause": "Held: {channel} is paused.",
        "worker": "Held: no running worker or sender serves the channel {channel}.",
        "breaker": "Held without using up attempts, as {subject} keeps failing. {probe}",
        "earlier-message": "Held behind an earlier message with the same ordering key.",
        "rate-limit": "Held by the rate limit of {channel}.",
    }
)
_RECIPIENT_RECEIPT_TEXTS = frozendict(delivered="Delivered.", bounced="It could not be delivered.", delayed="Delayed.")
_MAY_HAVE_ARRIVED_TEXT = "It may or may not have reached you."


class DeliveryTraits(NamedTuple):
    """What a line needs beyond its event. `is_restored` means that the original of this ledger may have sent it.

    `chain_end_reason` is why a fallback target was not tried. Only the other targets' events show that.
    """

    has_destination: bool = False
    is_restored: bool = False
    has_attempts: bool = False
    chain_end_reason: str | None = None


def _format_time(time_ms: int) -> str:
    return f"{to_datetime(time_ms):%Y-%m-%d %H:%M:%S}Z"


def _format_details(*details: str | None) -> str:
    """Return the non-empty `details` in parentheses, or "" if there are none."""
    return f" ({', '.join(filter(None, details))})" if any(details) else ""


def _format_arrival_warning(may_have_arrived: bool) -> str:
    return " An earlier attempt may have arrived." if may_have_arrived else ""


def describe_suppression(cause: str) -> str:
    return _SUPPRESSION_TEXTS.get(cause, cause)


def describe_hold(wait: WaitReason, channel: str, now_ms: int) -> str:
    if wait.is_ledger_moved:
        return "This ledger was moved to another database, which has the rest of this history."
    subject = "its receiver" if wait.is_destination_breaker else channel
    until_ms = wait.until_ms or 0
    probe = f"The next probe is at {_format_time(until_ms)}." if until_ms > now_ms else "The next attempt is a probe."
    return _HOLD_TEXTS[wait.reason].format(channel=channel, subject=subject, probe=probe)


def describe_for_operator(event: ev.Event, personal_data: PersonalData, version: int, traits: DeliveryTraits) -> str:
    """Return the full line for `event`, which is number `version` in its stream."""
    text = _describe_attempt_event(event, traits) or _describe_terminal_event(event, traits)
    text = text or _describe_other_event(event, personal_data, version)
    if isinstance(event, ev.SinkAccepted | ev.AttemptUncertain) and event.may_duplicate:
        text += " By then the provider may have forgotten the handoff key, so this could be a duplicate."
    if "detail" in personal_data:
        text += f' Detail: "{personal_data["detail"]}"'
    if "reason" in personal_data:
        text += f' Reason: "{personal_data["reason"]}"'
    return text


def _get_sink_noun(traits: DeliveryTraits) -> str:
    return "receiver" if traits.has_destination else "provider"


def _describe_attempt_event(event: ev.Event, traits: DeliveryTraits) -> str | None:
    match event:
        case ev.AttemptStarted():
            probe = ", as a probe of the circuit breaker" if event.probe else ""
            risk = " An earlier one may have arrived, so this could be a duplicate." if event.may_duplicate else ""
            return f"Attempt {event.attempt} started{probe}.{risk}"
        case ev.AttemptReleased():
            return f"Attempt {event.attempt} was released before anything was sent, and does not count."
        case ev.AttemptFailed():
            party = resolve_party(event.outcome, event.party, traits.has_destination)
            failure = _ATTRIBUTED_FAILURE_TEXTS.get((party, event.outcome)) or _FAILURE_TEXTS[event.outcome]
            return f"Attempt {event.attempt} {failure}{_format_details(event.code)}."
        case ev.AttemptUncertain() if event.code == LEASE_EXPIRED and event.took_ms is None:
            return (
                f"Attempt {event.attempt}: the worker stopped before it heard back. The provider may have the message."
            )
        case ev.AttemptUncertain():
            details, sink = _format_details(event.code), _get_sink_noun(traits)
            return f"Attempt {event.attempt} got no clear answer{details}. The {sink} may have the message."
        case ev.LookupRecorded():
            next_lookup = f" Asking again at {_format_time(event.again_at)}." if event.again_at else ""
            result = _LOOKUP_TEXTS[event.result] + _format_details(event.code)
            return f"Asked the provider about attempt {event.attempt}: {result}.{next_lookup}"
        case ev.SinkAccepted():
            reference = _format_details(event.provider_id and f"its ID is {event.provider_id}")
            if event.source != "reply":
                return f"The {event.source} shows that the provider accepted it{reference}."
            result = "already had the message" if event.duplicate else "accepted the message"
            return f"Attempt {event.attempt}: the provider {result}{reference}."
        case ev.RetryScheduled():
            return f"Next try at {_format_time(event.due_at)}."
    return None


def _describe_terminal_event(event: ev.Event, traits: DeliveryTraits) -> str | None:
    match event:
        case ev.Acknowledged():
            return f"Acknowledged as {event.result}. It will not be sent again."
        case ev.DeadLettered():
            errors = ", ".join(error.code or error.outcome for error in event.errors)
            error_list = f" Errors: {errors}." if errors else ""
            warning = _format_arrival_warning(event.may_have_arrived)
            cause = _DEAD_LETTER_TEXTS[event.cause].format(sink=_get_sink_noun(traits))
            return f"Dead-lettered for review: {cause}.{error_list}{warning}"
        case ev.Expired(yielded=True):
            warning = _format_arrival_warning(event.may_have_arrived)
            return f"Timed out early: it could not be sent yet, and another target could.{warning}"
        case ev.Expired(cause="timed-out"):
            warning = _format_arrival_warning(event.may_have_arrived)
            return f"Timed out: it was not sent within this fallback target's time budget.{warning}"
        case ev.Expired():
            warning = _format_arrival_warning(event.may_have_arrived)
            attempt = "further attempt" if traits.has_attempts else "attempt"
            return f"Expired: no {attempt} could start before its time ran out.{warning}"
        case ev.Suppressed():
            warning = _format_arrival_warning(event.may_have_arrived)
            return f"Suppressed: {describe_suppression(event.cause)}.{warning}"
        case ev.Cancelled():
            text = _CANCELLATION_TEXTS.get(event.cause) or f"Cancelled by {event.actor}."
            if traits.chain_end_reason:
                text = f"Not tried, as {traits.chain_end_reason}."
            if not event.may_still_arrive:
                return text
            if traits.is_restored:
                return f"{text} The original ledger may have sent it."
            return f"{text} An attempt was already handed off, and may still arrive."
    return None


def _describe_other_event(event: ev.Event, personal_data: PersonalData, version: int) -> str:
    match event:
        case ev.IntentRecorded():
            address = f" to {personal_data['to']}" if "to" in personal_data else ""
            schedule = f", to be sent at {_format_time(event.send_at)}" if event.send_at else ""
            fallback = ", in case the earlier targets fail" if event.fallback and event.index else ""
            return f"Queued for {event.channel}{address}{schedule}{fallback}."
        case ev.ReceiptRecorded():
            provider_time = f"by its clock at {_format_time(event.occurred_at)}" if event.occurred_at else None
            generation = f"copy {event.edition}" if event.edition > 1 else None
            details = _format_details(event.code, generation, provider_time)
            return f"{_RECEIPT_TEXTS[event.kind]}{_BOUNCE_TEXTS.get(event.cause or '', '')}{details}."
        case ev.RetryAuthorized():
            address = f", to {personal_data.get('to', 'a corrected address')}" if event.new_address else ""
            which_key = f"as copy {event.edition}, under that copy's own" if event.edition > 1 else "under the original"
            expiry = _format_time(event.expires_at)
            return f"Retry authorized by {event.actor}{address}, {which_key} handoff key. It expires at {expiry}."
        case ev.FallbackStarted(resumed=True):
            return "Resumed, as no other target has taken the message."
        case ev.StepExtended(review_at=int()):
            return "It remains the current target."
        case ev.StepExtended():
            deadline = _format_time(event.step_deadline)
            return f"It was waiting for a worker or an earlier message, so its time budget now ends at {deadline}."
        case ev.DeliveryRestored(until=int()):
            return "This copy was resumed before the message was due, so the original did not send it."
        case ev.DeliveryRestored():
            since = f" since {_format_time(event.since)}" if event.since else ""
            return f"This ledger is a copy or a restored backup. The original may have sent the message{since}."
        case ev.FallbackStarted():
            return "Falling back to this target, as the earlier ones ended without success."
        case ev.ContentErased():
            cause = "at the end of its retention" if event.cause == "retention" else f"by {event.actor}"
            return f"Its address and content were erased {cause}."
        case ev.DuplicateIgnored():
            return f"The same notification came again (repeat {version}), and was ignored."
    return f"The same key came again with other content (repeat {version}), and was refused."


def describe_for_recipient(event: ev.Event) -> str | None:
    """Return the line for `event`, or None to hide it. It has no address, name, code or provider message."""
    match event:
        case ev.IntentRecorded() if not (event.fallback and event.index):
            return "Queued."
        case ev.RetryScheduled():
            return f"Delayed. We will try again at {_format_time(event.due_at)}."
        case ev.AttemptUncertain():
            return "We could not confirm that it was sent."
        case ev.SinkAccepted():
            return "Handed to the provider."
        case ev.ReceiptRecorded(cause="mailbox-full"):
            return "It could not be delivered, as the mailbox is full."
        case ev.ReceiptRecorded():
            return _RECIPIENT_RECEIPT_TEXTS.get(event.kind)
        case ev.DeadLettered(cause="mailbox-full", may_have_arrived=False):
            return "We stopped trying. It could not be sent, as the mailbox is full."
        case ev.DeadLettered():
            return f"We stopped trying. {_MAY_HAVE_ARRIVED_TEXT if event.may_have_arrived else 'It could not be sent.'}"
        case ev.Expired(cause="timed-out"):
            return f"It could not be sent this way in time.{f' {_MAY_HAVE_ARRIVED_TEXT}' * event.may_have_arrived}"
        case ev.Expired():
            return f"It expired. {_MAY_HAVE_ARRIVED_TEXT if event.may_have_arrived else 'It was not sent.'}"
        case ev.Suppressed():
            result = _MAY_HAVE_ARRIVED_TEXT if event.may_have_arrived else "It was not sent."
            concerns_address = event.cause not in ("policy", "not-on-allow-list")
            return f"{'Messages to this address are turned off' if concerns_address else 'It was blocked'}. {result}"
        case ev.Cancelled() if event.cause in ("requested", "erased"):
            return "Cancelled. It may still arrive." if event.may_still_arrive else "Cancelled."
        case ev.FallbackStarted(resumed=False):
            return "Queued."
        case ev.RetryAuthorized() | ev.FallbackStarted():
            return "Queued again."
    return None
