import psycopg
import pytest

from tests.support.postgres import Postgres


def test_database_is_dropped_despite_open_connection(postgres):
    with postgres.open_database() as dsn:
        connection = psycopg.connect(dsn)
    with pytest.raises(psycopg.OperationalError, match="does not exist"):
        psycopg.connect(dsn)
    connection.close()


def test_crashed_server_restarts_on_same_port_and_retains_commits(own_postgres):
    dsn = Postgres(f"host=127.0.0.1 port={own_postgres.port} user=postgres application_name='a b'").create_database()
    with psycopg.connect(dsn) as connection:
        connection.execute("CREATE TABLE committed AS SELECT current_setting('application_name')")
    own_postgres.stop("immediate")
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(dsn)
    own_postgres.start()
    with psycopg.connect(dsn) as connection:
        assert connection.execute("TABLE committed").fetchall() == [("a b",)]
