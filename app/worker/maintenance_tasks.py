"""The periodic tasks that a worker runs."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial

from sendbook.audit.auditor import Auditor
from sendbook.audit.merkle_maintenance import TREE_UPDATE_INTERVAL_SECONDS, CheckpointScheduler, MerkleTreeUpdater
from sendbook.channels.base import Channel
from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.dispatch.idle_breakers import close_idle_breakers
from sendbook.commands.drain_inbox import drain_inbox
from sendbook.commands.pause import record_worker_availability
from sendbook.commands.receipts import match_pending_receipts
from sendbook.commands.retention import RetentionTask
from sendbook.config import CheckpointSettings, Config
from sendbook.ledger.domain.times import to_ms
from sendbook.ledger.store.store import Store
from sendbook.ledger.store.worker_registry import WORKER_RETENTION_MS
from sendbook.projections.engine.custom_registry import ProjectionRegistry
from sendbook.projections.engine.runner import ViewRunner
from sendbook.worker.alerting import Alerting
from sendbook.worker.maintenance import MaintenanceTask
from sendbook.worker.tuning import WorkerTuning

logger = logging.getLogger("sendbook.worker")


def iter_maintenance_tasks(
    store: Store,
    config: Config,
    channels: Mapping[str, Channel],
    policies: ChannelPolicies,
    view_runner: ViewRunner,
    projections: ProjectionRegistry,
    tuning: WorkerTuning,
) -> Iterator[MaintenanceTask]:
    """Yield the tasks in the order in which a drain runs them.

    A task that depends on this process's settings is never `leader_only`, because the leader may have no signing key,
    no retention period, or other projections.
    """
    check_availability = partial(_record_availability, store, channels)
    advance_views = partial(_advance_views, store, policies, view_runner)
    close_breakers = partial(_close_idle_breakers, store, view_runner)
    alerting = Alerting(store, channels, policies, view_runner, config.alerts)
    yield MaintenanceTask("inbox", tuning.inbox_interval_seconds, partial(_drain_inbox, store, policies))
    yield MaintenanceTask("availability", tuning.availability_interval_seconds, check_availability)
    yield MaintenanceTask("views", tuning.views_interval_seconds, advance_views, leader_only=True)
    yield MaintenanceTask("idle breakers", tuning.idle_breakers_interval_seconds, close_breakers, leader_only=True)
    yield MaintenanceTask("alerts", tuning.alerts_interval_seconds, alerting.run_once, leader_only=True)
    yield from _iter_audit_tasks(store, config.checkpoints)
    for name, runner in projections.runners.items():
        yield MaintenanceTask(f"projection {name}", tuning.views_interval_seconds, runner.run_once, runs_user_code=True)
    if config.retention:
        interval_seconds = max(tuning.min_retention_interval_seconds, config.retention.total_seconds() / 10)
        interval_seconds = min(interval_seconds, tuning.max_retention_interval_seconds)
        yield MaintenanceTask("retention", interval_seconds, RetentionTask(store, to_ms(config.retention)).run_once)


def _iter_audit_tasks(store: Store, settings: CheckpointSettings) -> Iterator[MaintenanceTask]:
    yield MaintenanceTask("tree", TREE_UPDATE_INTERVAL_SECONDS, MerkleTreeUpdater(store).run_once, leader_only=True)
    if settings.every:
        signer = Auditor(store, settings).create_signer(None)
        scheduler = CheckpointScheduler(store, to_ms(settings.every), signer.sign_checkpoint)
        interval_seconds = min(settings.every.total_seconds(), TREE_UPDATE_INTERVAL_SECONDS)
        yield MaintenanceTask("checkpoint", interval_seconds, scheduler.run_once)


def _drain_inbox(store: Store, policies: ChannelPolicies) -> bool:
    if store.inbox.is_empty():
        return False
    # Recently served channels count as known, so that a row is not rejected while its worker restarts.
    since_ms = store.database.get_time_ms() - WORKER_RETENTION_MS
    return drain_inbox(store, policies, store.worker_registry.list_channels_served_since(since_ms)) > 0


def _record_availability(store: Store, channels: Mapping[str, Channel]) -> bool:
    """Record which channels have ready deliveries and no worker or sender."""
    served = store.worker_registry.list_channels_served_since(store.database.get_time_ms())
    served = served | {name for name, channel in channels.items() if channel.sends}
    unserved = set(store.schedule.list_ready_channels()) - served
    for channel in record_worker_availability(store, served, unserved):
        logger.warning('work is waiting on the channel "%s", which no running worker or sender serves', channel)
    return False


def _advance_views(store: Store, policies: ChannelPolicies, view_runner: ViewRunner) -> bool:
    """Apply one event batch to the views or, if they are current, match the pending receipts."""
    head_position = store.recorder.get_head_position()
    view_runner.apply_cached_appends()
    return view_runner.apply_next_batch(head_position) or match_pending_receipts(store, policies) > 0


def _close_idle_breakers(store: Store, view_runner: ViewRunner) -> bool:
    """Close the idle breakers once the views are current. A call applies at most two event batches to them."""
    head_position = store.recorder.get_head_position()
    is_behind = view_runner.apply_next_batch(head_position) and view_runner.apply_next_batch(head_position)
    return is_behind or close_idle_breakers(store)
