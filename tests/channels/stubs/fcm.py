import json
from functools import cache
from urllib.parse import parse_qs

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from sendbook.testing.sink import ScriptedSink, SinkReply
from tests.channels.stubs.sink_provider import SinkProvider

CLIENT_EMAIL = "sender@demo.iam.gserviceaccount.test"


@cache
def get_account_key():
    return rsa.generate_private_key(65537, 2048)


def build_fcm_error(status, code=None, text="No.", field=None, headers=None):
    details = [{"@type": "type.googleapis.com/google.firebase.fcm.v1.FcmError", "errorCode": code}] if code else []
    if field:
        details.append({"@type": "type.googleapis.com/google.rpc.BadRequest", "fieldViolations": [{"field": field}]})
    error = {"code": status, "message": text, "details": details}
    return SinkReply(status, headers or {}, json.dumps({"error": error}))


class FcmStub(SinkProvider):
    """Serves FCM on `sink`, and Google's token endpoint on `token_sink`."""

    to = "dQw4w9WgXcQ:APA91b" + "x" * 130

    def __enter__(self):
        self.valid_tokens = set()
        self.token_sink = ScriptedSink(default=self.handle_token_request).__enter__()
        return super().__enter__()

    def __exit__(self, *exception):
        self.token_sink.__exit__(*exception)
        super().__exit__(*exception)

    def get_default_settings(self):
        private_key = get_account_key().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        account = {
            "type": "service_account",
            "project_id": "demo",
            "private_key_id": "key-1",
            "private_key": private_key.decode(),
            "client_email": CLIENT_EMAIL,
            "token_uri": f"{self.token_sink.url}/token",
        }
        return {"type": "fcm", "service_account": json.dumps(account), "base_url": self.sink.url}

    def handle_token_request(self, request, ttl_seconds=3599):
        form = parse_qs(request.body.decode())
        assert form["grant_type"] == ["urn:ietf:params:oauth:grant-type:jwt-bearer"]
        key, audience = jwt.Key.load(get_account_key().public_key(), "RS256"), f"{self.token_sink.url}/token"
        claims = jwt.decode(form["assertion"][0], key, ["RS256"], audience=audience, issuer=CLIENT_EMAIL)
        assert claims["scope"] == "https://www.googleapis.com/auth/firebase.messaging"
        assert claims["exp"] - claims["iat"] <= 3600
        self.valid_tokens.add(token := f"ya29.access-token-{len(self.token_sink.requests)}")
        return SinkReply(body=json.dumps({"access_token": token, "expires_in": ttl_seconds, "token_type": "Bearer"}))

    def refuse_next_recipient(self):
        self.sink.script(build_fcm_error(429, "QUOTA_EXCEEDED", "Device message rate exceeded."))

    def get_message_id(self, request):
        return request.json()["message"]["apns"]["headers"]["apns-collapse-id"]

    def handle_request(self, request):
        assert request.path == "/v1/projects/demo/messages:send"
        if (token := request.headers["authorization"].removeprefix("Bearer ")) not in self.valid_tokens:
            return build_fcm_error(401, text=f"Request had invalid authentication credentials: {token}")
        return SinkReply(body=json.dumps({"name": f"projects/demo/messages/0:{len(self.sink.requests)}"}))
