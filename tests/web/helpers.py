"""A real server on the loopback interface, and HTTP clients for it."""

import queue
import socket
import threading
from contextlib import contextmanager
from http.client import HTTPResponse

import httpx2
import pytest

from sendbook.web.server import run_server

SEND_PATH = "/v1/notifications"
NOTIFICATION = {"key": "order-1", "channel": "email", "to": "ana@example.test", "body": "Your parcel is on its way."}
# For behaviour that does not depend on the database backend.
sqlite_only = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def make_notification(key, **fields):
    return {**NOTIFICATION, "key": key, **fields}


@contextmanager
def run_server_in_thread(ledger, **options):
    """Run a server on a free port, and yield its URL."""
    stop_event, urls = threading.Event(), queue.Queue()
    options = {"port": 0, "work": False, "on_ready": urls.put, "stop": stop_event, **options}
    thread = threading.Thread(target=run_server, args=(ledger,), kwargs=options)
    thread.start()
    try:
        yield urls.get(timeout=60)
    finally:
        stop_event.set()
        thread.join()


def create_http_client(url, api_key=None):
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    # The server has no TLS, and loading the CA certificates would take longer than most tests.
    return httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False)


def parse_problem(response):
    """Assert that `response` is an RFC 9457 problem, and return its status and code."""
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    assert response.json()["detail"]
    return response.status_code, response.json()["code"]


def read_event_feed(client, page_size):
    """Return the events of all pages of /v1/events."""
    page, events = {"cursor": 0, "more": True}, []
    while page["more"]:
        page = client.get("/v1/events", params={"after": page["cursor"], "limit": page_size}).json()
        events += page["events"]
    return events


class PartialRequest:
    """A POST that declares `content_length` bytes, and initially sends only `body_prefix`."""

    def __init__(self, client, content_length, path=SEND_PATH, body_prefix=b""):
        self.socket = socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)
        headers = {
            **client.headers,
            "host": "localhost",
            "content-type": "application/json",
            "content-length": content_length,
            "expect": "100-continue",
        }
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.socket.sendall(f"POST {path} HTTP/1.1\r\n{header_lines}\r\n".encode() + body_prefix)

    def __enter__(self):
        """Wait until the server has rejected the request or sent 100 Continue."""
        self.socket.recv(1, socket.MSG_PEEK)
        return self

    def __exit__(self, *exc_info):
        self.socket.close()

    def get_response(self, remaining_body=b""):
        self.socket.sendall(remaining_body)
        with HTTPResponse(self.socket) as response:
            response.begin()
            return httpx2.Response(response.status, headers=response.getheaders(), content=response.read())
