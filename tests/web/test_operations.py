import json
import logging
import re
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from sendbook import Ledger, Outcome, SendbookError, StoreError, StoreUnavailable
from sendbook.commands.dispatch.dispatcher import Dispatcher
from sendbook.projections.queries.stats import ChannelStats
from sendbook.web import create_app, metrics
from sendbook.web.logs import JsonFormatter
from sendbook.web.routes import probes
from sendbook.web.server import run_server
from tests.support.internals import get_store
from tests.support.waiting import wait_until
from tests.web.helpers import NOTIFICATION, make_notification, parse_problem, sqlite_only

ALERT_RULES_PATH = Path(__file__).parents[2] / "docs" / "examples" / "alerts.yml"


def make_failing_stub(error):
    def raise_error(*arguments, **options):
        raise error

    return raise_error


def test_metrics_export_every_channel_stats_field(api, ledger, provider, clock):
    provider.script_outcomes("bad", Outcome.content_rejected("too-long"))
    ledger.send_many([make_notification("good"), make_notification("bad")])
    ledger.work(drain=True)
    ledger.send(make_notification("waiting"))
    clock.advance("90s")
    assert api.get("/v1/stats?window=1h").json() == ledger.stats(window="1h").model_dump(mode="json")
    families = list(text_string_to_metric_families(api.get("/metrics").text))
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert metrics.SCALAR_METRICS.keys() | metrics.BREAKDOWN_METRICS.keys() == ChannelStats.model_fields.keys()
    assert samples["sendbook_recent_recorded", "email"] == 3
    assert samples["sendbook_recent_first_attempt_success_ratio", "email"] == 0.5
    assert samples["sendbook_queue_lag_seconds", "email"] == 90
    assert samples["sendbook_deliveries", "email", "failed"] == 1
    assert samples["sendbook_finding", "no-worker", "problem", ""] == 1
    assert samples["sendbook_http_responses_total", "/v1/stats", "200"] == 1
    referenced_names = {
        name.removesuffix("_total") for name in re.findall(r"sendbook_\w+", ALERT_RULES_PATH.read_text())
    }
    assert len(referenced_names) > 3
    assert referenced_names <= {family.name for family in families}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Debian's prometheus package")
@sqlite_only
def test_promtool_accepts_metrics_and_example_alert_rules(api, ledger):
    ledger.send(NOTIFICATION)
    for arguments in (["metrics"], ["rules", ALERT_RULES_PATH]):
        command = ["promtool", "check", *arguments]
        result = subprocess.run(command, input=api.get("/metrics").content, capture_output=True)
        assert result.returncode == 0, result.stderr + result.stdout


def test_database_outage_fails_readiness_and_sends_but_not_liveness(own_postgres, provider, start_server):
    with Ledger(own_postgres.create_database(), channels={"email": provider.make_channel()}) as ledger:
        api = start_server(ledger)("admin")
        assert api.get("/readyz").json() == {"status": "ok"}
        own_postgres.stop()
        # A bound socket that doesn't listen refuses connections, and keeps other processes off the port.
        with socket.socket() as reserved_port:
            reserved_port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved_port.bind(("127.0.0.1", own_postgres.port))
            wait_until(lambda: api.get("/readyz").status_code == 503)
            response = api.post("/v1/notifications", json=NOTIFICATION)
            assert (parse_problem(response), response.headers["retry-after"]) == ((503, "unavailable"), "1")
            assert str(own_postgres.port) not in response.text
            assert api.get("/healthz").status_code == 200
        own_postgres.start()
        wait_until(lambda: api.post("/v1/notifications", json=NOTIFICATION).is_success)
        assert len(list(ledger.list())) == 1


@sqlite_only
def test_commit_failure_fails_readiness(api, ledger, monkeypatch):
    monkeypatch.setattr(probes, "_COMMIT_FAILURE_WINDOW_SECONDS", 600)
    recorder = get_store(ledger).recorder
    monkeypatch.setattr(recorder, "append_write_set", make_failing_stub(StoreUnavailable("the disk is full.")))
    assert parse_problem(api.post("/v1/notifications", json=NOTIFICATION)) == (503, "unavailable")
    assert parse_problem(api.get("/readyz")) == (503, "commits-failing")


@sqlite_only
def test_stalled_worker_fails_liveness_and_readiness_until_it_resumes(ledger, start_server, monkeypatch):
    resume_event, run_dispatch_cycle = threading.Event(), Dispatcher.run_dispatch_cycle

    def run_cycle_after_resume(*arguments):
        return resume_event.wait(60) and run_dispatch_cycle(*arguments)

    monkeypatch.setattr(Dispatcher, "run_dispatch_cycle", run_cycle_after_resume)
    monkeypatch.setattr(probes, "_READINESS_STALL_SECONDS", 0.2)
    monkeypatch.setattr(probes, "_LIVENESS_STALL_SECONDS", 0.3)
    client = start_server(ledger, work=True)()
    wait_until(lambda: client.get("/healthz").status_code == 503)
    assert parse_problem(client.get("/readyz")) == (503, "worker-stalled")
    resume_event.set()
    wait_until(lambda: client.get("/healthz").is_success and client.get("/readyz").is_success)


@sqlite_only
def test_run_server_raises_when_worker_fails(ledger, monkeypatch):
    monkeypatch.setattr(Dispatcher, "run_dispatch_cycle", make_failing_stub(StoreError("the file is damaged.")))
    with pytest.raises(SendbookError, match="the worker failed"):
        run_server(ledger, port=0)


@sqlite_only
def test_response_and_log_omit_exception_and_third_party_messages(api, ledger, monkeypatch, caplog):
    monkeypatch.setattr(ledger, "status", make_failing_stub(KeyError("hidden@example.test")))
    response = api.get("/v1/deliveries/x")
    assert parse_problem(response) == (500, "server-error")
    logging.getLogger("some.client").warning("could not reach https://example.test/hidden")
    wait_until(lambda: any(record.exc_info for record in caplog.records))
    log_lines = [JsonFormatter().format(record) for record in caplog.records]
    assert "hidden" not in response.text + "".join(log_lines)
    [error_entry] = [entry for entry in map(json.loads, log_lines) if "error" in entry]
    assert (error_entry["error"], error_entry["stack"][-1].endswith(" raise_error")) == ("KeyError", True)


def test_app_works_when_mounted_under_prefix_without_lifespan(ledger):
    parent_app = FastAPI()
    parent_app.mount("/sendbook", create_app(ledger))
    with TestClient(parent_app) as client:
        assert parse_problem(client.get("/sendbook/v1/events")) == (401, "unauthenticated")
        client.headers["Authorization"] = f"Bearer {ledger.create_key('shop', ['admin'])}"
        id = client.post("/sendbook/v1/notifications", json=NOTIFICATION).json()["id"]
        assert client.get(f"/sendbook/v1/deliveries/{id}").json()["key"] == "order-1"
        assert client.get("/sendbook/readyz").status_code == 200
        assert client.get("/sendbook/openapi.json").json()["servers"] == [{"url": "/sendbook"}]
        assert client.get("/sendbook/").url.path == "/sendbook/console/sign-in"
