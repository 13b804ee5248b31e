"""The eventsourcing application through which commands load aggregates and save events."""

from collections.abc import Sequence
from typing import Any, cast, override
from uuid import UUID

from eventsourcing.application import Application
from eventsourcing.domain import DomainEventProtocol
from eventsourcing.persistence import EventStore, InfrastructureFactory, Recording
from eventsourcing.popo import POPOFactory
from eventsourcing.utils import Environment, EnvType

from sendbook.ledger.store.mapper import EventMapper
from sendbook.ledger.store.recorder import LogRecorder
from sendbook.ledger.store.repository import LedgerRepository


class LogEventStore(EventStore[UUID]):
    @override
    def put(self, domain_events: Sequence[DomainEventProtocol[UUID]], **kwargs: Any) -> list[Recording[UUID]]:
        """Return no recordings: they cost more than the append's own encoding, and `write_set.result` replaces them."""
        self.recorder.insert_events(list(map(self.mapper.to_stored_event, domain_events)), **kwargs)
        return []


class LogApplication(Application[UUID]):
    """`save(*events, write_set=...)` appends atomically, and raises IntegrityError if the write set is stale."""

    mapper: EventMapper
    recorder: LogRecorder

    def __init__(self, recorder: LogRecorder, env: EnvType | None = None) -> None:
        self.recorder = recorder
        super().__init__(env)

    @property
    @override
    def repository(self) -> LedgerRepository:
        return cast(LedgerRepository, super().repository)

    @override
    def construct_factory(self, env: Environment) -> InfrastructureFactory[Any]:
        # The library's environment variables are meant for the user's own applications, and must not affect this one.
        return POPOFactory(Environment(self.name, {}))

    @override
    def construct_mapper(self) -> EventMapper:
        return EventMapper()

    @override
    def construct_recorder(self) -> LogRecorder:
        return self.recorder

    @override
    def construct_event_store(self) -> LogEventStore:
        return LogEventStore(self.mapper, self.recorder)

    @override
    def construct_repository(self) -> LedgerRepository:
        return LedgerRepository(self.events, self.mapper, self.recorder)
