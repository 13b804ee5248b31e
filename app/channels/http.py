"""The HTTP client and the base class of HTTP channels. No other module imports pyreqwest."""

import ssl
from codecs import BOM_UTF8
from collections.abc import Coroutine, Mapping
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, override

from pydantic import AfterValidator
from pyreqwest.client import ClientBuilder
from pyreqwest.exceptions import DetailedPyreqwestError, RequestError, RequestTimeoutError
from pyreqwest.http import Url

from sendbook.channels.base import Channel
from sendbook.channels.http_response import HttpResponse
from sendbook.ledger.domain.outcome import Outcome

__all__ = ["BaseUrl", "HttpChannel", "HttpClient", "HttpResponse", "Url", "parse_url"]

MAX_RESPONSE_BYTES = 64 * 1024
# Fractions of a channel's timeout. The client times out just before the worker would, because only the client can
# distinguish a failed connect, and a 200 whose body stalls, from a missing response.
REQUEST_TIMEOUT_FRACTION = 0.95
CONNECT_TIMEOUT_FRACTION = 0.5
# Many servers close idle connections after 5 s, and a request that races with that close is uncertain.
_IDLE_TIMEOUT = timedelta(seconds=4)


def parse_url(text: str) -> Url:
    """Parse `text` with the client's own parser. The ValueError omits the URL, which may contain a secret."""
    try:
        if (url := Url(text)).scheme in ("http", "https"):
            return url
    except ValueError:
        pass
    raise ValueError("must be a URL that starts with https:// or http://")


def _check_base_url(base_url: str) -> str:
    url = parse_url(base_url)
    if url.username or url.password or url.query_string or url.fragment:
        raise ValueError("must be a URL with no user, password or query")
    return str(url).rstrip("/")


def _check_certificates(path: Path) -> Path:
    try:
        ssl.create_default_context(cafile=path)
    except OSError:
        raise ValueError("must be a readable file of PEM certificates") from None
    return path


BaseUrl = Annotated[str, AfterValidator(_check_base_url)]
"""A setting for a provider's base URL, normalized to have no trailing slash."""


def _classify_request_error(error: DetailedPyreqwestError) -> Outcome:
    """Return the outcome of a request that got no response.

    The exception's class does not show whether bytes were written, and its message contains the URL, so the outcome
    includes neither.
    """
    causes = [cause["message"] for cause in error.details["causes"] or ()]
    if "client error (Connect)" not in causes:
        if isinstance(error, RequestTimeoutError):
            return Outcome.uncertain("timeout", "No reply came in time.")
        return Outcome.uncertain("connection-lost", "The connection ended without a readable reply.")
    connect_causes = " ".join(causes[causes.index("client error (Connect)") :]).lower()
    if "dns error" in connect_causes:
        return Outcome.transient("dns-failed", "The server's name could not be resolved.")
    if "certificate" in connect_causes:
        return Outcome.channel_fault("tls-certificate", "The server's certificate was not accepted.")
    if isinstance(error, RequestTimeoutError):
        return Outcome.transient("connect-timeout", "No connection was made in time.")
    if "refused" in connect_causes:
        return Outcome.transient("connection-refused", "The server refused the connection.")
    return Outcome.transient("connect-failed", "No connection could be made.")


class HttpClient:
    """A connection pool, which closes when it is garbage collected. `pins` has each host name's only IP address."""

    __slots__ = ("_client",)

    def __init__(self, timeout: timedelta, ca_file: Path | None = None, pins: Mapping[str, str] = frozendict()) -> None:
        builder = ClientBuilder().user_agent("Sendbook").follow_redirects(False).no_proxy()
        builder = builder.gzip(False).brotli(False).zstd(False).deflate(False).pool_idle_timeout(_IDLE_TIMEOUT)
        builder = builder.timeout(timeout * REQUEST_TIMEOUT_FRACTION)
        builder = builder.connect_timeout(timeout * CONNECT_TIMEOUT_FRACTION)
        if ca_file:
            # The client silently ignores a certificate that follows a byte order mark.
            builder = builder.add_root_certificate_pem(ca_file.read_bytes().removeprefix(BOM_UTF8))
        for name, address in pins.items():
            builder = builder.resolve(name, address, 0)
        self._client = builder.build()

    async def request(
        self, method: str, url: Url | str, headers: Mapping[str, str], body: bytes | None, timeout_s: float = 0
    ) -> HttpResponse | Outcome:
        """Make one request. Without a response, return an outcome that says whether the server may have received it."""
        try:
            builder = self._client.request(method, url).headers(headers).streamed_read_buffer_limit(0)
            if body is not None:
                builder = builder.body_bytes(body)
            if timeout_s:
                builder = builder.timeout(timedelta(seconds=timeout_s))
            request = builder.build_streamed()
        except ValueError:
            return Outcome.channel_fault("bad-request", "The URL or a header holds characters that HTTP can't carry.")
        response = None
        try:
            async with request as stream:
                response = HttpResponse(stream.status, b"", stream.get_header)
                # A connection with an unread body cannot be reused.
                is_empty = response.status == 204 or response.header("content-length") == "0"
                if not is_empty and (content := await stream.body_reader.read(MAX_RESPONSE_BYTES)):
                    response.body = content.to_bytes()
        except RequestError as error:
            if response is None:
                return _classify_request_error(error)
            response.broken = True
        return response


class HttpChannel(Channel):
    """A channel with an HTTP client: one deadline, a response size limit, and no redirect, proxy or retry.

    Responses are never decompressed.
    """

    ca_file: Annotated[Path, AfterValidator(_check_certificates)] | None = None

    @cached_property
    def client(self) -> HttpClient:
        return HttpClient(self.timeout, self.ca_file)

    def request(
        self, method: str, url: Url | str, *, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> Coroutine[Any, Any, HttpResponse | Outcome]:
        """Return a coroutine for the response, or for the Outcome of a request that got none. `url` must be trusted."""
        return self.client.request(method, url, headers or {}, body)

    @override
    async def close(self) -> None:
        vars(self).pop("client", None)
