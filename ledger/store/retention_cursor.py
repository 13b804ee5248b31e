"""The log position that retention has reached. If its table is lost, the log is scanned again from the start."""

from sendbook.ledger.store.backends.base import Database


def load_retention_position(database: Database) -> int:
    if not database.has_table("sendbook_retention"):
        with database.transaction():
            database.lock_schema()
            if not database.has_table("sendbook_retention"):
                database.execute_ddl("CREATE TABLE sendbook_retention (position bigint PRIMARY KEY)")
                database.execute_write("INSERT INTO sendbook_retention (position) VALUES (0)")
    position: int = database.fetch_rows("SELECT position FROM sendbook_retention")[0][0]
    return position


def advance_retention_position(database: Database, position: int) -> None:
    database.execute_write("UPDATE sendbook_retention SET position = $1 WHERE position < $1", position)
