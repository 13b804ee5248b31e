"""The stored function `sendbook_append`, which locks, checks and writes one WriteSet.

The whole WriteSet is uploaded as its arguments, so the lock is never held while the server waits for a client.
"""

from functools import cache

from sendbook.ledger.store.backends.base import PREPARED_MARKER
from sendbook.ledger.store.backends.postgres_arrays import BinaryArray, build_array_statement, encode_arrays
from sendbook.ledger.store.backends.postgres_server import PLANNER_SETTINGS
from sendbook.ledger.store.write_set import CHECK_STEPS, SELECT_HEAD, WRITE_STEPS, Step, WriteSet

NOTIFY_CHANNEL = "sendbook"
# Keyed by the table, so that ledgers in different schemas do not block each other.
APPEND_LOCK = "pg_advisory_xact_lock('sendbook_log'::regclass::oid::bigint)"

# A WriteSet field that is both checked and written is passed once.
_STEP_BY_FIELD = {step.field: step for step in (*CHECK_STEPS, *WRITE_STEPS)}


def build_function_ddl() -> str:
    arguments = ", ".join(
        f"{name} {sql_type}[] DEFAULT NULL" for field in _STEP_BY_FIELD for name, sql_type in _list_arguments(field)
    )
    settings = " ".join(f"SET {name} = {value}" for name, value in PLANNER_SETTINGS.items())
    checks = "\n".join(_build_step_sql(step, "IF EXISTS ({}) THEN RETURN; END IF;") for step in CHECK_STEPS)
    writes = "\n".join(_build_step_sql(step, "{};") for step in WRITE_STEPS)
    return f"""
        CREATE FUNCTION sendbook_append(decided_at_ms bigint, {arguments},
            OUT previous_head bigint, OUT append_time_ms bigint)
        LANGUAGE plpgsql {settings} SET lock_timeout = '30s' AS $body$
        DECLARE head_position bigint; head_time_ms bigint;
        BEGIN
            IF current_setting('transaction_isolation') <> 'read committed' THEN
                RAISE 'Sendbook needs default_transaction_isolation to be read committed for its role';
            END IF;
            IF current_setting('synchronous_commit') = 'off' THEN
                PERFORM set_config('synchronous_commit', 'on', true);
            END IF;
            PERFORM {APPEND_LOCK};
            {checks}
            {SELECT_HEAD} INTO head_position, head_time_ms;
            previous_head := coalesce(head_position, 0);
            append_time_ms := greatest(head_time_ms, decided_at_ms);
            {writes}
            IF cardinality(schedule_inserts_first_position) > 0 OR cardinality(changed_groups_ordering_group) > 0 THEN
                PERFORM pg_notify('{NOTIFY_CHANNEL}', '');
            END IF;
        END $body$"""


def build_function_call(write_set: WriteSet) -> tuple[str, list[BinaryArray]]:
    """Return the statement, whose $1 is the decision time, and its remaining parameters."""
    steps = write_set.list_steps(_STEP_BY_FIELD.values())
    arrays = [array for step, rows in steps for array in encode_arrays(step.columns, rows)]
    return _build_call_sql(tuple([step.field for step, _ in steps])), arrays


def _list_arguments(field: str) -> list[tuple[str, str]]:
    """Return the name and element type of each array that carries a WriteSet field."""
    columns = _STEP_BY_FIELD[field].columns
    return [(f"{field}_{name}", sql_type) for name, sql_type in zip(columns.names, columns.types, strict=True)]


def _build_step_sql(step: Step, template: str) -> str:
    array_names = [name for name, _ in _list_arguments(step.field)]
    statements = (
        build_array_statement(step.columns, array_names, statement)
        .replace("$1", "previous_head")
        .replace("$2", "append_time_ms")
        for statement in step.statements
    )
    return f"IF cardinality({array_names[0]}) > 0 THEN {' '.join(map(template.format, statements))} END IF;"


@cache
def _build_call_sql(fields: tuple[str, ...]) -> str:
    arguments = [argument for field in fields for argument in _list_arguments(field)]
    named = "".join(f", {name} => ${number}::{sql_type}[]" for number, (name, sql_type) in enumerate(arguments, 2))
    return f"SELECT * FROM sendbook_append($1::bigint{named}){PREPARED_MARKER}"
