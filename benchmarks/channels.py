"""The throughput of every channel through a SQLite ledger, against its loopback server in another process.

Most of those servers are the tests' Python stubs, which limit the rate, so each result is compared with calling the
channel directly. SMTP is also compared with a plain aiosmtplib loop, on aiosmtpd and on a no-op server.
"""

import asyncio
import multiprocessing
import shutil
import tempfile
import threading
import time
from contextlib import contextmanager
from email.message import EmailMessage
from email.utils import formatdate
from typing import override

import aiosmtplib
import uvloop

from benchmarks.harness import build_parser, print_header, print_row
from benchmarks.workload import make_body, require_result
from sendbook import Ledger
from sendbook.channels.email.addresses import parse_mailbox
from sendbook.channels.email.mime import build_mail
from sendbook.config import load_config
from sendbook.testing.conformance import make_message
from tests.channels.stubs.catalog import STUBS

DEFAULT_LARGE_BODY_BYTES = 512 * 1024
# These channels' providers reject a body of the default size.
MAX_BODY_BYTES = frozendict(twilio=1600, fcm=3500, webpush=3500, ntfy=4000, apprise=30_000)
NOOP_SMTP = "noop-smtp"


class NoopSmtp(asyncio.Protocol):
    """Accepts every command. As a context manager it runs a server, with the same interface as the stubs."""

    to = "ana@example.test"
    # The last bytes of the message during DATA, and None otherwise.
    _tail = None

    def __enter__(self):
        loop = uvloop.new_event_loop()
        port = loop.run_until_complete(loop.create_server(NoopSmtp, "127.0.0.1", 0)).sockets[0].getsockname()[1]
        self.settings = {"type": "smtp", "host": "127.0.0.1", "port": port, "tls": "none", "sender": "a@example.test"}
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        """Do nothing, because the daemon thread exits with the process."""

    @override
    def connection_made(self, transport):
        self._reply = transport.write
        self._reply(b"220 ready\r\n")

    @override
    def data_received(self, data):
        if self._tail is not None:
            self._tail = (self._tail + data[-5:])[-5:]
            if self._tail != b"\r\n.\r\n":
                return
        self._tail = b"" if self._tail is None and data.startswith(b"DATA") else None
        self._reply(b"250 ok\r\n" if self._tail is None else b"354 go on\r\n")


class FastSmtpStub(STUBS["smtp"]):
    # aiosmtpd reads every attribute of its handler on each new connection, and this property parses all stored mail.
    mails = None


def _serve_stub(name, pipe):
    with {**STUBS, "smtp": FastSmtpStub, NOOP_SMTP: NoopSmtp}[name]() as stub:
        pipe.send((stub.settings, stub.to))
        pipe.poll(None)


@contextmanager
def run_stub_server(name):
    """Run the stub `name` in another process, and yield the settings of its channel and a recipient address."""
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(target=_serve_stub, args=(name, child_pipe))
    process.start()
    child_pipe.close()
    with parent_pipe:
        yield parent_pipe.recv()
    process.join()


def make_text(size_bytes):
    return ("Your order has shipped, and should be with you on Friday.\n" * size_bytes)[:size_bytes]


def measure_ledger_rate(settings, to, content, count):
    with (
        tempfile.TemporaryDirectory() as directory,
        Ledger(f"{directory}/ledger.db", {"channels": {"c": settings}}) as ledger,
    ):
        for keys in (["warm-up"], range(count)):
            started_at = time.perf_counter()
            ledger.send_many({"key": str(key), "channel": "c", "to": to, **content} for key in keys)
            outcomes = ledger.work(drain=True).outcomes
            require_result(outcomes == {"accepted": len(keys)}, f"{len(keys)} accepted attempts; got {outcomes}")
        return count / (time.perf_counter() - started_at)


def measure_direct_rate(sender, settings, to, content, count):
    """Return messages per second without a ledger, from `channel.concurrency` concurrent calls of `sender`."""
    channel = load_config({"channels": {"c": settings}}, {})[1]["c"]

    async def measure_after_warm_up():
        for message_count in (1, count):
            started_at = time.perf_counter()
            messages = (make_message(to, **content) for _ in range(message_count))
            await asyncio.gather(*(sender(channel, messages) for _ in range(channel.concurrency)))
            seconds = time.perf_counter() - started_at
            await channel.close()
        return count / seconds

    return uvloop.run(measure_after_warm_up())


async def send_with_channel(channel, messages):
    for message in messages:
        if (outcome := await channel.send(message)).kind != "accepted":
            raise RuntimeError(f"expected an accepted outcome; got {outcome}")


async def send_with_mail_builder(channel, messages):
    async with aiosmtplib.SMTP(hostname=channel.host, port=channel.port, local_hostname="localhost") as client:
        for message in messages:
            mail = await build_mail(channel, message, parse_mailbox(message.to))
            await client.sendmail(channel.sender, [message.to], mail)


async def send_with_email_message(channel, messages):
    async with aiosmtplib.SMTP(hostname=channel.host, port=channel.port, local_hostname="localhost") as client:
        for message in messages:
            mail = EmailMessage()
            mail["From"], mail["To"], mail["Subject"] = channel.sender, message.to, message.subject
            mail["Date"], mail["Message-ID"] = formatdate(), f"<{message.handoff_key}@example.test>"
            mail.set_content(message.body)
            await client.send_message(mail)


def compare_senders(name, senders, size_fraction, label=None):
    """Print a row for small messages and one for large messages, comparing the ledger with each of `senders`."""
    with run_stub_server(name) as (settings, to):
        for body in (make_body(0), make_text(MAX_BODY_BYTES.get(name, DEFAULT_LARGE_BODY_BYTES))):
            content = {"subject": "Shipped", "body": body}
            full_count = 60 if len(body) > 10_000 else 300 if name == "apprise" else 1500
            count = max(8, round(size_fraction * full_count))
            ledger_rate = measure_ledger_rate(settings, to, content, count)
            direct_rates = [measure_direct_rate(sender, settings, to, content, count) for sender in senders]
            cells = [*(f"{rate:,.0f}", f"{ledger_rate / rate:.0%}") for rate in direct_rates]
            print_row(label or name, f"{len(body):,}", f"{count:,}", f"{ledger_rate:,.0f}", *cells)


def main():
    parser = build_parser(__doc__, has_runs=False)
    parser.add_argument("channels", nargs="*", default=list(STUBS), help="the channel types to measure (default: all)")
    options = parser.parse_args()
    size_fraction = 0.05 if options.quick else 1
    columns = "Bytes", "Messages", "Through the ledger, a second"
    print_header("Channel", *columns, "Channel alone", "Share")
    for name in options.channels:
        if name == "ntfy" and not shutil.which("ntfy"):
            print_row("ntfy", "its server is not on PATH", *[""] * 4)
        else:
            compare_senders(name, [send_with_channel], size_fraction)
    if "smtp" in options.channels:
        print_header("Server", *columns, "Bare loop, EmailMessage", "Share", "Bare loop, our mail builder", "Share")
        for name, label in [("smtp", "aiosmtpd"), (NOOP_SMTP, "an idle server")]:
            compare_senders(name, [send_with_email_message, send_with_mail_builder], size_fraction, label)


if __name__ == "__main__":
    main()
