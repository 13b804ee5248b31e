"""Each test pins a behaviour of the HTTP client that an outcome depends on."""

import asyncio
import gzip
import socket
import ssl
import subprocess
import sys
import time
from datetime import timedelta
from email.utils import formatdate

import pytest
import trustme
from pydantic import ValidationError

from sendbook.channels import Webhook
from sendbook.channels.http import MAX_RESPONSE_BYTES, HttpChannel, HttpClient
from sendbook.channels.http_response import classify_provider_status, parse_retry_after
from sendbook.testing.conformance import make_message, run_on, send_once
from sendbook.testing.sink import DROP, HANG, ScriptedSink, SinkReply

PATH = "/hooks/s3cret?token=s3cret"


def post_json(url, **settings):
    channel = HttpChannel(**settings)
    return run_on(channel, lambda: channel.request("POST", url + PATH, body=b"{}"))


def get_failure(url, **settings):
    outcome = post_json(url, **settings)
    assert "s3cret" not in repr(outcome)
    return outcome.kind, outcome.code


def test_request_is_sent_unchanged_and_response_is_readable():
    with ScriptedSink(SinkReply(201, {"X-Id": "7", "X-Odd": "\xff"}, '{"id": "a"}')) as sink:
        channel = HttpChannel()
        url = sink.url + PATH
        response = run_on(channel, lambda: channel.request("PUT", url, headers={"X-A": "b"}, body=b"\0\xff"))
    [request] = sink.requests
    assert (request.method, request.path, request.headers["x-a"], request.body) == ("PUT", PATH, "b", b"\0\xff")
    assert (response.status, response.json()) == (201, {"id": "a"})
    assert (response.header("x-id"), response.header("x-odd")) == ("7", None)


def test_disconnect_after_the_request_is_uncertain_and_not_retried():
    async def post_twice():
        return [await channel.request("POST", sink.url, body=b"{}") for _ in range(2)]

    with ScriptedSink(DROP, 200, DROP) as sink:
        assert get_failure(sink.url) == ("uncertain", "connection-lost")
        channel = HttpChannel()
        assert run_on(channel, post_twice)[1].kind == "uncertain"
    assert len(sink.requests) == 3


def test_response_timeout_is_uncertain():
    with ScriptedSink(HANG) as sink:
        assert get_failure(sink.url, timeout="1s") == ("uncertain", "timeout")


def test_refused_connection_is_transient():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert get_failure(f"http://127.0.0.1:{closed.getsockname()[1]}") == ("transient", "connection-refused")


def test_tls_handshake_timeout_is_transient():
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        url = f"https://127.0.0.1:{unresponsive.getsockname()[1]}"
        assert get_failure(url, timeout="1s") == ("transient", "connect-timeout")


def test_invalid_header_value_is_a_channel_fault_and_sends_nothing():
    with ScriptedSink() as sink:
        channel = HttpChannel()
        outcome = run_on(channel, lambda: channel.request("POST", sink.url, headers={"x-a": "s3cret\r\nx-b: c"}))
    assert outcome.kind == "channel-fault" and "s3cret" not in repr(outcome) and not sink.requests


def test_certificate_is_verified_against_the_host_name_when_the_address_is_pinned(tmp_path):
    authority, tls, ca_file = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1", "right.test").configure_cert(tls)
    authority.cert_pem.write_to_path(ca_file)

    async def post_pinned(name):
        client = HttpClient(timedelta(seconds=30), ca_file, pins={name: "127.0.0.1"})
        return await client.request("POST", f"https://{name}:{sink.port}", {}, b"")

    with ScriptedSink(tls=tls) as sink:
        assert get_failure(sink.url) == ("channel-fault", "tls-certificate")
        assert post_json(sink.url, ca_file=ca_file).ok
        ca_file.write_text(ca_file.read_text(), "utf-8-sig")
        assert post_json(sink.url, ca_file=ca_file).ok
        assert asyncio.run(post_pinned("right.test")).ok
        assert asyncio.run(post_pinned("wrong.test")).code == "tls-certificate"
    assert len(sink.requests) == 3
    with pytest.raises(ValidationError, match="PEM certificates"):
        HttpChannel(ca_file=tmp_path / "missing.pem")


def test_redirect_is_not_followed():
    with ScriptedSink() as redirect_target, ScriptedSink(SinkReply(307, {"Location": redirect_target.url})) as sink:
        assert post_json(sink.url).status == 307
    assert not redirect_target.requests


def test_proxy_environment_variables_are_ignored(monkeypatch):
    with ScriptedSink() as proxy, ScriptedSink() as sink:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        post_json(sink.url)
    assert (len(proxy.requests), len(sink.requests)) == (0, 1)


def test_response_is_not_decompressed():
    compressed = gzip.compress(b"0" * 1_000_000)
    with ScriptedSink(SinkReply(200, {"Content-Encoding": "gzip"}, compressed)) as sink:
        assert post_json(sink.url).body == compressed
    assert "accept-encoding" not in sink.requests[0].headers


def test_oversized_response_is_truncated_at_the_limit():
    with ScriptedSink(SinkReply(200, {"Content-Length": str(10**12)}, b"x" * 1_000_000)) as sink:
        response = post_json(sink.url)
    assert len(response.body) == MAX_RESPONSE_BYTES and not response.broken


@pytest.mark.parametrize("extra_headers", [{"Connection": "close"}, {}], ids=["truncated", "stalled"])
def test_success_status_is_accepted_when_the_body_is_truncated_or_stalls(extra_headers):
    with ScriptedSink(SinkReply(200, {"Content-Length": "100", **extra_headers}, "ok")) as sink:
        assert send_once(Webhook(url=sink.url, timeout="2s"), make_message()).kind == "accepted"


def test_non_utf8_response_does_not_change_the_outcome():
    with ScriptedSink(*(SinkReply(status, {"Retry-After": "\xff"}, b"\0\xff\xe2") for status in (500, 200))) as sink:
        failed, accepted = (send_once(Webhook(url=sink.url), make_message()) for _ in range(2))
    assert (failed.kind, failed.detail, failed.retry_after) == ("transient", "\0\ufffd\ufffd", None)
    assert accepted.kind == "accepted"


def test_connections_are_reused_for_any_response_body():
    async def send_sequentially():
        for _ in range(30):
            await channel.send(make_message())

    with ScriptedSink(*[204, 200, SinkReply(body="x" * 20_000), SinkReply(500, body="no")] * 7) as sink:
        channel = Webhook(url=sink.url)
        run_on(channel, send_sequentially)
    # The pool reclaims a connection just after the response, so an immediate next send may open another.
    assert len({request.connection for request in sink.requests}) <= 5


def test_concurrent_sends_do_not_wait_for_a_connection():
    async def send_concurrently():
        sends = asyncio.gather(*(channel.send(make_message()) for _ in range(50)))
        await asyncio.to_thread(sink.wait_for, 50)
        sink.release()
        return await sends

    with ScriptedSink(default=HANG) as sink:
        channel = Webhook(url=sink.url, timeout="60s")
        assert {outcome.kind for outcome in run_on(channel, send_concurrently)} == {"accepted"}


def test_process_that_only_validated_can_fork_a_sender():
    program = """
import os, sys
from sendbook.channels import Webhook
from sendbook.ledger.domain.notification import Notification
from sendbook.testing.conformance import make_message, send_once
channel = Webhook(url=sys.argv[1])
channel.check(None, Notification(key="k", channel="c", body="b"))
os.wait() if os.fork() else print(send_once(channel, make_message()).kind)
"""
    with ScriptedSink() as sink:
        assert subprocess.check_output([sys.executable, "-c", program, sink.url], timeout=60) == b"accepted\n"


@pytest.mark.parametrize(
    "header",
    ["-1", "0", "nan", "inf", "1e3", "9" * 5000, "", "soon", "٣", formatdate(0), "1 Jan 99999999999999 00:00 GMT"],
    ids=lambda header: header[:12],
)
def test_invalid_retry_after_is_ignored(header):
    assert parse_retry_after(header) is None


def test_retry_after_accepts_seconds_or_a_date():
    assert [parse_retry_after(header) for header in ("0.5", " 120 ", "9999999999")] == [0.5, 120, 9999999999]
    assert 500 < parse_retry_after(formatdate(time.time() + 600, usegmt=True)) <= 600
    assert 1e11 < parse_retry_after("Fri, 31 Dec 9999 23:59:59 GMT") < 1e12


def test_first_of_duplicate_retry_after_headers_is_used():
    with ScriptedSink(SinkReply(429, {"Retry-After": "7\r\nRetry-After: 9"})) as sink:
        assert post_json(sink.url).outcome().retry_after == 7


def test_provider_5xx_is_uncertain_except_503():
    assert list(map(classify_provider_status, (500, 502, 504, 503))) == ["uncertain"] * 3 + ["transient"]
    assert list(map(classify_provider_status, (302, 401, 404, 422))) == ["channel-fault"] * 3 + ["content-rejected"]
