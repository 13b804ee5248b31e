"""SSRF protection: a URL that comes from a notification may only resolve to public IP addresses."""

import asyncio
import socket
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import override

from pydantic import IPvAnyNetwork

from sendbook.channels.http import (
    CONNECT_TIMEOUT_FRACTION,
    REQUEST_TIMEOUT_FRACTION,
    HttpChannel,
    HttpClient,
    HttpResponse,
    Url,
    parse_url,
)
from sendbook.channels.threads import run_in_thread
from sendbook.ledger.domain.addresses import normalize_address
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.outcome import Outcome, OutcomeKind

# A host may have a pinned client of its own, which takes about 100 kB.
MAX_CACHED_HOSTS = 512
DNS_CACHE_TTL_SECONDS = 30
_RESOLVE_TIMEOUT_FRACTION = 0.35
_MAX_ADDRESSES_PER_ATTEMPT = 2
_NOT_PUBLIC_MESSAGE = (
    "leads to an address that isn't public. To send there, add its range to the channel's allow_networks."
)
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# `is_global` accepts these in some or all Python releases: protocol assignments, 6to4 and its relays, documentation,
# and Azure's host address.
_SPECIAL_NETWORKS = tuple(
    map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2002::/16", "3fff::/20", "168.63.129.16/32"))
)


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST:
            return False
    if not address.is_global or address.is_multicast:
        return False
    return not any(address in network for network in _SPECIAL_NETWORKS)


def format_url(url: Url) -> str:
    """Return the normalized form of `url`, without its credentials and fragment."""
    query = url.query_string
    return f"{url.origin_ascii}{url.path}?{query}" if query else url.origin_ascii + url.path


@dataclass(slots=True)
class _PinnedClient:
    """A client and the one address for each of its host names. `pins` is final once `client` is built."""

    pins: dict[str, str] = field(default_factory=dict)
    client: HttpClient | None = None


@dataclass(slots=True)
class _CachedHost:
    """A host name's validated addresses, the preferred one first, and the client that is pinned to that address."""

    addresses: list[str] = field(default_factory=list)
    cache_deadline: float = 0
    resolve_task: asyncio.Task[Outcome | None] | None = None
    pinned: _PinnedClient | None = None


class GuardedChannel(HttpChannel):
    """An HTTP channel for untrusted URLs. `allow_networks` permits ranges that are not public."""

    allow_networks: tuple[IPvAnyNetwork, ...] = ()

    @override
    def destination(self, to: str | None) -> str | None:
        """Return the whole URL, since unrelated receivers share hosts. An address that is not a URL stands for one."""
        if to is None:
            return None
        try:
            return format_url(parse_url(to))
        except ValueError:
            return normalize_address(to)

    async def resolve(self, host: str) -> list[str]:
        """Return the addresses of `host` in order of preference, or raise OSError. Override for another resolver."""
        records = await run_in_thread(socket.getaddrinfo, host.encode(), None, socket.AF_UNSPEC, socket.SOCK_STREAM)
        return [str(socket_address[0]) for *_, socket_address in records]

    def allows(self, address: str) -> bool:
        parsed = ip_address(address.strip("[]"))
        parsed = getattr(parsed, "ipv4_mapped", None) or parsed
        return any(parsed in network for network in self.allow_networks) or is_public(parsed)

    def check_url(self, text: str) -> Url:
        """Parse `text`, and raise InvalidInput for a disallowed IP address. A host name is checked at send time."""
        try:
            url = parse_url(text)
        except ValueError as error:
            raise InvalidInput(f"to: {error}.") from None
        if url.domain is None and not self.allows(url.host_str or ""):
            raise InvalidInput(f"to: {_NOT_PUBLIC_MESSAGE}")
        return url

    async def guarded_post(self, to: str, headers: Mapping[str, str], body: bytes) -> HttpResponse | Outcome:
        """POST to the URL `to` like `request`, over a connection that is pinned to a validated address."""
        try:
            url = self.check_url(to)
        except InvalidInput as error:
            return Outcome.invalid_address("url-refused", str(error), blocks_address=False)
        if (name := url.domain) is None:
            return await self.client.request("POST", url, headers, body)
        timeout_seconds = self.timeout.total_seconds()
        deadline = time.monotonic() + timeout_seconds * REQUEST_TIMEOUT_FRACTION
        host = self._get_cached_host(name)
        if host.cache_deadline < time.monotonic():
            host.resolve_task = host.resolve_task or asyncio.create_task(self._refresh_addresses(name, host))
            if failure := await asyncio.shield(host.resolve_task):
                return failure
        for address in host.addresses[:_MAX_ADDRESSES_PER_ATTEMPT]:
            if not (pinned := host.pinned) or pinned.pins[name] != address:
                pinned = host.pinned = self._add_pin(name, address)
            client = pinned.client or await self._build_client(pinned)
            remaining_seconds = max(deadline - time.monotonic(), 0.001)
            result = await client.request("POST", url, headers, body, remaining_seconds)
            if isinstance(result, HttpResponse) or result.kind is not OutcomeKind.TRANSIENT:
                break
            # Nothing was sent. Move this address last, and try the next if there is still time to connect.
            host.addresses.sort(key=address.__eq__)
            if deadline - time.monotonic() <= timeout_seconds * CONNECT_TIMEOUT_FRACTION:
                break
        return result

    @override
    async def close(self) -> None:
        vars(self).pop("_hosts", None)
        vars(self).pop("_newest_pinned", None)
        await super().close()

    @cached_property
    def _hosts(self) -> OrderedDict[str, _CachedHost]:
        return OrderedDict()

    @cached_property
    def _newest_pinned(self) -> _PinnedClient:
        return _PinnedClient()

    def _add_pin(self, name: str, address: str) -> _PinnedClient:
        if self._newest_pinned.client or name in self._newest_pinned.pins:
            del vars(self)["_newest_pinned"]
        self._newest_pinned.pins[name] = address
        return self._newest_pinned

    async def _build_client(self, pinned: _PinnedClient) -> HttpClient:
        """A build blocks the event loop for milliseconds, so the new hosts of one loop iteration share a client."""
        await asyncio.sleep(0)
        pinned.client = pinned.client or HttpClient(self.timeout, self.ca_file, pinned.pins)
        return pinned.client

    def _get_cached_host(self, name: str) -> _CachedHost:
        hosts = self._hosts
        host = hosts.setdefault(name, _CachedHost())
        hosts.move_to_end(name)
        if len(hosts) > MAX_CACHED_HOSTS:
            hosts.popitem(last=False)
        return host

    async def _refresh_addresses(self, name: str, host: _CachedHost) -> Outcome | None:
        """Resolve `name` into `host`. Return a failure outcome if it has no address, or a disallowed one."""
        try:
            async with asyncio.timeout(self.timeout.total_seconds() * _RESOLVE_TIMEOUT_FRACTION):
                addresses = await self.resolve(name)
        except OSError:
            addresses = []
        finally:
            host.resolve_task = None
        if not addresses:
            return Outcome.transient("dns-failed", "The server's name could not be resolved.")
        if not all(map(self.allows, addresses)):
            return Outcome.invalid_address("url-refused", f"to: {_NOT_PUBLIC_MESSAGE}", blocks_address=False)
        # Preserving the order keeps open connections in use, and an unreachable address last.
        known_addresses = [address for address in host.addresses if address in addresses]
        host.addresses = list(dict.fromkeys(known_addresses + addresses))
        host.cache_deadline = time.monotonic() + DNS_CACHE_TTL_SECONDS
        return None
