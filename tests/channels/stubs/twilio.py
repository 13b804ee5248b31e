import uuid
from base64 import b64encode
from urllib.parse import parse_qsl, urlencode

from twilio.request_validator import RequestValidator

from sendbook.channels.base import ReceiptRequest
from tests.channels.stubs.provider import ProviderStub, build_json_reply

ACCOUNT = "AC" + "0" * 32
TOKEN = "twilio-token-for-tests"
RECEIPT_URL = "https://ledger.example.test/receipts/sms"


class TwilioStub(ProviderStub):
    to = "+12025550143"

    def get_default_settings(self):
        return {
            "type": "twilio",
            "base_url": self.sink.url,
            "account_sid": ACCOUNT,
            "auth_token": TOKEN,
            "sender": "+12025550100",
            "receipt_url": RECEIPT_URL,
            "settles_in": "50ms",
        }

    def handle_request(self, request):
        assert (request.method, request.path) == ("POST", f"/2010-04-01/Accounts/{ACCOUNT}/Messages.json")
        if request.headers.get("authorization") != "Basic " + b64encode(f"{ACCOUNT}:{TOKEN}".encode()).decode():
            return build_json_reply(401, {"code": 20003, "message": "Authenticate", "status": 401})
        form = dict(parse_qsl(request.body.decode()))
        self.accepted_keys.append(form.get("StatusCallback", "").partition("?id=")[2])
        return build_json_reply(201, {"sid": f"SM{uuid.uuid4().hex}", "status": "queued", "error_code": None})

    def build_callback(self, form, query="", *, token=TOKEN, url=None, shared_key=None):
        """Return a callback that Twilio's own library signed."""
        signed_url = (url or self.settings["receipt_url"]) + (f"?{query}" if query else "")
        signature = RequestValidator(token).compute_signature(signed_url, form, "HMAC_SHA256" if shared_key else None)
        headers = {"x-twilio-signature": signature}
        if shared_key:
            headers["x-twilio-webhooks-signature-settings"] = f"key={shared_key},algorithm=HMAC_SHA256"
        return ReceiptRequest(urlencode(form).encode(), headers, query)

    def build_delivery_callback(self, handoff_key):
        return self.build_callback(
            {"MessageSid": f"SM{handoff_key}", "MessageStatus": "delivered"}, f"id={handoff_key}"
        )
