"""Marks a ledger as moved to another database. Its pause of all channels then cannot be lifted."""

from sendbook.commands.audit_info import AuditInfo
from sendbook.commands.unit_of_work import UnitOfWork, run_command
from sendbook.ledger.domain import events as ev
from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.domain.flow_control import ALL_CHANNELS
from sendbook.ledger.store.moved_flag import MOVED_MESSAGE, LedgerMoved, set_moved_flag
from sendbook.ledger.store.store import Store


def is_moved(pause: LastEventAggregate) -> bool:
    return isinstance(pause.event, ev.ChannelPaused) and pause.event.moved


def require_not_moved(pause: LastEventAggregate) -> None:
    if is_moved(pause):
        raise LedgerMoved(MOVED_MESSAGE)


def require_active_ledger(unit_of_work: UnitOfWork) -> None:
    """Raise LedgerMoved if the ledger was moved. The first run reads nothing, and a stale cache causes a conflict."""
    store = unit_of_work.store
    if unit_of_work.is_conflict_retry or is_moved(store.cached_global_pause):
        store.cached_global_pause = unit_of_work.load_aggregate(LastEventAggregate, store.cached_global_pause.id)
    require_not_moved(unit_of_work.track_aggregate(store.cached_global_pause))


def set_global_pause(
    store: Store, audit_info: AuditInfo, *, moved: bool = False, restored: bool = False
) -> ev.ChannelPaused | None:
    """Pause all channels, and set or clear the mark of a move. Return the pause that was in force before, if any.

    The mark of a restore stays until the pause ends.
    """

    def decide_events(unit_of_work: UnitOfWork) -> ev.ChannelPaused | None:
        pause = unit_of_work.load_aggregate(LastEventAggregate, store.cached_global_pause.id)
        previous = pause.event if isinstance(pause.event, ev.ChannelPaused) else None
        is_restored = restored or (previous is not None and previous.restored)
        if previous is None or (previous.moved, previous.restored) != (moved, is_restored):
            event = ev.ChannelPaused(channel=ALL_CHANNELS, actor=audit_info.actor, moved=moved, restored=is_restored)
            unit_of_work.append_with_personal_data(pause, event, audit_info.personal_data)
        return previous

    with store.database.transaction():
        set_moved_flag(store.database, moved)
        return run_command(store, decide_events)
