import json
import uuid
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from functools import cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from sendbook.channels.base import ReceiptRequest
from sendbook.testing.sink import SinkReply
from tests.channels.stubs.provider import ProviderStub, build_json_reply

TOPIC = "arn:aws:sns:eu-west-1:123456789012:mail-events"
CERTIFICATE_PATH = "/SimpleNotificationService-0123.pem"


@cache
def _get_signing_key():
    return rsa.generate_private_key(65537, 2048)


@cache
def _get_certificate_pem():
    key = _get_signing_key()
    name, now = x509.Name.from_rfc4514_string("CN=sns.example.test"), datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


class SesStub(ProviderStub):
    """Stubs both SES and SNS. Unlike moto, it records tags and can be scripted to fail."""

    def get_default_settings(self):
        return {
            "type": "ses",
            "base_url": self.sink.url,
            "sns_url": self.sink.url,
            "region": "eu-west-1",
            "access_key_id": "key-id-for-tests",
            "secret_access_key": "secret-key-for-tests",
            "sender": "shop@example.test",
            "configuration_set": "sendbook",
            "topic_arns": [TOPIC],
            "settles_in": "50ms",
        }

    def handle_request(self, request):
        if request.path == CERTIFICATE_PATH:
            return SinkReply(body=_get_certificate_pem())
        if request.method == "GET":
            return SinkReply(200 if "Action=ConfirmSubscription" in request.path else 404)
        assert request.path == "/v2/email/outbound-emails"
        self.accepted_keys.append(request.json()["EmailTags"][0]["Value"])
        return build_json_reply(200, {"MessageId": str(uuid.uuid4())})

    def build_callback(self, event, version="2", **fields):
        signed_fields = {
            "Type": "Notification",
            "MessageId": str(uuid.uuid4()),
            "TopicArn": TOPIC,
            "Subject": "Amazon SES Email Event Notification",
            "Message": event if isinstance(event, str) else json.dumps(event),
            "Timestamp": "2027-01-02T09:00:00.000Z",
            **fields,
        }
        text = "".join(f"{name}\n{value}\n" for name, value in sorted(signed_fields.items())).encode()
        algorithm = hashes.SHA256() if version == "2" else hashes.SHA1()
        signature = _get_signing_key().sign(text, padding.PKCS1v15(), algorithm)
        signature_fields = {
            "SignatureVersion": version,
            "Signature": b64encode(signature).decode(),
            # This host is never contacted: the channel fetches the path from `sns_url`.
            "SigningCertURL": f"https://sns.eu-west-1.amazonaws.com{CERTIFICATE_PATH}",
        }
        return ReceiptRequest(json.dumps({**signed_fields, **signature_fields}).encode(), {})

    def build_delivery_callback(self, handoff_key):
        mail = {"messageId": f"ses-{handoff_key}", "tags": {"sendbook_id": [handoff_key]}}
        return self.build_callback({"eventType": "Delivery", "mail": mail})
