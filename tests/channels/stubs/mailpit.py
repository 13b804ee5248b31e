import json
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from sendbook.channels.email.smtp import Smtp
from tests.channels.stubs.ports import find_free_ports, wait_until_listening


class Mailpit:
    """A real Mailpit server on loopback. `options` are its command-line arguments."""

    def __init__(self, *options, **settings):
        self._options, self._overrides = options, settings

    def __enter__(self):
        program = shutil.which("mailpit")
        if not program:
            pytest.skip("mailpit is not on PATH. It is in conda-forge.")
        self.port, self._http_port = find_free_ports(2)
        with ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            command = [program, "--smtp", f"127.0.0.1:{self.port}", "--listen", f"127.0.0.1:{self._http_port}"]
            command += ["--database", f"{directory}/mail.db", "--max", "0", "--quiet"]
            command += ["--disable-version-check", "--smtp-disable-rdns", *self._options]
            process = stack.enter_context(subprocess.Popen(command, env={}))
            stack.callback(process.kill)
            wait_until_listening(process, self.port, self._http_port)
            self._cleanup = stack.pop_all()
        defaults = {"host": "127.0.0.1", "port": self.port, "tls": "none", "sender": "shop@example.test"}
        self.settings = {"type": "smtp", **defaults, **self._overrides}
        self.channel = Smtp(**{**defaults, **self._overrides})
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    @property
    def accepted_keys(self):
        mails = self.request_json("messages?limit=100000")["messages"]
        return [mail["MessageID"].partition("@")[0] for mail in mails]

    def request_json(self, path, put_json=None):
        return json.loads(self.request_bytes(path, put_json))

    def request_bytes(self, path, put_json=None):
        body, method = (json.dumps(put_json).encode(), "PUT") if put_json else (None, "GET")
        request = Request(f"http://127.0.0.1:{self._http_port}/api/v1/{path}", body, method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
            return response.read()
