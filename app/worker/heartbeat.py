"""Renews a worker's leases and its registry entry, on a dedicated thread so that other work cannot delay it."""

import logging
import threading
from time import monotonic
from typing import override

from sendbook.commands.dispatch.claim import Claim
from sendbook.commands.dispatch.dispatcher import Dispatcher
from sendbook.ledger.domain.errors import StoreError
from sendbook.worker.tuning import WorkerTuning

logger = logging.getLogger("sendbook.worker")
_INTERVALS_PER_LEASE = 4
_STALL_INTERVALS = 3
_RECOVERY_INTERVALS = 2


class Heartbeat(threading.Thread):
    """`unrecorded_claims` is shared with the worker, which keeps it current."""

    def __init__(
        self, dispatcher: Dispatcher, channel_names: list[str], unrecorded_claims: set[Claim], tuning: WorkerTuning
    ) -> None:
        super().__init__(name="sendbook-heartbeat", daemon=True)
        self.stopping = threading.Event()
        self._dispatcher = dispatcher
        self._channel_names = channel_names
        self._unrecorded_claims = unrecorded_claims
        lease_seconds = dispatcher.lease_ms / 1000
        self._interval_seconds = min(lease_seconds / _INTERVALS_PER_LEASE, tuning.max_heartbeat_interval_seconds)
        self._ttl_ms = round(self._interval_seconds * _INTERVALS_PER_LEASE * 1000) + tuning.heartbeat_grace_ms
        # Both are monotonic times.
        self._last_heartbeat_seconds = monotonic()
        self._recovery_end_seconds = 0.0

    def can_reap_leases(self) -> bool:
        """Return False during and just after a stall, whose cause may have kept other workers from renewing too."""
        return not self._is_stalled() and monotonic() >= self._recovery_end_seconds

    def send_heartbeat(self) -> None:
        dispatcher, store = self._dispatcher, self._dispatcher.store
        with store.database.group_statements():
            dispatcher.renew_leases(list(self._unrecorded_claims))
            now_ms = store.database.get_time_ms()
            store.worker_registry.record_heartbeat(dispatcher.owner, self._channel_names, now_ms, now_ms + self._ttl_ms)
        if self._is_stalled():
            self._recovery_end_seconds = monotonic() + _RECOVERY_INTERVALS * self._interval_seconds
        self._last_heartbeat_seconds = monotonic()

    @override
    def run(self) -> None:
        while not self.stopping.wait(self._interval_seconds):
            try:
                self.send_heartbeat()
            except StoreError as error:
                logger.warning("could not renew leases: %s", error)
            except Exception:
                # If this thread ended, the worker would keep sending while other workers reaped its leases.
                logger.exception("could not renew leases")

    def _is_stalled(self) -> bool:
        return monotonic() >= self._last_heartbeat_seconds + _STALL_INTERVALS * self._interval_seconds
