import http.client
import socket
import time
from urllib.parse import urlsplit

import pytest
lazy from standardwebhooks import Webhook

from benchmarks.sink import Sink
from benchmarks.workload import BODY_BYTES, SECRET, make_body, run_in_subprocess
lazy from benchmarks import pgqueuer_runs


def test_sink_counts_requests_split_across_packets():
    requests = b"".join(b"POST / HTTP/1.1\r\nWebhook-Id: %c\r\nContent-Length: 4\r\n\r\n\r\n\r\n" % id for id in b"aab")
    with Sink() as sink, socket.create_connection(("127.0.0.1", urlsplit(sink.url).port), timeout=30) as client:
        responses = client.makefile("rb")
        for chunk, response_count in ((requests[:-2], 2), (requests[-2:], 1)):
            client.sendall(chunk)
            status_lines = [responses.readline() for _ in range(3 * response_count)][::3]
            assert status_lines == [b"HTTP/1.1 200 OK\r\n"] * response_count
        report = sink.collect_report()
        assert (report.request_count, report.distinct_ids) == (3, 2)
        assert sink.collect_report().request_count == 0


def test_sink_applies_delay_and_failure_rate():
    with Sink(delay_seconds=0.005, failure_rate=0.5, record_arrivals=True) as sink:
        client = http.client.HTTPConnection(urlsplit(sink.url).netloc, timeout=30)
        started_at, accepted_ids = time.monotonic(), set()
        for id in map(str, range(20)):
            client.request("POST", "/", make_body(1), {"webhook-id": id})
            with client.getresponse() as response:
                accepted_ids |= {id} if response.status == 200 else set()
        client.close()
        assert time.monotonic() - started_at > 20 * 0.003
        report = sink.collect_report()
    assert set(report.arrival_times) == accepted_ids and 0 < report.failure_count == 20 - len(accepted_ids) < 20
    assert min(report.arrival_times.values()) > started_at


def test_pgqueuer_baseline_signs_webhooks_and_delivers_each_once(postgres_dsn):
    pytest.importorskip("pgqueuer")
    assert len(make_body(7)) == BODY_BYTES
    headers = pgqueuer_runs.build_signed_headers("id", make_body(7).encode())
    assert Webhook(SECRET).verify(make_body(7), headers)["data"]["order"] == 7
    with Sink() as sink:
        run_in_subprocess(pgqueuer_runs.submit_and_deliver, postgres_dsn, sink.url, 300)
        report = sink.collect_report()
    assert (report.request_count, report.distinct_ids) == (300, 300)
