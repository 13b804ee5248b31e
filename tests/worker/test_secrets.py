import logging
import socket

import pytest
from pydantic import SecretStr

from sendbook import Channel
from sendbook.testing import DROP, SinkReply
from tests.support.internals import get_backend_name, get_store
from tests.support.ledgers import drain_with_retries

SIGNING_SECRET = "c2lnbmluZy1zZWNyZXQtZm9yLXRoaXMtdGVzdCE="
URL_SECRET = "path0secret"
HEADER_SECRET = "head0secret"
TOKEN = "tok0secret"


class TokenLeakingChannel(Channel):
    token: SecretStr

    async def send(self, message):
        raise RuntimeError(f"login failed with {self.token.get_secret_value()}")


@pytest.fixture
def refusing_url():
    """The URL of a socket that is bound but not listening, and so refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        _, port = bound_socket.getsockname()
        yield f"http://127.0.0.1:{port}"


def make_echo_reply(status):
    return lambda request: SinkReply(status, {"location": request.path}, f"{request.path} {request.headers}")


def dump_tables(ledger):
    database = get_store(ledger).database
    is_postgres = get_backend_name(database) == "postgres"
    catalog_sql = "SELECT tablename FROM pg_tables" if is_postgres else "SELECT tbl_name FROM sqlite_master"
    tables = {name for (name,) in database.fetch_rows(catalog_sql) if name.startswith("sendbook_")}
    return [database.fetch_rows(f"SELECT * FROM {table}") for table in tables]


def test_failures_leak_no_credential_to_tables_logs_or_query_results(open_ledger, sink, refusing_url, clock, caplog):
    caplog.set_level(logging.DEBUG)
    headers = {"Authorization": f"Bearer {HEADER_SECRET}"}
    settings = {"type": "webhook", "secret": f"whsec_{SIGNING_SECRET}", "headers": headers}
    urls = {"echoing": sink.url, "refusing": refusing_url}
    channels = {name: {**settings, "url": f"{url}/hooks/{URL_SECRET}?token={URL_SECRET}"} for name, url in urls.items()}
    ledger = open_ledger({"channels": channels}, channels={"raising": TokenLeakingChannel(token=TOKEN)})
    sink.script(make_echo_reply(500), make_echo_reply(401), make_echo_reply(302), DROP, make_echo_reply(400))
    ledger.send_many({"key": name, "channel": name, "body": "b"} for name in ledger.channels)
    drain_with_retries(ledger, clock, rounds=4)
    histories = [str(ledger.history(name)) for name in ledger.channels]
    results = [histories, list(ledger.list()), list(ledger.events()), ledger.config, ledger.channels, ledger.holds()]
    dump = repr([results, dump_tables(ledger), caplog.text])
    assert len(sink.requests) == 5 and "login failed with" in dump and "webhook-id" in dump
    assert [secret for secret in (SIGNING_SECRET, URL_SECRET, HEADER_SECRET, TOKEN) if secret in dump] == []
