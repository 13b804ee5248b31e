"""The base class of the stubs that run on a ScriptedSink."""

from dataclasses import replace

from sendbook.channels.registry import get_channel_class
from sendbook.testing.sink import ScriptedSink, SinkReply


class SinkProvider:
    """Subclasses define `get_default_settings`, `get_message_id` and `handle_request`.

    `settings` is the channel's table in a config file. `copies`, `lose_next_reply` and `refuse_next` are the provider
    interface of ChannelConformance.
    """

    to = None

    def __init__(self, **settings):
        self._overrides = settings
        self.sink = ScriptedSink(default=self.handle_request, identify=self.get_message_id)

    def __enter__(self):
        self.sink.__enter__()
        self.settings = {**self.get_default_settings(), **self._overrides}
        fields = dict(self.settings)
        self.channel = get_channel_class(fields.pop("type"))(**fields)
        return self

    def __exit__(self, *exception):
        self.sink.__exit__(*exception)

    def copies(self, handoff_key):
        return self.sink.accepted.count(handoff_key)

    def lose_next_reply(self):
        self.sink.script(lambda request: replace(self.handle_request(request), drop=True))

    def suspend_next_reply(self):
        """Accept the next message without responding, so that a test can kill the sender at that point."""
        self.sink.script(lambda request: replace(self.handle_request(request), hang=True))

    def refuse_next(self):
        self.sink.script(SinkReply(503))
