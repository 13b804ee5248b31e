import asyncio
import email
import email.policy
import re
import threading
from collections import defaultdict, deque
from typing import override

from aiosmtpd.smtp import SMTP, AuthResult

from sendbook.channels.email.smtp import Smtp

DROP, HANG = "drop", "hang"
PASSWORD = "smtp-password-for-tests"


class SmtpStub:
    """aiosmtpd on loopback, with the interface of the HTTP stubs. `server` holds options for aiosmtpd.

    `script` queues actions for MAIL, RCPT, DATA (the command), DOT (the end of the mail) or QUIT. An action is a reply
    line, DROP, HANG, or None for the default. At DOT, DROP and HANG store the mail first.
    """

    to = "ana@example.test"

    def __init__(self, *, server=None, implicit_tls=None, extensions=(), **settings):
        self.accepted_keys, self.envelopes, self.connections = [], [], []
        self._options, self._implicit_tls, self._overrides = server or {}, implicit_tls, settings
        self._extensions = extensions
        self._scripts = defaultdict(deque)

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run_server(ready)), daemon=True)
        self._thread.start()
        assert ready.wait(30)
        defaults = {"host": "127.0.0.1", "port": self.port, "tls": "none", "sender": "shop@example.test"}
        self.settings = {"type": "smtp", **defaults, **self._overrides}
        self.channel = Smtp(**{**defaults, **self._overrides})
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def script(self, command, *actions):
        self._scripts[command].extend(actions)

    def copies(self, handoff_key):
        return self.accepted_keys.count(handoff_key)

    def refuse_next(self):
        self.script("DOT", "451 4.3.0 Try later")

    def refuse_next_recipient(self):
        self.script("RCPT", "452 4.2.2 Mailbox full")

    def lose_next_reply(self):
        self.script("DOT", DROP)

    def suspend_next_reply(self):
        self.script("DOT", HANG)

    def release(self):
        self._loop.call_soon_threadsafe(self._released.set)

    @property
    def mails(self):
        contents = (envelope.content.decode() for envelope in self.envelopes)
        return [email.message_from_string(content, policy=email.policy.default) for content in contents]

    async def _run_server(self, ready):
        self._loop, self._stop, self._released = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        listener = await self._loop.create_server(lambda: _Session(self), "127.0.0.1", 0, ssl=self._implicit_tls)
        self.port = listener.sockets[0].getsockname()[1]
        ready.set()
        await self._stop.wait()
        listener.close()
        for connection in self.connections:
            connection.abort_connection()

    def _pop_action(self, command):
        return self._scripts[command].popleft() if self._scripts[command] else None

    async def _run_action(self, session, action):
        if action == DROP:
            session.abort_connection()
            await asyncio.Event().wait()  # aiosmtpd cancels this once the connection is gone.
        if action == HANG:
            await self._released.wait()
            self._released.clear()
            return None
        return action

    async def handle_EHLO(self, server, session, envelope, hostname, responses):
        session.host_name = hostname
        return [responses[0], *(f"250-{extension}" for extension in self._extensions), *responses[1:]]

    async def handle_DATA(self, server, session, envelope):
        action = self._pop_action("DOT")
        if action in (None, DROP, HANG):
            self.envelopes.append(envelope)
            self.accepted_keys.append(re.search(rb"Message-ID: <([^@.]+)[.@]", envelope.content)[1].decode())
        return await self._run_action(server, action) or f"250 2.0.0 Ok: queued as Q{len(self.accepted_keys)}"


def _check_login(server, session, envelope, mechanism, login):
    return AuthResult(success=(login.login, login.password) == (b"shop", PASSWORD.encode()), handled=False)


class _Session(SMTP):
    def __init__(self, stub):
        options = {"hostname": "mail.example.test", "data_size_limit": 64 * 2**20, **stub._options}
        super().__init__(stub, authenticator=_check_login, **options)
        self.mail_commands = []
        stub.connections.append(self)

    def abort_connection(self):
        if self.transport:
            self.transport.abort()

    async def _handle_command(self, command, default_handler, argument):
        stub = self.event_handler
        reply = await stub._run_action(self, stub._pop_action(command))
        await (self.push(reply) if reply else default_handler(argument))
        if reply and reply.startswith("354"):
            self.abort_connection()

    @override
    async def smtp_MAIL(self, argument):
        self.mail_commands.append(argument)
        await self._handle_command("MAIL", super().smtp_MAIL, re.sub(r" (RET|ENVID)=\S+", "", argument))

    @override
    async def smtp_RCPT(self, argument):
        await self._handle_command("RCPT", super().smtp_RCPT, argument)

    @override
    async def smtp_DATA(self, argument):
        await self._handle_command("DATA", super().smtp_DATA, argument)

    @override
    async def smtp_QUIT(self, argument):
        await self._handle_command("QUIT", super().smtp_QUIT, argument)
