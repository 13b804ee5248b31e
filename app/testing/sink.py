"""An HTTP server on loopback whose responses a test scripts."""

import json
import selectors
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler
from typing import Any, Self, override

# The status by which a receiver reports a duplicate.
_ALREADY_REPORTED = 208


@dataclass(frozen=True, slots=True)
class SinkRequest:
    """A received request. Header names are lowercase. `connection` is the sequence number of its connection."""

    id: str | None
    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes
    connection: int

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True, slots=True)
class SinkReply:
    """A scripted response. With a 2xx status the sink accepts the message, even if the response is never sent.

    `drop` closes the connection without a response. `hang` delays the response until `ScriptedSink.release()`, and
    `delay_s` delays it by that many seconds.
    """

    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | str = b""
    delay_s: float = 0
    hang: bool = False
    drop: bool = False


type Step = int | SinkReply | Callable[[SinkRequest], int | SinkReply]
HANG = SinkReply(hang=True)
DROP = SinkReply(drop=True)


class ScriptedSink:
    """Responds to each request with the next step of its message's script, else of the shared script, else `default`.

    A step is a status, a SinkReply, or a function of the request that returns either. `identify` returns a request's
    message ID. With `deduplicate`, a success for an ID that is already accepted becomes 208, and adds no second copy.
    """

    def __init__(
        self,
        *script: Step,
        default: Step = 200,
        deduplicate: bool = False,
        identify: Callable[[SinkRequest], str | None] = lambda request: request.headers.get("webhook-id"),
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.default = default
        self.requests: list[SinkRequest] = []
        self.accepted: list[str] = []
        """The message ID of each accepted copy, in order."""
        self._scripts: dict[str | None, deque[Step]] = {None: deque(script)}  # The shared script has the key None.
        self._accepted_ids: set[str] = set()
        self._deduplicate, self._identify, self._tls = deduplicate, identify, tls
        self._condition = threading.Condition()
        self._released, self._closed = threading.Event(), threading.Event()
        self._connections: set[socket.socket] = set()
        self._step_errors: list[Exception] = []

    def __enter__(self) -> Self:
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
        self._wakeup_sender, self._wakeup_receiver = socket.socketpair()
        self._accept_thread = threading.Thread(target=self._accept_connections, name="sendbook-sink", daemon=True)
        self._accept_thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        """Stop the server. Re-raise the first error from a step, which a server thread would otherwise swallow."""
        self._closed.set()
        self._wakeup_sender.send(b".")
        self._accept_thread.join()
        self.release()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for server_socket in (self._listener, self._wakeup_sender, self._wakeup_receiver):
            server_socket.close()
        if self._step_errors:
            raise self._step_errors[0]

    def script(self, *steps: Step, id: str | None = None) -> None:
        """Append `steps` to the script of the message with `id`, or to the shared script if `id` is None."""
        with self._condition:
            self._scripts.setdefault(id, deque()).extend(steps)

    def release(self) -> None:
        """Send the responses of the requests that are hanging now. Later requests can hang again."""
        with self._condition:
            self._released.set()
            self._released = threading.Event()

    def wait_for(self, requests: int, timeout_s: float = 30) -> None:
        """Block until a total of `requests` requests have arrived. Raise TimeoutError after `timeout_s` seconds."""
        with self._condition:
            if not self._condition.wait_for(lambda: len(self.requests) >= requests, timeout_s):
                raise TimeoutError(f"the sink got {len(self.requests)} of {requests} requests in {timeout_s:g} s")

    def _accept_connections(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._wakeup_receiver, selectors.EVENT_READ)
            connection_number = 0
            while selector.select() and not self._closed.is_set():
                with suppress(ConnectionError):
                    connection_number += 1
                    connection, _ = self._listener.accept()
                    arguments = (connection, connection_number)
                    threading.Thread(target=self._serve_connection, args=arguments, daemon=True).start()

    def _serve_connection(self, connection: socket.socket, connection_number: int) -> None:
        with suppress(OSError):
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True)
            self._connections.add(connection)
            _RequestHandler(connection, connection_number, self._handle_request)
        self._connections.discard(connection)
        connection.close()

    def _handle_request(self, request: SinkRequest) -> SinkReply:
        """Return the response to `request`, after its hang or delay."""
        # Read before the request is visible to `wait_for`, so that a `release` right after that is not missed.
        released = self._released
        try:
            response = self._run_next_step(replace(request, id=self._identify(request)))
        except Exception as error:
            self._step_errors.append(error)
            return SinkReply(500)
        if response.hang and not self._closed.is_set():
            released.wait()
        return DROP if self._closed.wait(response.delay_s) else response

    def _run_next_step(self, request: SinkRequest) -> SinkReply:
        with self._condition:
            script = self._scripts.get(request.id) or self._scripts[None]
            step = script.popleft() if script else self.default
            self.requests.append(request)
            self._condition.notify_all()
            if not callable(step):
                return self._record_acceptance(request, step)
        # A function may block, so it runs outside the lock.
        step_result = step(request)
        with self._condition:
            return self._record_acceptance(request, step_result)

    def _record_acceptance(self, request: SinkRequest, step_result: int | SinkReply) -> SinkReply:
        """Add the message to `accepted` if `step_result` accepts a new copy. Return the response to send."""
        response = SinkReply(step_result) if isinstance(step_result, int) else step_result
        if request.id is None or response.status // 100 != 2 or response.status == _ALREADY_REPORTED:
            return response
        if self._deduplicate and request.id in self._accepted_ids:
            return replace(response, status=_ALREADY_REPORTED)
        self._accepted_ids.add(request.id)
        self.accepted.append(request.id)
        return response


class _RequestHandler(BaseHTTPRequestHandler):
    """Serves all requests on one connection, from its constructor."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(
        self, connection: socket.socket, connection_number: int, get_response: Callable[[SinkRequest], SinkReply]
    ) -> None:
        self._connection_number, self._get_response = connection_number, get_response
        super().__init__(connection, ("127.0.0.1", 0), None)  # type: ignore[arg-type]

    def _serve_request(self) -> None:
        content_length = int(self.headers.get("content-length", 0))
        body = self.rfile.read(content_length)
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = SinkRequest(None, self.command, self.path, headers, body, self._connection_number)
        # A truncated body means that the sender disconnected, so it does not count as a request.
        response = self._get_response(request) if len(body) == content_length else DROP
        if response.drop:
            self.close_connection = True
        else:
            self._write_response(response)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve_request

    def _write_response(self, response: SinkReply) -> None:
        body = response.body.encode() if isinstance(response.body, str) else response.body
        self.send_response_only(response.status)
        headers = {name.lower(): value for name, value in response.headers.items()}
        for name, value in {"content-length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    @override
    def log_message(self, format: str, *args: Any) -> None:
        """Print nothing: `ScriptedSink.requests` is the log."""
