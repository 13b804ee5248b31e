"""The base class of the email and SMS provider stubs, and helpers that send through any channel."""

import json
from typing import override

from sendbook.testing.conformance import make_message, run_on, send_once
from sendbook.testing.sink import SinkReply
from tests.channels.stubs.sink_provider import SinkProvider

HANDOFF_KEY = "0123456789abcdef0123456789abcdef"


def make_test_message(**fields):
    defaults = {
        "id": HANDOFF_KEY,
        "handoff_key": HANDOFF_KEY,
        "to": "ana@example.test",
        "subject": "Shipped",
        "body": "It is on its way.",
    }
    return make_message(**{**defaults, **fields})


def run_sequentially(channel, *calls):
    """Await `calls` in order on one event loop, close `channel`, and return the results."""

    async def await_calls():
        return [await call for call in calls]

    return run_on(channel, await_calls)


def send_test_message(channel, **fields):
    return send_once(channel, make_test_message(**fields))


def read_receipts(stub, request):
    return run_sequentially(stub.channel, stub.channel.read_receipts(request))[0]


def build_json_reply(status, body, **headers):
    return SinkReply(status, {"content-type": "application/json", **headers}, json.dumps(body))


class ProviderStub(SinkProvider):
    """`accepted_keys` lists the handoff key of each message that the provider accepted."""

    to = "ana@example.test"

    def __init__(self, **settings):
        super().__init__(**settings)
        self.accepted_keys = []

    def get_message_id(self, request):
        return None

    @override
    def copies(self, handoff_key):
        return self.accepted_keys.count(handoff_key)

    def enqueue_json_reply(self, status, body, **headers):
        self.sink.script(build_json_reply(status, body, **headers))


def build_channel_with(stub, **settings):
    """Return a new channel with the stub's settings, overridden by `settings`."""
    fields = {name: value for name, value in {**stub.settings, **settings}.items() if name != "type"}
    return type(stub.channel)(**fields)
