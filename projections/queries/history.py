"""Builds the timeline of a notification: in full for operators, or in a form that is safe to show the recipient."""

from collections.abc import Callable, Iterator
from datetime import datetime

from pydantic import BaseModel

from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.addresses import normalize_address
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.identity import get_notification_id
from sendbook.ledger.domain.outcome import clean_text
from sendbook.ledger.domain.times import to_datetime
from sendbook.ledger.store.recorder import MAX_POSITION
from sendbook.ledger.store.store import Store
from sendbook.projections.queries import history_text
from sendbook.projections.queries.chain_end import describe_chain_end
from sendbook.projections.queries.status import get_primary_delivery
from sendbook.projections.queries.wait_reasons import HOLD_REASONS, get_wait_reasons

_MAX_REPEATED_KEY_EVENTS = 20
_MAX_LINE_LENGTH = 10_000


class HistoryLine(BaseModel, frozen=True, defer_build=True):
    """One event. A last line of type "held" is not an event: it describes the hold on the delivery."""

    type: str
    at: datetime
    text: str
    id: str
    position: int | None


class History(list[HistoryLine]):
    def __str__(self) -> str:
        return "\n".join(f"{line.at:%Y-%m-%d %H:%M:%S}Z  {line.text}" for line in self)


def build_history(
    store: Store,
    deliveries: list[Delivery],
    now_ms: int,
    until: int = MAX_POSITION,
    *,
    for_recipient: bool = False,
    masked: bool = False,
    format_channel: Callable[[str], str] = str,
) -> History:
    """Return the history of one notification's `deliveries` up to the position `until`.

    With `masked`, the operator's lines omit personal data. `format_channel` returns the name to show for a channel.
    """
    if for_recipient and len(deliveries) > 1:
        deliveries = _select_recipient_deliveries(store, deliveries)
    deliveries_by_id = {delivery.id: delivery for delivery in deliveries}
    rows = store.recorder.select_streams(deliveries_by_id)
    if not for_recipient:
        repeats_stream_id = store.id_factory.compute_repeats_stream_id(deliveries[0].id)
        max_repeats = _MAX_REPEATED_KEY_EVENTS if until == MAX_POSITION else None
        rows += store.recorder.select_streams([repeats_stream_id], last=max_repeats)
    rows = sorted(row for row in rows if row.position <= until)
    personal_data = {} if for_recipient or masked else store.content.load_personal_data_at(row.position for row in rows)
    lines = History()
    replayed_deliveries = {delivery_id: Delivery(delivery_id) for delivery_id in deliveries_by_id}
    for recorded in map(store.mapper.to_domain_event, rows):
        event, position = recorded.event, recorded.position
        replayed, is_superseded = replayed_deliveries.get(recorded.stream_id), False
        if replayed:
            is_superseded = _is_superseded(event, replayed)
            recorded.mutate(replayed)
        if for_recipient:
            text = None if is_superseded else history_text.describe_for_recipient(event)
        else:
            version, traits = recorded.originator_version, _get_traits(replayed)
            if isinstance(event, ev.IntentRecorded):
                event = event.model_copy(update={"channel": format_channel(event.channel)})
            elif replayed and isinstance(event, ev.Cancelled) and event.cause == "chain-ended":
                traits = traits._replace(chain_end_reason=describe_chain_end(store, replayed, position))
            text = history_text.describe_for_operator(event, personal_data.get(position, {}), version, traits)
        if text:
            delivery = deliveries_by_id.get(recorded.stream_id)
            lines.append(_build_line(delivery, deliveries, event.type, recorded.recorded_at_ms, text, position))
    lines += _iter_hold_lines(store, deliveries, now_ms, until, for_recipient, format_channel)
    return lines


def _select_recipient_deliveries(store: Store, deliveries: list[Delivery]) -> list[Delivery]:
    """Return the targets whose history their recipient may see. Raise InvalidInput if there may be several recipients.

    With one address for each medium, that is the target that `status` reports.
    """
    personal_data = store.content.load_personal_data(deliveries)
    addresses = [normalize_address(personal_data[d.id].get("to") or d.id.hex()) for d in deliveries]
    if len(set(addresses)) == 1 and not deliveries[0].intent.fallback:
        return deliveries
    media = [delivery.intent.medium or delivery.intent.channel for delivery in deliveries]
    if len(set(zip(media, addresses, strict=True))) == len(set(media)):
        return [get_primary_delivery(deliveries)]
    raise InvalidInput(
        f"id: the notification {get_notification_id(deliveries[0].id).hex()} has {len(deliveries)} targets, which may"
        " be different recipients. With for_recipient, pass the ID of one of its deliveries."
    )


def _get_traits(delivery: Delivery | None) -> history_text.DeliveryTraits:
    if delivery is None:
        return history_text.DeliveryTraits()
    is_restored = bool(delivery.restore) and not delivery.in_flight
    return history_text.DeliveryTraits(bool(delivery.destination), is_restored, bool(delivery.attempts))


def _is_superseded(event: ev.Event, delivery: Delivery) -> bool:
    """Return True if `event` arrived out of order, given the state of `delivery` before it.

    Showing such an event would give the recipient a last line that contradicts the status.
    """
    if isinstance(event, ev.SinkAccepted | ev.ReceiptRecorded) and event.edition != delivery.generation:
        return True
    if isinstance(event, ev.ReceiptRecorded):
        return bool(delivery.bounce_cause) or (delivery.delivered and event.kind != "bounced")
    has_stronger_evidence = delivery.accepted or delivery.delivered or bool(delivery.bounce_cause)
    return has_stronger_evidence and isinstance(event, ev.SinkAccepted | ev.AttemptUncertain)


def _iter_hold_lines(
    store: Store,
    deliveries: list[Delivery],
    now_ms: int,
    until: int,
    for_recipient: bool,
    format_channel: Callable[[str], str],
) -> Iterator[HistoryLine]:
    wait_reasons = get_wait_reasons(store, deliveries, now_ms, until)
    for delivery in deliveries:
        if (wait := wait_reasons.get(delivery.id)) and wait.reason in HOLD_REASONS:
            channel = format_channel(delivery.intent.channel)
            text = "Waiting to be sent." if for_recipient else history_text.describe_hold(wait, channel, now_ms)
            yield _build_line(delivery, deliveries, "held", max(now_ms, delivery.updated_at), text, None)


def _build_line(
    delivery: Delivery | None, deliveries: list[Delivery], line_type: str, time_ms: int, text: str, position: int | None
) -> HistoryLine:
    """`delivery` is None for a repeated key, whose event belongs to the whole notification."""
    if delivery and len(deliveries) > 1:
        text = f"Target {delivery.intent.index + 1}: {text}"
    return HistoryLine(
        type=line_type,
        at=to_datetime(time_ms),
        text=clean_text(text, _MAX_LINE_LENGTH) or "",
        id=(delivery or deliveries[0]).id.hex(),
        position=position,
    )
