"""Records the start and end of each alert episode. Its notification is queued in the same commit, so exactly once."""

from collections.abc import Callable, Sequence

from sendbook.commands.send import Intent, record_intents
from sendbook.commands.unit_of_work import UnitOfWork, run_command
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.store.moved_flag import is_ledger_moved
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.alerts import AlertThresholds, evaluate_alerts, get_open_episodes

AlertEvent = ev.AlertRaised | ev.AlertCleared
# Takes an event and an idempotency key that is unique to it, and returns the intents that announce the event.
AlertIntentBuilder = Callable[[AlertEvent, str], Sequence[Intent]]


def record_alerts(store: Store, thresholds: AlertThresholds, build_intents: AlertIntentBuilder) -> list[AlertEvent]:
    """Raise or clear each alert whose condition has changed. Return the events that this call recorded."""
    if is_ledger_moved(store.database):
        return []  # Its open episodes continue in the other database.
    open_episodes = get_open_episodes(store)
    active_texts: dict[tuple[str, str], str] = {
        (alert.kind, alert.channel): alert.text
        for alert in evaluate_alerts(store, thresholds)
        if alert.kind != "no-worker"  # The caller is a worker, even if its heartbeat is late.
    }
    candidate_events: list[AlertEvent] = [
        ev.AlertRaised(alert=kind, channel=channel, text=active_texts[kind, channel])
        if (kind, channel) in active_texts
        else ev.AlertCleared(alert=kind, channel=channel)
        for kind, channel in sorted(active_texts.keys() ^ open_episodes.keys())
    ]

    def decide_events(unit_of_work: UnitOfWork) -> list[AlertEvent]:
        new_events = []
        for event in candidate_events:
            stream_id = store.id_factory.compute_digest("alert", event.alert, event.channel)
            stream = unit_of_work.load_aggregate(LastEventAggregate, stream_id)
            if isinstance(stream.event, ev.AlertRaised) != isinstance(event, ev.AlertRaised):
                unit_of_work.append_event(stream, event)
                key = f"sendbook-alert:{event.alert}:{event.channel}:{stream.version}"
                record_intents(unit_of_work, build_intents(event, key))
                new_events.append(event)
        return new_events

    return run_command(store, decide_events) if candidate_events else []
