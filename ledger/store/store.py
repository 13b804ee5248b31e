"""An open ledger database, and the components that work on it."""

from random import Random, SystemRandom

from sendbook.ledger.domain.aggregate import LastEventAggregate
from sendbook.ledger.domain.errors import NotALedger
from sendbook.ledger.domain.flow_control import ALL_CHANNELS, get_pause_stream_id
from sendbook.ledger.domain.identity import IdFactory
from sendbook.ledger.store import schema
from sendbook.ledger.store.append_cache import AppendCache
from sendbook.ledger.store.application import LogApplication
from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.content import ContentStore
from sendbook.ledger.store.inbox import Inbox
from sendbook.ledger.store.rate_limiter import RateLimiter
from sendbook.ledger.store.recorder import LogRecorder
from sendbook.ledger.store.schedule import Schedule
from sendbook.ledger.store.worker_registry import WorkerRegistry


class Store:
    """Raises NotALedger if `database` has another format, or holds no ledger and `create` is False."""

    def __init__(self, database: Database, random: Random | None = None, *, create: bool) -> None:
        self.database = database
        self.random = random or SystemRandom()
        try:
            self.id, self.secret = self._open_ledger(create)
        except BaseException:
            database.close()
            raise
        self.id_factory = IdFactory(self.secret)
        self.application = LogApplication(LogRecorder(database))
        self.recorder = self.application.recorder
        self.mapper = self.application.mapper
        self.repository = self.application.repository
        self.content = ContentStore(self.recorder)
        self.schedule = Schedule(database)
        self.inbox = Inbox(database, self.id)
        self.append_cache = AppendCache()
        self.cached_global_pause = LastEventAggregate(get_pause_stream_id(self.id_factory, ALL_CHANNELS))
        """The pause of all channels as last read. It may be stale, and no event is appended to this instance."""
        self.rate_limiter = RateLimiter(database)
        self.worker_registry = WorkerRegistry(database)

    def _open_ledger(self, create: bool) -> tuple[str, bytes]:
        """Return the ledger's ID and secret."""
        database, name = self.database, self.database.display_name
        stored_format = schema.get_stored_format(database)
        if not stored_format:
            if not create:
                raise NotALedger(f"{name} holds no Sendbook ledger. `sendbook migrate` creates one in it.")
            schema.migrate_schema(database, self.random.randbytes(32))
        elif stored_format < schema.CURRENT_FORMAT:
            raise NotALedger(f"{name} has the older format {stored_format}. Run `sendbook migrate` with it as --db.")
        [(id, secret)] = database.fetch_rows("SELECT id, secret FROM sendbook_ledger")
        return id, secret
