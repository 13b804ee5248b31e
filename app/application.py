"""A read-only view of a ledger for the tools of the eventsourcing library."""

from collections.abc import Sequence
from typing import Any, NoReturn, override

from eventsourcing.persistence import StoredEvent
from eventsourcing.utils import EnvType

from sendbook.ledger.domain.errors import ConfigError, InvalidInput
from sendbook.ledger.domain.recorded_event import RecordedEvent
from sendbook.ledger.store.application import LogApplication, LogEventStore
from sendbook.ledger.store.backends.connect import connect_database
from sendbook.ledger.store.recorder import LogRecorder
from sendbook.ledger.store.store import Store
from sendbook.ledger.store.write_set import WriteSet

__all__ = ["LedgerApplication", "RecordedEvent"]

_READ_ONLY_MESSAGE = "LedgerApplication is read-only. Record events through sendbook.Ledger, which enforces the rules."


class _ReadOnlyRecorder(LogRecorder):
    @override
    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> NoReturn:
        raise InvalidInput(_READ_ONLY_MESSAGE)

    @override
    def append_write_set(self, write_set: WriteSet) -> NoReturn:
        raise InvalidInput(_READ_ONLY_MESSAGE)


class _ReadOnlyEventStore(LogEventStore):
    @override
    def put(self, domain_events: Sequence[object], **kwargs: Any) -> NoReturn:
        raise InvalidInput(_READ_ONLY_MESSAGE)


class LedgerApplication(LogApplication):
    """Reads the ledger at SENDBOOK_DB, from `env` or the environment. Topics are the events' type names."""

    name = "Sendbook"

    def __init__(self, env: EnvType | None = None) -> None:
        location = self.construct_env(self.name, env).get("SENDBOOK_DB")
        if not location:
            raise ConfigError("LedgerApplication needs SENDBOOK_DB in its env.")
        store = Store(connect_database(location, create=False), create=False)
        super().__init__(_ReadOnlyRecorder(store.database), env)

    @override
    def construct_event_store(self) -> LogEventStore:
        return _ReadOnlyEventStore(self.mapper, self.recorder)

    @override
    def close(self) -> None:
        super().close()
        self.recorder.database.close()
