"""Host names resolve through a stub, and every address that a send can reach is a socket of this test."""

import asyncio
import socket
import threading
from typing import override

import pytest

from sendbook.channels import Webhook, guard
from sendbook.channels.http import HttpClient
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.testing.conformance import make_message, run_on, send_once
from sendbook.testing.sink import DROP, HANG, ScriptedSink

LOOPBACK = ["127.0.0.1"]


def make_stubbed_channel(*results, allow=("127.0.0.1/32",), **settings):
    """Return a channel whose resolver yields `results` in order, repeating the last, and its list of queries."""
    queried_hosts = []

    class StubResolverWebhook(Webhook):
        @override
        async def resolve(self, host):
            queried_hosts.append(host)
            result = results[min(len(queried_hosts), len(results)) - 1]
            await asyncio.sleep(60 if result == "hang" else 0)
            if isinstance(result, Exception):
                raise result
            return result

    return StubResolverWebhook(allow_networks=allow, **settings), queried_hosts


def send_sequentially(channel, *urls):
    async def send_all():
        return [await channel.send(make_message(url)) for url in urls]

    return [(outcome.kind, outcome.code) for outcome in run_on(channel, send_all)]


@pytest.fixture
def sink():
    with ScriptedSink() as sink, socket.socket() as refusing:
        refusing.bind(("127.0.0.2", sink.port))  # Bound but not listening, so connections are refused.
        sink.named_url = f"http://hooks.test:{sink.port}/in"
        yield sink


@pytest.mark.parametrize(
    "host",
    [
        *("127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1", "0177.0.0.1", "%31%32%37.0.0.1", "127.0.0.1.", "0"),
        *("10.0.0.1", "172.16.0.1", "192.168.0.1", "169.254.0.1", "100.64.0.1", "192.0.0.9", "224.0.0.1", "240.0.0.1"),
        *("[::1]", "[::]", "[::127.0.0.1]", "[::ffff:10.0.0.1]", "[64:ff9b::10.0.0.1]", "[2002:a00:1::]"),
        *("[fd00::1]", "[fe80::1]", "[fec0::1]", "[ff0e::1]", "example.test@127.0.0.1", "127.0.0.1\\@example.test"),
    ],
)
def test_non_public_address_is_rejected_at_intake_in_any_notation(host):
    with pytest.raises(InvalidInput, match=r"isn't public.*allow_networks"):
        Webhook().check_url(f"http://{host}/")


def test_subclass_has_a_destination_for_each_url_by_default():
    get_destination = guard.GuardedChannel().destination
    assert get_destination("HTTPS://user:secret@Hooks.test:443/a#top") == "https://hooks.test/a"
    addresses = ("https://hooks.test/a", "https://hooks.test/b", "https://hooks.test/b?customer=2", "acme", "globex")
    assert len(set(map(get_destination, addresses)) - {None}) == len(addresses)
    assert get_destination(None) is None


def test_hanging_dns_queries_do_not_delay_another_host(sink, monkeypatch):
    def resolve_host(host, *arguments):
        if host != b"hooks.test":
            release.wait()
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))]

    async def send_beside_hanging_queries():
        urls = [f"http://hang-{index}.test:{sink.port}" for index in range(100)]
        hanging_sends = [asyncio.create_task(channel.send(make_message(url))) for url in urls]
        await asyncio.sleep(0)
        try:
            outcome = await channel.send(make_message(sink.named_url))
            return outcome.kind, any(send.done() for send in hanging_sends)
        finally:
            release.set()
            await asyncio.gather(*hanging_sends)

    release, channel = threading.Event(), Webhook(allow_networks=["127.0.0.1/32"], timeout="100s")
    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    assert run_on(channel, send_beside_hanging_queries) == ("accepted", False)


def test_new_hosts_share_a_client_that_connects_to_each_ones_own_address(sink, monkeypatch):
    class StubResolverWebhook(Webhook):
        @override
        async def resolve(self, host):
            return ["127.0.0.2"] if host == "refusing.test" else LOOPBACK

    def build_client(*arguments):
        clients.append(HttpClient(*arguments))
        return clients[-1]

    async def send_batches():
        names = ["refusing", *(f"host-{index}" for index in range(20))]
        sends = (channel.send(make_message(f"http://{name}.test:{sink.port}")) for name in names)
        return [*await asyncio.gather(*sends), await channel.send(make_message(sink.named_url))]

    clients, channel = [], StubResolverWebhook(allow_networks=["127.0.0.0/30"])
    monkeypatch.setattr(guard, "HttpClient", build_client)
    assert [outcome.code for outcome in run_on(channel, send_batches)] == ["connection-refused", *[None] * 21]
    assert (len(clients), len(sink.requests)) == (2, 21)


def test_public_addresses_and_allowed_networks_pass_intake():
    assert all(map(Webhook().allows, ["93.184.215.14", "2a00:1450::1", "64:ff9b::5db8:d70e", "::ffff:93.184.215.14"]))
    channel = Webhook(allow_networks=["10.1.0.0/16"])
    assert [channel.allows(address) for address in ("10.1.2.3", "::ffff:10.1.2.3", "10.2.0.1")] == [True, True, False]


def test_host_is_rejected_if_any_address_is_disallowed(sink):
    for channel, _ in (make_stubbed_channel(LOOPBACK, allow=()), make_stubbed_channel([*LOOPBACK, "127.0.0.2"])):
        outcome = send_once(channel, make_message(sink.named_url))
        assert (outcome.kind, outcome.code, outcome.blocks_address) == ("invalid-address", "url-refused", False)
    assert not sink.requests


def test_default_resolver_results_are_validated(sink, monkeypatch):
    records = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments: records)
    assert send_sequentially(Webhook(), sink.named_url, sink.url) == [("invalid-address", "url-refused")] * 2
    assert not sink.requests


def test_connection_uses_the_validated_address_and_the_original_host_header(sink):
    channel, queried_hosts = make_stubbed_channel(LOOPBACK)
    assert send_sequentially(channel, sink.named_url, sink.named_url) == [("accepted", None)] * 2
    assert queried_hosts == ["hooks.test"] and sink.requests[0].headers["host"] == f"hooks.test:{sink.port}"


def test_host_that_rebinds_to_a_private_address_is_rejected(sink, monkeypatch):
    monkeypatch.setattr(guard, "DNS_CACHE_TTL_SECONDS", -1)
    channel, _ = make_stubbed_channel(LOOPBACK, ["127.0.0.2"])
    results = send_sequentially(channel, *[sink.named_url] * 3)
    assert [kind for kind, _ in results] == ["accepted", *["invalid-address"] * 2]
    assert len(sink.requests) == 1


def test_resolver_errors_are_transient_and_not_cached(sink):
    channel, _ = make_stubbed_channel(socket.gaierror(), [], LOOPBACK)
    results = send_sequentially(channel, *[sink.named_url] * 3)
    assert results == [("transient", "dns-failed")] * 2 + [("accepted", None)]


def test_resolver_timeout_is_transient(sink):
    channel, _ = make_stubbed_channel("hang", timeout="300ms")
    assert send_sequentially(channel, sink.named_url) == [("transient", "dns-failed")]


def test_concurrent_sends_share_one_dns_query(sink):
    channel, queried_hosts = make_stubbed_channel(LOOPBACK)
    run_on(channel, lambda: asyncio.gather(*(channel.send(make_message(sink.named_url)) for _ in range(10))))
    assert (len(queried_hosts), len(sink.accepted)) == (1, 10)


def test_next_address_is_tried_only_if_nothing_was_sent(sink):
    channel, _ = make_stubbed_channel(["127.0.0.2", *LOOPBACK], allow=["127.0.0.0/8"], timeout="4s")
    assert send_sequentially(channel, sink.named_url, sink.named_url)[1] == ("accepted", None)
    sink.script(DROP)
    channel, _ = make_stubbed_channel([*LOOPBACK, "127.0.0.2"], allow=["127.0.0.0/8"])
    assert send_sequentially(channel, sink.named_url) == [("uncertain", "connection-lost")]


def test_evicting_a_cached_host_does_not_affect_its_send(sink, monkeypatch):
    async def send_and_evict():
        pending_send = asyncio.create_task(channel.send(make_message(sink.named_url)))
        await asyncio.to_thread(sink.wait_for, 1)
        for name in ("a", "b", "a", "hooks"):
            await channel.send(make_message(f"http://{name}.test:{sink.port}"))
        sink.release()
        return await pending_send

    monkeypatch.setattr(guard, "MAX_CACHED_HOSTS", 2)
    sink.script(HANG)
    channel, queried_hosts = make_stubbed_channel(LOOPBACK)
    assert run_on(channel, send_and_evict).kind == "accepted"
    assert queried_hosts == ["hooks.test", "a.test", "b.test", "hooks.test"]
