import json
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import override

import pytest

from sendbook.testing.sink import SinkReply
from tests.channels.stubs.ports import find_free_ports, wait_until_listening
from tests.channels.stubs.sink_provider import SinkProvider


def send_request(port, method, path, headers=None, body=None):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(method, path, body, dict(headers or {}))
        response = connection.getresponse()
        return SinkReply(response.status, body=response.read())


@contextmanager
def run_ntfy_server(**options):
    """Run a real ntfy on loopback and yield its port. `options` are its config file's, with "_" for "-"."""
    if not (program := shutil.which("ntfy")):
        pytest.skip("ntfy is not on PATH: install it from conda-forge")
    [port] = find_free_ports(1)
    options = {"listen_http": f"127.0.0.1:{port}", "visitor_request_limit_burst": 10**7, **options}
    with tempfile.TemporaryDirectory() as directory:
        config = {name.replace("_", "-"): value for name, value in options.items()}
        Path(directory, "server.yml").write_text(json.dumps(config))
        command = [program, "serve", "--config", "server.yml"]
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until_listening(server, port)
                yield port
            finally:
                server.kill()


class NtfyStub(SinkProvider):
    """A real ntfy server behind a proxy that can drop responses. Pass `port` to reuse a running server."""

    def __init__(self, port=None, **settings):
        super().__init__(**settings)
        self.port, self.to, self._server = port, f"topic-{secrets.token_hex(6)}", ExitStack()

    def __enter__(self):
        self.port = self.port or self._server.enter_context(run_ntfy_server())
        return super().__enter__()

    def __exit__(self, *exception):
        with self._server:
            super().__exit__(*exception)

    def get_default_settings(self):
        return {"type": "ntfy", "base_url": self.sink.url}

    def get_message_id(self, request):
        return request.headers.get("x-sequence-id")

    def handle_request(self, request):
        return send_request(self.port, request.method, request.path, request.headers, request.body)

    def list_published(self):
        response = send_request(self.port, "GET", f"/{self.to}/json?poll=1")
        return [json.loads(line) for line in response.body.splitlines()]

    @override
    def copies(self, handoff_key):
        return sum(f"sb-{handoff_key}" in message["tags"] for message in self.list_published())
