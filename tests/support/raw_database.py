"""Direct access to a ledger's database, which bypasses the product."""

import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import psycopg

from tests.support.postgres import find_bin_directory

_CAT = "import glob, sys; [sys.stdout.buffer.write(open(f, 'rb').read()) for f in glob.glob(sys.argv[1] + '*')]"


def is_postgres(db):
    return db.startswith("postgresql://")


def find_residual_data(db, *strings):
    """Return the `strings` that occur, raw or hex-encoded, in the SQLite files or in the output of pg_dump."""
    # Another process reads the files, because closing one here would release this process's SQLite locks.
    command = [find_bin_directory() / "pg_dump"] if is_postgres(db) else [sys.executable, "-S", "-c", _CAT]
    stored = subprocess.run([*command, db], capture_output=True, check=True).stdout
    return [string for string in strings if string.encode() in stored or string.encode().hex().encode() in stored]


@contextmanager
def open_raw_connection(db):
    with closing(psycopg.connect(db) if is_postgres(db) else sqlite3.connect(db, timeout=30)) as connection:
        yield connection
        connection.commit()


def insert_into_inbox(db, *payloads):
    placeholder = "%s" if is_postgres(db) else "?"
    with open_raw_connection(db) as connection:
        for payload in payloads:
            connection.execute(f"INSERT INTO sendbook_inbox (notification) VALUES ({placeholder})", [payload])
