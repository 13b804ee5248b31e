"""Pauses and resumes channels, and records whether a channel has a worker."""

from collections.abc import Collection
from typing import Literal

from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.mark_restored import clear_future_marks
from sendbook.commands.moved_ledger import require_active_ledger, require_not_moved
from sendbook.commands.unit_of_work import UnitOfWork, run_command
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain import flow_control
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.store.store import Store
lazy from sendbook.projections.engine.runner import ViewRunner
lazy from sendbook.projections.queries.holds import get_pause_times

ResumeResult = Literal["resumed", "still-paused", "not-paused"]


def pause_channel(store: Store, channel: str, audit_info: AuditInfo) -> Literal["paused", "already-paused"]:
    event = ev.ChannelPaused(channel=channel, actor=audit_info.actor)
    return "paused" if _set_pause_state(store, event, audit_info) else "already-paused"


def resume_channel(store: Store, channel: str, audit_info: AuditInfo, view_runner: ViewRunner) -> ResumeResult:
    """End the pause of `channel`. Return "still-paused" if "*" still holds it or, for "*", if any channel is paused."""
    if channel == flow_control.ALL_CHANNELS:
        clear_future_marks(store, audit_info.actor)
    was_paused = lift_pause(store, channel, audit_info)
    if channel == flow_control.ALL_CHANNELS:
        view_runner.advance_to_head()
        is_still_paused = bool(get_pause_times(store))
    else:
        stream_id = flow_control.get_pause_stream_id(store.id_factory, flow_control.ALL_CHANNELS)
        is_still_paused = flow_control.is_paused(store.repository.get_many(LastEventAggregate, [stream_id])[stream_id])
    if is_still_paused:
        return "still-paused"
    return "resumed" if was_paused else "not-paused"


def lift_pause(store: Store, channel: str, audit_info: AuditInfo) -> bool:
    """End the pause of `channel`, and return whether it had one."""
    return _set_pause_state(store, ev.ChannelResumed(channel=channel, actor=audit_info.actor), audit_info)


def _set_pause_state(store: Store, event: ev.ChannelPaused | ev.ChannelResumed, audit_info: AuditInfo) -> bool:
    """Append `event` and return True, or return False if the channel is already in that state."""
    stream_id = flow_control.get_pause_stream_id(store.id_factory, event.channel)

    def decide_events(unit_of_work: UnitOfWork) -> bool:
        stream = unit_of_work.load_aggregate(LastEventAggregate, stream_id)
        if event.channel == flow_control.ALL_CHANNELS:
            require_not_moved(stream)
        else:
            require_active_ledger(unit_of_work)
        is_change = flow_control.is_paused(stream) != isinstance(event, ev.ChannelPaused)
        if is_change:
            unit_of_work.append_with_personal_data(stream, event, audit_info.personal_data)
        return is_change

    return run_command(store, decide_events)


def record_worker_availability(store: Store, served: Collection[str], unserved: Collection[str]) -> list[str]:
    """Record each channel whose availability has changed. Return the channels that have become unserved."""
    stream_ids = {
        channel: flow_control.get_availability_stream_id(store.id_factory, channel) for channel in (*served, *unserved)
    }

    def decide_events(unit_of_work: UnitOfWork) -> list[str]:
        streams = unit_of_work.load_aggregates(LastEventAggregate, stream_ids.values())
        newly_unserved = []
        for channel, stream_id in stream_ids.items():
            stream = streams[stream_id]
            was_unserved = flow_control.is_unserved(stream)
            if channel in unserved and not was_unserved:
                unit_of_work.append_event(stream, ev.ChannelUnserved(channel=channel))
                newly_unserved.append(channel)
            elif channel not in unserved and was_unserved:
                unit_of_work.append_event(stream, ev.ChannelServed(channel=channel))
        return newly_unserved

    return run_command(store, decide_events)
