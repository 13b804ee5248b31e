import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from sendbook import Ledger
from sendbook.testing.sink import HANG, ScriptedSink
from sendbook.web.console.sessions import Sessions
from tests.support.waiting import wait_until
from tests.web.helpers import create_http_client, make_notification, sqlite_only

PATHS_WITH_SECRETS = ("/v1/deliveries/hidden?x=hidden", "/v1/deliveries?to=hidden", "/unsubscribe/hidden", "/hidden")


@contextmanager
def run_serve_command(working_directory, db, *arguments):
    program = [sys.executable, "-c", "import sys, sendbook.cli; sys.exit(sendbook.cli.main())"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SENDBOOK_")}
    with subprocess.Popen(
        [*program, "serve", "--db", db, "--json", *arguments],
        cwd=working_directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def sink(tmp_path):
    with ScriptedSink() as sink:
        (tmp_path / "sendbook.toml").write_text(f'[channels.email]\ntype = "webhook"\nurl = "{sink.url}/hidden"\n')
        yield sink


def test_first_start_prints_sign_in_link_logs_no_secrets_and_drains_on_sigterm(tmp_path, db, sink):
    sink.script(HANG)
    with run_serve_command(tmp_path, db, "--port", "0", "--log-level", "debug") as process:
        startup_info = json.loads(process.stdout.readline())
        with (
            Ledger(db) as ledger,
            create_http_client(startup_info["url"], key := ledger.create_key("shop", ["admin"])) as api,
        ):
            assert api.base_url.host == "127.0.0.1"
            assert api.get(startup_info["sign_in"]).status_code == 200
            token = startup_info["sign_in"].partition("token=")[2]
            assert Sessions(ledger).create_from_link(token).has_scope("admin")
            api.post("/v1/notifications", json=make_notification("hidden", to="hidden@example.test", body='"hidden"'))
            for path in PATHS_WITH_SECRETS:
                api.get(path)
            wait_until(lambda: sink.requests)
            assert is_listening(process)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(process))
            sink.release()
            log = process.communicate(timeout=60)[1]
            assert (process.returncode, ledger.status("hidden").status) == (0, "sent-to-provider")
    log_entries = [json.loads(line) for line in log.splitlines()]
    logged_requests = [(entry.get("route"), entry.get("status"), entry.get("actor")) for entry in log_entries]
    assert ("/v1/notifications", 201, "shop") in logged_requests
    assert [secret for secret in ("hidden", key, token) if secret in log] == []


def is_listening(process):
    return any(connection.status == psutil.CONN_LISTEN for connection in psutil.Process(process.pid).net_connections())


@sqlite_only
@pytest.mark.slow
def test_existing_key_suppresses_sign_in_link_and_port_in_use_is_one_line_error(tmp_path, db, sink):
    with Ledger(db) as ledger:
        ledger.create_key("shop", ["send"])
    with Ledger(db) as ledger, run_serve_command(tmp_path, db, "--port", "0", "--no-worker") as first_process:
        startup_info = json.loads(first_process.stdout.readline())
        assert (startup_info["sign_in"], ledger.doctor().workers) == (None, 0)
        with run_serve_command(tmp_path, db, "--port", startup_info["url"].rpartition(":")[2]) as second_process:
            [line] = second_process.communicate(timeout=60)[1].splitlines()
    assert (second_process.returncode, line.startswith("can't listen on 127.0.0.1 port")) == (1, True)
