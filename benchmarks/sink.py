"""A loopback HTTP/1.1 receiver in its own process, with minimal work for each request."""

import asyncio
import multiprocessing
import os
import re
import time
from dataclasses import dataclass, field
from random import Random
from typing import override

import uvloop

_ACCEPTED = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"
_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\n\r\n"
_find_length = re.compile(rb"\r\ncontent-length: *([0-9]+)", re.IGNORECASE).search
_find_id = re.compile(rb"\r\nwebhook-id: *([^\r]+)", re.IGNORECASE).search


@dataclass(frozen=True)
class Report:
    request_count: int
    failure_count: int  # Responses with status 503.
    distinct_ids: int  # Among the accepted requests.
    arrival_times: dict[str, float]  # The first arrival of each webhook-id, on the system-wide time.monotonic().


class Sink:
    """A context manager that serves `url`. Its process exits at the end of the block, or when the parent exits."""

    def __init__(self, *, delay_seconds=0.0, failure_rate=0.0, record_arrivals=False):
        self._options = (delay_seconds, failure_rate, record_arrivals)

    def __enter__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_run_process, args=(child_pipe, *self._options))
        self._process.start()
        child_pipe.close()
        self.url = f"http://127.0.0.1:{self._pipe.recv()}/"
        return self

    def __exit__(self, *_):
        self._pipe.close()
        self._process.join()

    def collect_report(self):
        """Return a Report of the requests since the previous call."""
        self._pipe.send("report")
        return self._pipe.recv()


@dataclass
class _Receiver:
    delay_seconds: float
    failure_rate: float
    record_arrivals: bool
    request_count: int = 0
    failure_count: int = 0
    accepted_ids: dict[bytes, float] = field(default_factory=dict)
    random: Random = field(default_factory=lambda: Random(0))

    def handle_request(self, webhook_id):
        self.request_count += 1
        if self.failure_rate and self.random.random() < self.failure_rate:
            self.failure_count += 1
            return _UNAVAILABLE
        if webhook_id:
            self.accepted_ids.setdefault(webhook_id, time.monotonic() if self.record_arrivals else 0.0)
        return _ACCEPTED

    def collect_report(self):
        recorded = self.accepted_ids if self.record_arrivals else {}
        arrival_times = {id.decode(): timestamp for id, timestamp in recorded.items()}
        report = Report(self.request_count, self.failure_count, len(self.accepted_ids), arrival_times)
        self.request_count, self.failure_count, self.accepted_ids = 0, 0, {}
        return report


class _Connection(asyncio.Protocol):
    def __init__(self, receiver):
        self._receiver = receiver
        self._buffer = bytearray()
        self._required_bytes = 0

    @override
    def connection_made(self, transport):
        self._transport = transport

    @override
    def data_received(self, data):
        if self._buffer:
            # Appending in place avoids copying a large body again for each chunk.
            self._buffer += data
            if len(self._buffer) < self._required_bytes:
                return
            data, self._required_bytes = bytes(self._buffer), 0
        while (head_end := data.find(b"\r\n\r\n")) >= 0:
            length = _find_length(data, 0, head_end)
            end = head_end + 4 + (int(length[1]) if length else 0)
            if end > len(data):
                self._required_bytes = end
                break
            webhook_id = _find_id(data, 0, head_end)
            response = self._receiver.handle_request(webhook_id and webhook_id[1])
            if self._receiver.delay_seconds:
                asyncio.get_running_loop().call_later(
                    self._receiver.delay_seconds, self._write_delayed_response, response
                )
            else:
                self._transport.write(response)
            data = data[end:]
        self._buffer = bytearray(data)

    def _write_delayed_response(self, response):
        if not self._transport.is_closing():
            self._transport.write(response)


def _run_process(pipe, *options):
    uvloop.run(_serve_requests(pipe, _Receiver(*options)))


async def _serve_requests(pipe, receiver):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(receiver), "127.0.0.1", 0, backlog=4096)
    pipe.send(server.sockets[0].getsockname()[1])
    pipe_closed = asyncio.Event()

    def on_pipe_readable():
        try:
            pipe.recv()
            pipe.send(receiver.collect_report())
        except EOFError, OSError:
            pipe_closed.set()

    loop.add_reader(pipe.fileno(), on_pipe_readable)
    os.set_blocking(pipe.fileno(), True)  # uvloop made it non-blocking, which would truncate a long report.
    await pipe_closed.wait()
    server.close()
