"""The migration to each format from the one before it. All of them run in one transaction.

Tables outside the record may be missing, because a rebuild restores them.
"""

from collections.abc import Callable

from sendbook.ledger.store.backends.base import Database
lazy from sendbook.ledger.store.schedule_migration import migrate_schedule

_FORMAT_2_VIEW_COLUMNS = frozendict(
    aliases={"origin": "first_position", "term": "blind_index"},
    deliveries={"origin": "first_position"},
    gates={"origin": "first_position"},
    suppressions={"origin": "first_position"},
    unmatched={"origin": "first_position", "term": "blind_index", "stream": "stream_id"},
)
_FORMAT_2_VIEW_TABLES = frozendict(gates="holds", traffic="throughput_counters", tallies="event_counters")
# A format 1 process that is still running fails on these columns, before it can write outside the inbox.
_FORMAT_2_COLUMNS = frozendict(
    sendbook_views={"version": "view_version"},
    sendbook_keys={"created_at": "created_at_ms", "expires_at": "expires_at_ms", "revoked_at": "revoked_at_ms"},
    sendbook_workers={"alive_until": "expires_at_ms"},
    sendbook_schedule={
        "origin": "first_position",
        "lane": "partition_key",
        "line": "ordering_group",
        "turn": "is_group_head",
    },
    sendbook_log={"origin": "first_position", "at": "recorded_at_ms", "stream": "stream_id"},
    sendbook_content={"note": "personal_data"},
    sendbook_checkpoints={"at": "signed_at_ms"},
)


def _migrate_to_format_2(database: Database) -> None:
    """Change the catalog and the schedule, so that the time depends only on the number of open deliveries."""
    # A view also has tables with the second prefix while it is being rebuilt.
    for prefix in ("sendbook_", "sendbook_next_"):
        for table, new_names in _FORMAT_2_VIEW_COLUMNS.items():
            _rename_columns(database, prefix + table, new_names)
        for table, new_name in _FORMAT_2_VIEW_TABLES.items():
            if database.has_table(prefix + table):
                database.execute_ddl(f"ALTER TABLE {prefix}{table} RENAME TO {prefix}{new_name}")
    for table, new_names in _FORMAT_2_COLUMNS.items():
        _rename_columns(database, table, new_names)
    database.execute_ddl("ALTER TABLE sendbook_ledger ADD COLUMN is_moved boolean NOT NULL DEFAULT false")
    database.execute_ddl("ALTER TABLE sendbook_keys ADD COLUMN channels text")
    database.execute_ddl("ALTER TABLE sendbook_inbox ADD COLUMN restored_since_ms bigint")
    if database.has_table("sendbook_schedule"):
        migrate_schedule(database)


def _rename_columns(database: Database, table: str, new_names: dict[str, str]) -> None:
    if database.has_table(table):
        for name, new_name in new_names.items():
            database.execute_ddl(f"ALTER TABLE {table} RENAME COLUMN {name} TO {new_name}")


MIGRATIONS: frozendict[int, Callable[[Database], None]] = frozendict({2: _migrate_to_format_2})
