import base64
import json
import os
import re
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from sendbook.testing.sink import SinkReply
from tests.channels.stubs.sink_provider import SinkProvider

CONTACT = "mailto:ops@example.test"


def encode_base64url(raw):
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def encode_public_key(key):
    return key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)


class WebPushStub(SinkProvider):
    """A push service with one browser. It implements RFC 8291 decryption independently of the sender's library."""

    def get_default_settings(self):
        self.vapid_key, self._browser_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
        self._auth = os.urandom(16)
        keys = {"p256dh": encode_base64url(encode_public_key(self._browser_key)), "auth": encode_base64url(self._auth)}
        self.subscription = {"endpoint": f"{self.sink.url}/push/abc", "expirationTime": None, "keys": keys}
        self.to = json.dumps(self.subscription)
        raw_key = encode_base64url(self.vapid_key.private_numbers().private_value.to_bytes(32))
        return {"type": "webpush", "vapid_private_key": raw_key, "contact": CONTACT, "allow_networks": ["127.0.0.1/32"]}

    def decrypt_payload(self, request):
        salt, sender, record = request.body[:16], request.body[21:86], request.body[86:]
        sender_key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), sender)
        info = b"WebPush: info\0" + encode_public_key(self._browser_key) + sender
        secret = HKDF(SHA256(), 32, self._auth, info).derive(self._browser_key.exchange(ec.ECDH(), sender_key))
        key = HKDF(SHA256(), 16, salt, b"Content-Encoding: aes128gcm\0").derive(secret)
        nonce = HKDF(SHA256(), 12, salt, b"Content-Encoding: nonce\0").derive(secret)
        return json.loads(AESGCM(key).decrypt(nonce, record, None).removesuffix(b"\2"))

    def get_message_id(self, request):
        return self.decrypt_payload(request)["id"]

    def handle_request(self, request):
        token, key = re.fullmatch(r"vapid t=(.+), ?k=(.+)", request.headers["authorization"]).groups()
        assert key == encode_base64url(encode_public_key(self.vapid_key))
        public_key = jwt.Key.load(self.vapid_key.public_key(), "ES256")
        claims = jwt.decode(token, public_key, ["ES256"], audience=self.sink.url)
        assert claims["sub"] == self.channel.contact and claims["exp"] <= time.time() + 24 * 3600
        assert request.headers["content-encoding"] == "aes128gcm" and request.headers["ttl"].isdigit()
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,32}", request.headers["topic"])
        return SinkReply(201, {"Location": f"{self.sink.url}/m/1"}) if len(request.body) <= 4096 else SinkReply(413)
