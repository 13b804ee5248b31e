"""The tables of the current format, and creating or migrating them."""

from sendbook.ledger.domain.errors import NotALedger
from sendbook.ledger.domain.identity import IdFactory
from sendbook.ledger.store.backends.base import Database
from sendbook.ledger.store.migrations import MIGRATIONS

CURRENT_FORMAT = max(MIGRATIONS)

# The record: the data that cannot be derived from anything else.
_RECORD_DDL = (
    """CREATE TABLE sendbook_ledger (format bigint NOT NULL, id text NOT NULL, secret bytea NOT NULL,
        is_moved boolean NOT NULL DEFAULT false)""",
    # Streams are indexed by first_position, which ascends, because stream IDs are random.
    """CREATE TABLE sendbook_log (
        position bigint PRIMARY KEY, first_position bigint NOT NULL, recorded_at_ms bigint NOT NULL,
        version integer NOT NULL, stream_id bytea NOT NULL, type text NOT NULL, data bytea NOT NULL)""",
    "CREATE UNIQUE INDEX sendbook_log_versions ON sendbook_log (first_position, version)",
    "CREATE UNIQUE INDEX sendbook_log_streams ON sendbook_log (stream_id) WHERE first_position = position",
    "CREATE TABLE sendbook_content (position bigint PRIMARY KEY, personal_data bytea, message bytea)",
    "CREATE TABLE sendbook_checkpoints (size bigint PRIMARY KEY, signed_at_ms bigint NOT NULL, note text NOT NULL)",
    """CREATE TABLE sendbook_keys (
        digest bytea PRIMARY KEY, name text NOT NULL, scopes text NOT NULL, tenant text,
        created_at_ms bigint NOT NULL, expires_at_ms bigint, revoked_at_ms bigint, channels text)""",
    """CREATE TABLE sendbook_inbox (id {identity_column}, notification text NOT NULL, routing text, refusal text,
        restored_since_ms bigint)""",
    "CREATE INDEX sendbook_inbox_waiting ON sendbook_inbox (id) WHERE refusal IS NULL",
    "CREATE INDEX sendbook_inbox_set_aside ON sendbook_inbox (id) WHERE refusal IS NOT NULL",
)

# Derived and transient state. `rebuild` creates whatever is missing.
_SCHEDULE_TABLES = ("sendbook_schedule", "sendbook_parked_partitions")
_WORKING_TABLES = (*_SCHEDULE_TABLES, "sendbook_rates", "sendbook_workers", "sendbook_views")
_WORKING_DDL = (
    """CREATE TABLE IF NOT EXISTS sendbook_schedule (
        first_position bigint PRIMARY KEY, due_at bigint NOT NULL, wake_at bigint NOT NULL, expires_at bigint NOT NULL,
        owner bigint, sequence bigint, ready boolean NOT NULL, is_group_head boolean NOT NULL, started boolean NOT NULL,
        partition_key text COLLATE "C" NOT NULL, ordering_group bytea, parked boolean NOT NULL DEFAULT false)""",
    """CREATE INDEX IF NOT EXISTS sendbook_schedule_ready ON sendbook_schedule (partition_key, due_at, first_position)
        WHERE ready AND is_group_head""",
    # first_position makes the order of ties deterministic. "+ 0" keeps lookups by first_position off this index.
    "CREATE INDEX IF NOT EXISTS sendbook_schedule_wake ON sendbook_schedule (wake_at, (first_position + 0))",
    """CREATE INDEX IF NOT EXISTS sendbook_schedule_groups
        ON sendbook_schedule (ordering_group, sequence, due_at, first_position) WHERE ordering_group IS NOT NULL""",
    """CREATE UNIQUE INDEX IF NOT EXISTS sendbook_schedule_turns ON sendbook_schedule (ordering_group)
        WHERE ordering_group IS NOT NULL AND is_group_head""",
    """CREATE INDEX IF NOT EXISTS sendbook_schedule_parked
        ON sendbook_schedule (partition_key, started, due_at, first_position) WHERE parked""",
    """CREATE TABLE IF NOT EXISTS sendbook_parked_partitions (
        partition_key text COLLATE "C" PRIMARY KEY, destination text NOT NULL, wake_at bigint NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS sendbook_parked_wake ON sendbook_parked_partitions (wake_at, partition_key)",
    "CREATE INDEX IF NOT EXISTS sendbook_parked_destinations ON sendbook_parked_partitions (destination)",
    "CREATE TABLE IF NOT EXISTS sendbook_rates (channel text PRIMARY KEY, free_at_us bigint NOT NULL)",
    """CREATE TABLE IF NOT EXISTS sendbook_workers (
        id bigint PRIMARY KEY, expires_at_ms bigint NOT NULL, channels text NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS sendbook_views (
        name text PRIMARY KEY, position bigint NOT NULL, view_version bigint NOT NULL DEFAULT 0, error text)""",
)


def get_stored_format(database: Database) -> int:
    """Return the ledger's format, or 0 if there is no ledger. Raise NotALedger for a newer format."""
    if not database.has_table("sendbook_ledger"):
        return 0
    stored_format: int = database.fetch_rows("SELECT coalesce(max(format), 0) FROM sendbook_ledger")[0][0]
    if not stored_format:
        raise NotALedger(f"{database.display_name} is damaged: the table sendbook_ledger has lost its row.")
    if stored_format > CURRENT_FORMAT:
        raise NotALedger(
            f"{database.display_name} has format {stored_format}, and this release supports up to {CURRENT_FORMAT}."
            " Upgrade Sendbook."
        )
    return stored_format


def migrate_schema(database: Database, secret: bytes) -> int:
    """Create a ledger with `secret`, or migrate the existing one, atomically. Return the previous format.

    Several processes may call this concurrently.
    """
    database.initialize_storage()
    with database.transaction():
        database.lock_schema()
        stored_format = get_stored_format(database)
        if stored_format == CURRENT_FORMAT:
            return stored_format
        if stored_format:
            _run_migrations(database, stored_format)
        else:
            _create_ledger(database, secret)
        database.install_append_function()
    return stored_format


def has_schedule_tables(database: Database) -> bool:
    return all(map(database.has_table, _SCHEDULE_TABLES))


def restore_working_tables(database: Database) -> None:
    # Checked first, because on PostgreSQL even CREATE INDEX IF NOT EXISTS waits for every writer.
    if not all(map(database.has_table, _WORKING_TABLES)):
        with database.transaction():
            database.lock_schema()
            _create_working_tables(database)


def _create_ledger(database: Database, secret: bytes) -> None:
    for ddl in _RECORD_DDL:
        database.execute_ddl(ddl.format(identity_column=database.identity_column_ddl))
    for ddl in database.append_only_ddl:
        database.execute_ddl(ddl)
    _create_working_tables(database)
    ledger_id = IdFactory(secret).compute_digest("ledger").hex()
    sql = "INSERT INTO sendbook_ledger (format, id, secret) VALUES ($1, $2, $3)"
    database.execute_write(sql, CURRENT_FORMAT, ledger_id, secret)


def _run_migrations(database: Database, stored_format: int) -> None:
    """A missing schedule stays missing: an empty one would look like a ledger with nothing to send."""
    database.lock_log()
    for next_format in range(stored_format + 1, CURRENT_FORMAT + 1):
        MIGRATIONS[next_format](database)
    database.execute_write("UPDATE sendbook_ledger SET format = $1", CURRENT_FORMAT)


def _create_working_tables(database: Database) -> None:
    for ddl in (*_WORKING_DDL, *database.schedule_tuning_ddl):
        database.execute_ddl(ddl)
