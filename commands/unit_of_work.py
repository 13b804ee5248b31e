"""The unit of work that every command runs in: load aggregates, decide on events, and append them atomically."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import cast

from eventsourcing.persistence import IntegrityError

from sendbook.commands.schedule_changes import add_schedule_changes
from sendbook.ledger.domain import fallback
from sendbook.ledger.domain.aggregate import Aggregate
from sendbook.ledger.domain.content import SALT_BYTES, PersonalData, compute_content_digest, pack_personal_data
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.errors import StoreUnavailable
from sendbook.ledger.domain.events import Event
from sendbook.ledger.domain.identity import get_notification_id
from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.domain.transition import DeliveryTransition
from sendbook.ledger.store.append_cache import CachedAppend
from sendbook.ledger.store.backends.base import LOCK_TIMEOUT_SECONDS
from sendbook.ledger.store.rows import ContentRow
from sendbook.ledger.store.store import Store
from sendbook.ledger.store.write_set import WriteSet

MAX_BATCH_ITEMS = 1000
MAX_BATCH_BYTES = 8 * 1024 * 1024


class UnitOfWork:
    """Uses optimistic concurrency: the commit rechecks the version of every tracked stream, including absent ones."""

    def __init__(self, store: Store, *, is_conflict_retry: bool = False) -> None:
        self.store = store
        self.now_ms = store.database.get_time_ms()
        self.is_conflict_retry = is_conflict_retry
        self.write_set = WriteSet(self.now_ms)
        self.pending_events: list[RecordedEvent] = []
        self.new_personal_data: dict[bytes, PersonalData] = {}
        """The personal data of each delivery that is created here, by its ID."""
        self.cached_aggregates: Mapping[bytes, Aggregate] = {}
        """Aggregates that `load_aggregates` uses instead of reading their streams."""
        self._tracked: dict[bytes, Aggregate] = {}
        # The deliveries whose schedule rows the commit updates, and whether each had a row before.
        self._was_scheduled: dict[Delivery, bool] = {}
        self._transitions: dict[Delivery, DeliveryTransition] = {}

    def refresh_time(self) -> None:
        """Read the clock again after a long wait. Only valid before the first event is appended."""
        self.now_ms = self.write_set.decided_at_ms = self.store.database.get_time_ms()

    def track_aggregate[A: Aggregate](self, aggregate: A) -> A:
        """Make the commit depend on the version of `aggregate`. Return the instance that is tracked for its ID."""
        tracked = self._tracked.get(aggregate.id)
        if tracked is not None:
            return cast(A, tracked)
        self._tracked[aggregate.id] = aggregate
        if aggregate.version:
            self.write_set.expected_versions[aggregate.first_position] = aggregate.version
        else:
            self.write_set.expected_absent.append(aggregate.id)
        return aggregate

    def load_aggregates[A: Aggregate](self, aggregate_type: type[A], ids: Collection[bytes]) -> dict[bytes, A]:
        """Return and track an aggregate for every ID. Streams that are not tracked yet are read in one query."""
        tracked = cast(dict[bytes, A], self._tracked)
        if missing_ids := {id for id in ids if id not in tracked}:
            for id in missing_ids & self.cached_aggregates.keys():
                self.track_aggregate(self.cached_aggregates[id])
            uncached_ids = missing_ids - self.cached_aggregates.keys()
            for aggregate in self.store.repository.get_many(aggregate_type, uncached_ids).values():
                self.track_aggregate(aggregate)
        return {id: tracked[id] for id in ids}

    def load_aggregate[A: Aggregate](self, aggregate_type: type[A], id: bytes) -> A:
        return self.load_aggregates(aggregate_type, [id])[id]

    def load_deliveries_at(self, first_positions: Iterable[int]) -> list[Delivery]:
        return list(map(self.track_aggregate, self.store.repository.get_deliveries_at(first_positions).values()))

    def list_tracked[A: Aggregate](self, aggregate_type: type[A]) -> list[A]:
        return [aggregate for aggregate in self._tracked.values() if type(aggregate) is aggregate_type]

    def append_event(self, aggregate: Aggregate, event: Event) -> None:
        """Apply `event` and queue it for the commit. Raise IllegalTransition if the aggregate rejects it."""
        if aggregate not in self._transitions and isinstance(aggregate, Delivery):
            self._transitions[aggregate] = DeliveryTransition(aggregate)
            self._was_scheduled.setdefault(aggregate, aggregate.is_scheduled)
        position = -len(self.pending_events) - 1
        first_position = aggregate.first_position or position
        recorded = RecordedEvent(position, first_position, self.now_ms, aggregate.version + 1, aggregate.id, event)
        recorded.mutate(aggregate)
        self.pending_events.append(recorded)

    def append_with_personal_data(self, aggregate: Aggregate, event: Event, personal_data: PersonalData | None) -> None:
        """Append `event` with the digest of `personal_data`, which is stored as content. Erased deliveries get none."""
        if not personal_data or (isinstance(aggregate, Delivery) and aggregate.erased):
            self.append_event(aggregate, event)
            return
        salted_blob = pack_personal_data(personal_data, self.store.random.randbytes(SALT_BYTES))
        self.append_event(aggregate, event.model_copy(update={"digest": compute_content_digest(salted_blob)}))
        self.attach_content(salted_blob, None)

    def attach_content(self, personal_data_blob: bytes, message_blob: bytes | None) -> None:
        """Store content for the event that was appended last."""
        self.write_set.content.append(ContentRow(self.pending_events[-1].position, personal_data_blob, message_blob))

    def release_lease(self, delivery: Delivery) -> None:
        """Rewrite the delivery's schedule row at commit, even without an event, unless an attempt is in flight."""
        self._was_scheduled.setdefault(delivery, delivery.is_scheduled)

    def retain_lease(self, delivery: Delivery) -> None:
        """Leave the delivery's schedule row unchanged at commit."""
        self._was_scheduled.pop(delivery, None)

    def commit(self) -> bool:
        """Write everything durably and return True, or write nothing and return False after a conflict."""
        write_set = self.write_set
        if not (self.pending_events or self._was_scheduled or write_set.inbox_deletes or write_set.schedule_deletes):
            return True
        self._advance_fallback_chains()
        add_schedule_changes(self.store, self._was_scheduled, self.new_personal_data, self.now_ms, write_set)
        try:
            # The library passes `write_set` on to LogRecorder.insert_events, which sets its `events` and `result`.
            self.store.application.save(*self.pending_events, write_set=write_set)
        except IntegrityError:
            return False
        return True

    def cache_append(self) -> None:
        """Hand the append to the views. Call this after the outermost commit, before its deliveries change again."""
        result = self.write_set.result
        # If the append raised the recording time, the aggregates in memory differ from a replay of the log.
        if self.pending_events and result and result.recorded_at_ms == self.now_ms:
            transitions = [transition.capture_state() for transition in self._transitions.values()]
            self.store.append_cache.add_append(
                CachedAppend(
                    result, self.pending_events, self.write_set.events[-1], transitions, self.new_personal_data
                )
            )

    def _advance_fallback_chains(self) -> None:
        closed_by_notification = {
            get_notification_id(delivery.id): delivery
            for delivery in self._was_scheduled
            if delivery.first_position > 0 and delivery.intent.fallback and not delivery.is_scheduled
        }
        chains = [delivery.sibling_ids for delivery in closed_by_notification.values()]
        deliveries = self.load_aggregates(Delivery, [*chain for chain in chains])
        for chain in chains:
            for delivery, event in fallback.advance_chain([deliveries[id] for id in chain], self.now_ms):
                self.append_event(delivery, event)


class PendingCommit[T]:
    """Runs `decide` immediately, and commits later. After `commit`, `unit_of_work` is the one that succeeded."""

    def __init__(self, store: Store, decide: Callable[[UnitOfWork], T]) -> None:
        self._decide = decide
        self.unit_of_work = UnitOfWork(store)
        self._result = decide(self.unit_of_work)

    def commit(self) -> T:
        """Return the result of `decide`, which runs again on fresh aggregates after each conflict."""
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while not self.unit_of_work.commit():
            if self.unit_of_work.is_conflict_retry and time.monotonic() > deadline:
                raise StoreUnavailable(
                    f"commit failed: version conflicts persisted for {LOCK_TIMEOUT_SECONDS:g} s. Nothing was recorded."
                )
            self.unit_of_work = UnitOfWork(self.unit_of_work.store, is_conflict_retry=True)
            self._result = self._decide(self.unit_of_work)
        return self._result


def run_command[T](store: Store, decide: Callable[[UnitOfWork], T]) -> T:
    """Run `decide` in a unit of work, commit it, and return its result. `decide` may run several times."""
    return PendingCommit(store, decide).commit()
