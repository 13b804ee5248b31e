import json
import uuid
from base64 import b64encode
from urllib.parse import parse_qsl, urlsplit

from sendbook.channels.base import ReceiptRequest
from tests.channels.stubs.provider import ProviderStub, build_json_reply

TOKEN = "postmark-token-for-tests"
PASSWORD = "receipt-password-for-tests"


class PostmarkStub(ProviderStub):
    def __init__(self, **settings):
        super().__init__(**settings)
        self._messages = []

    def get_default_settings(self):
        return {
            "type": "postmark",
            "base_url": self.sink.url,
            "token": TOKEN,
            "sender": "shop@example.test",
            "receipt_password": PASSWORD,
            "settles_in": "50ms",
        }

    def handle_request(self, request):
        if request.headers.get("x-postmark-server-token") != TOKEN:
            return build_json_reply(401, {"ErrorCode": 10, "Message": "Bad or missing API token"})
        url = urlsplit(request.path)
        if (request.method, url.path) == ("GET", "/messages/outbound"):
            return self._search_messages(dict(parse_qsl(url.query)))
        assert (request.method, url.path) == ("POST", "/email")
        mail = request.json()
        stored = {"MessageID": str(uuid.uuid4()), "Metadata": mail["Metadata"], "MessageStream": mail["MessageStream"]}
        self._messages.append(stored)
        self.accepted_keys.append(mail["Metadata"]["sendbook_id"])
        body = {"To": mail["To"], "MessageID": stored["MessageID"], "ErrorCode": 0, "Message": "OK"}
        return build_json_reply(200, body)

    def _search_messages(self, query):
        filters = {name.removeprefix("metadata_"): query[name] for name in query if name.startswith("metadata_")}
        matches = [
            message
            for message in self._messages
            if message["MessageStream"] == query.get("messagestream", "outbound")
            and filters.items() <= message["Metadata"].items()
        ]
        return build_json_reply(200, {"TotalCount": len(matches), "Messages": matches[: int(query["count"])]})

    def build_callback(self, event, password=PASSWORD):
        credentials = b64encode(f"sendbook:{password}".encode()).decode()
        return ReceiptRequest(json.dumps(event).encode(), {"authorization": f"Basic {credentials}"})

    def build_delivery_callback(self, handoff_key):
        event = {
            "RecordType": "Delivery",
            "MessageID": f"pm-{handoff_key}",
            "DeliveredAt": "2027-01-02T09:00:00.1234567-05:00",
            "Metadata": {"sendbook_id": handoff_key},
        }
        return self.build_callback(event)
