import json
import uuid
from datetime import UTC, datetime
from typing import NamedTuple

from standardwebhooks import Webhook

from sendbook.channels.base import ReceiptRequest
from tests.channels.stubs.provider import ProviderStub, build_json_reply

API_KEY = "re_key_for_tests"
SECRET = "whsec_cmVzZW5kLXNlY3JldC1mb3ItdGVzdHMtb25seQ=="


class StoredEmail(NamedTuple):
    id: str
    payload_hash: int


class ResendStub(ProviderStub):
    def __init__(self, **settings):
        super().__init__(**settings)
        self._emails_by_key = {}

    def get_default_settings(self):
        return {
            "type": "resend",
            "base_url": self.sink.url,
            "api_key": API_KEY,
            "sender": "shop@example.test",
            "receipt_secret": SECRET,
        }

    def handle_request(self, request):
        assert (request.method, request.path) == ("POST", "/emails")
        if request.headers.get("authorization") != f"Bearer {API_KEY}":
            return build_json_reply(403, {"name": "invalid_api_key", "message": "API key is invalid"})
        email = StoredEmail(str(uuid.uuid4()), hash(request.body))
        stored = self._emails_by_key.setdefault(request.headers.get("idempotency-key", email.id), email)
        if stored.payload_hash != email.payload_hash:
            return build_json_reply(409, {"name": "invalid_idempotent_request", "message": "The payload differs."})
        if stored is email:
            self.accepted_keys.append(request.json()["tags"][0]["value"])
        return build_json_reply(200, {"id": stored.id})

    def build_callback(self, event, secret=SECRET, signed_at=None):
        """Return a callback signed by the Standard Webhooks library. Slashes are escaped, as some JSON encoders do."""
        body = json.dumps(event).replace("/", "\\/")
        signed_at, id = signed_at or datetime.now(UTC), f"msg_{uuid.uuid4().hex}"
        signature = Webhook(secret).sign(id, signed_at, body)
        headers = {"svix-id": id, "svix-timestamp": str(int(signed_at.timestamp())), "svix-signature": signature}
        return ReceiptRequest(body.encode(), headers)

    def build_delivery_callback(self, handoff_key):
        data = {"email_id": f"re-{handoff_key}", "tags": {"sendbook_id": handoff_key}}
        return self.build_callback({"type": "email.delivered", "data": data})
