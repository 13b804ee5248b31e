from standardwebhooks import Webhook as Verifier

from sendbook.testing.sink import SinkReply
from tests.channels.stubs.sink_provider import SinkProvider

SECRET = "whsec_" + "c2VuZGJvb2sgdGVzdCBzZWNyZXQgbnVtYmVyIG9uZSE="


class WebhookStub(SinkProvider):
    """A receiver that verifies signatures, and deduplicates if the channel sets `deduplicates_for`."""

    def get_default_settings(self):
        return {"type": "webhook", "url": f"{self.sink.url}/hooks", "secret": SECRET}

    def get_message_id(self, request):
        return request.headers["webhook-id"]

    def handle_request(self, request):
        Verifier(SECRET).verify(request.body, dict(request.headers), json_parse=False)
        return SinkReply(208 if self.channel.deduplicates_for and self.copies(request.id) else 200)
