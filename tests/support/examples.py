"""Parses the examples on a page of the docs. As a program, runs them in order in the current directory.

Python blocks share a namespace, sql blocks run on PostgreSQL, and sh blocks run in bash. In a console block, the "$ "
lines run in bash, and the other lines are their expected output. A comment on the line above a fence overrides this:
`<!-- not run: REASON -->`, `<!-- file: NAME -->`, or `<!-- serves: PORT -->` for a background server. Python between
`<!-- setup` and `-->` is hidden from readers and runs too. It may call `stop_serving()`.
"""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psycopg

from tests.support.ports import is_port_listening, reserve_port
from tests.support.postgres import find_free_port
from tests.support.waiting import wait_until

_BLOCK = re.compile(
    r"^<!-- setup\n(?P<setup>.*?)^-->"
    r"|^(?:<!-- (?P<marker>not run|file|serves): (?P<value>[^\n]*?) -->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```",
    re.MULTILINE | re.DOTALL,
)
_PROMPT_LINE = re.compile(r"^\$ ((?:.*\\\n)*.*\n)", re.MULTILINE)
_HTTP_ORIGIN = re.compile(r"https?://[\w.:@-]+")
_POSTGRES_URL = re.compile(r"(postgres(?:ql)?(?:\+\w+)?)://[^\s\"']+")
_ID_OR_TIME = re.compile(r"\b[0-9a-f]{32}\b|\d{4}-\d\d-\d\d \d\d:\d\d:\d\dZ")


class Example(NamedTuple):
    line: int
    language: str
    code: str
    marker: str | None = None
    value: str | None = None
    output: str | None = None

    @property
    def is_executable(self):
        return self.marker == "file" or (self.marker != "not run" and self.language in ("python", "sh", "sql"))


def parse_examples(page):
    text = page.read_text(encoding="utf-8")
    for match in _BLOCK.finditer(text):
        line = text.count("\n", 0, match.start("setup" if match["setup"] else "code")) + 1
        if match["setup"]:
            yield Example(line, "python", match["setup"])
            continue
        language, code, output = match["language"], re.sub(f"(?m)^{match['indent']}", "", match["code"]), None
        if language == "console":
            language, code, output = "sh", "".join(_PROMPT_LINE.findall(code)), _PROMPT_LINE.sub("", code)
        yield Example(line, language, code, match["marker"], match["value"], output)


def needs_postgres(page):
    return any(example.is_executable and _POSTGRES_URL.search(example.code) for example in parse_examples(page))


class _PageRunner:
    """Runs a page's examples, with the sink in place of each URL and a free port for each server that they start."""

    def __init__(self, page, sink_url, dsn):
        self._page, self._sink_url, self._dsn = page, sink_url, dsn
        self._ports = {
            example.value: find_free_port() for example in parse_examples(page) if example.marker == "serves"
        }
        self._namespace = {"__name__": "__main__", "stop_serving": self._stop_server}

    def run_examples(self):
        for example in (example for example in parse_examples(self._page) if example.is_executable):
            code = self._replace_addresses(example.code)
            if example.marker == "file":
                Path(example.value).write_text(code, encoding="utf-8")
            elif example.marker == "serves":
                self._start_server(code, self._ports[example.value])
            elif example.language == "python":
                exec(compile("\n" * (example.line - 1) + code, self._page, "exec"), self._namespace)
            elif example.language == "sql":
                with psycopg.connect(self._dsn) as connection:
                    connection.execute(code)
            else:
                self._run_shell_block(example, code)

    def _replace_addresses(self, code):
        code = _HTTP_ORIGIN.sub(lambda match: match[0] if match[0][-4:] in self._ports else self._sink_url, code)
        code = re.sub(r"(?m)^sendbook .*serve$", r"\g<0> --port 8025", code)
        code = re.sub(r"\b\d{4}\b", lambda match: str(self._ports.get(match[0], match[0])), code)
        return _POSTGRES_URL.sub(lambda match: f"{match[1]}://{self._dsn.partition('://')[2]}", code)

    def _run_shell_block(self, example, code):
        command = ["bash", "-e", "-o", "pipefail", "-c", code]
        process = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        if process.returncode:
            sys.exit(
                f"{self._page}:{example.line}: the block exited with status {process.returncode}\n{process.stdout}"
            )
        if example.output is not None and _ID_OR_TIME.sub("", process.stdout) != _ID_OR_TIME.sub("", example.output):
            sys.exit(f"{self._page}:{example.line}: the output differs from the page. Actual output:\n{process.stdout}")

    def _start_server(self, code, port):
        self._server, self._server_port = subprocess.Popen(["bash", "-c", f"exec {code}"]), port

        def is_ready():
            assert self._server.poll() is None, f"{code.strip()} exited with status {self._server.returncode}"
            return is_port_listening(port)

        wait_until(is_ready)

    def _stop_server(self):
        """Stop the server and reserve its port, so that later connections are refused and reach no other process."""
        self._server.terminate()
        self._server.wait()
        self._port_reservation = reserve_port(self._server_port)


if __name__ == "__main__":
    _PageRunner(Path(sys.argv[1]), *sys.argv[2:]).run_examples()
