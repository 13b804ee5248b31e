"""Reconstructs aggregates from the log, many streams in one read."""

from collections.abc import Collection, Iterable
from uuid import UUID

from eventsourcing.application import Repository
from eventsourcing.persistence import EventStore

from sendbook.ledger.domain.aggregate import Aggregate
from sendbook.ledger.domain.delivery import Delivery
from sendbook.ledger.domain.events import IntentRecorded
from sendbook.ledger.store.mapper import EventMapper
from sendbook.ledger.store.recorder import MAX_POSITION, LogRecorder
from sendbook.ledger.store.rows import LogRow


class LedgerRepository(Repository[UUID]):
    """Each method returns aggregates by ID, as of the log position `until`."""

    def __init__(self, event_store: EventStore[UUID], mapper: EventMapper, recorder: LogRecorder) -> None:
        super().__init__(event_store)
        self._mapper = mapper
        self._recorder = recorder

    def get_many[A: Aggregate](
        self, aggregate_type: type[A], ids: Collection[bytes], until: int = MAX_POSITION
    ) -> dict[bytes, A]:
        """Return an aggregate for every ID. One whose stream does not exist has version 0."""
        needs_last_event_only = not aggregate_type.requires_all_events and until == MAX_POSITION
        rows = self._recorder.select_streams(ids, last=1 if needs_last_event_only else None)
        aggregates = self.reconstruct_aggregates(aggregate_type, (row for row in rows if row.position <= until))
        return {id: aggregates.get(id) or aggregate_type(id) for id in ids}

    def get_deliveries(self, ids: Iterable[bytes], until: int = MAX_POSITION) -> dict[bytes, Delivery]:
        """Return the deliveries among `ids`, which may come from a user and name other streams or none."""
        rows = self._recorder.select_streams(set(ids))
        return self.reconstruct_deliveries([row for row in rows if row.position <= until])

    def get_deliveries_at(self, first_positions: Iterable[int], until: int = MAX_POSITION) -> dict[bytes, Delivery]:
        return self.reconstruct_deliveries(self._recorder.select_streams_at(first_positions, until))

    def reconstruct_aggregates[A: Aggregate](self, aggregate_type: type[A], rows: Iterable[LogRow]) -> dict[bytes, A]:
        """Return the aggregates of the streams in `rows`, in the order of their first events."""
        aggregates: dict[bytes, A] = {}
        for recorded in map(self._mapper.to_domain_event, rows):
            aggregate = aggregates.get(recorded.stream_id)
            if aggregate is None:
                aggregate = aggregates[recorded.stream_id] = aggregate_type(recorded.stream_id)
            recorded.mutate(aggregate)
        return aggregates

    def reconstruct_deliveries(self, rows: list[LogRow]) -> dict[bytes, Delivery]:
        """As `reconstruct_aggregates`, skipping streams that are not deliveries."""
        intent_type = IntentRecorded.type
        first_positions = {row.first_position for row in rows if row.type == intent_type}
        return self.reconstruct_aggregates(Delivery, [row for row in rows if row.first_position in first_positions])
