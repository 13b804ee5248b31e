import email
import email.policy
import json
import threading
from dataclasses import replace

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from moto.core import DEFAULT_ACCOUNT_ID
from moto.server import create_backend_app
from moto.ses.models import ses_backends
from moto.sns.models import sns_backends
from werkzeug.serving import make_server

from sendbook.channels.base import ReceiptRequest, UnverifiedReceipt
from sendbook.channels.email.sns_verifier import SnsUnreachable
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import Attachment, Notification
from sendbook.testing.conformance import ChannelConformance
from sendbook.testing.sink import SinkReply
from tests.channels.stubs.provider import HANDOFF_KEY, build_channel_with, read_receipts, send_test_message
from tests.channels.stubs.ses import TOPIC, SesStub

MAIL = {"messageId": "ses-1", "destination": ["ana@example.test"], "tags": {"sendbook_id": [HANDOFF_KEY]}}


class TestSesConforms(ChannelConformance):
    provider = SesStub


@pytest.fixture
def ses():
    with SesStub(session_token="session-token-for-tests") as stub:
        yield stub


@pytest.fixture
def moto_url():
    """Only moto's server and its models are used, so that no AWS client exists to look for credentials."""
    server = make_server("127.0.0.1", 0, create_backend_app("sesv2"), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


def test_moto_rejects_an_unverified_sender_and_accepts_a_verified_one(ses, moto_url):
    channel, backend = build_channel_with(ses, base_url=moto_url), ses_backends[DEFAULT_ACCOUNT_ID]["eu-west-1"]
    assert send_test_message(channel).kind == "channel-fault"
    backend.verify_email_identity("shop@example.test")
    attachment = Attachment(filename="a.pdf", content=b"\xff")
    outcome = send_test_message(channel, subject="Grüße", attachments=(attachment,))
    (stored,) = backend.sent_messages
    mail = email.message_from_string(stored.raw_data, policy=email.policy.default)
    assert (outcome.kind, outcome.provider_id) == ("accepted", stored.id)
    assert (mail["Subject"], next(mail.iter_attachments()).get_content()) == ("Grüße", b"\xff")


def test_notification_signed_by_moto_verifies(ses):
    sns = sns_backends[DEFAULT_ACCOUNT_ID]["eu-west-1"]
    assert sns.create_topic("mail-events").arn == TOPIC
    subscription = sns.subscribe(TOPIC, ses.sink.url, "http")
    post_data = subscription.get_post_data(json.dumps({"eventType": "Delivery", "mail": MAIL}), "sns-1", None)
    ses.sink.script(SinkReply(body=sns._message_public_keys[post_data["SigningCertURL"].rpartition("/")[2]]))
    receipts = read_receipts(ses, ReceiptRequest(json.dumps(post_data).encode(), {}))
    assert [(receipt.kind, receipt.id) for receipt in receipts] == [("delivered", HANDOFF_KEY)]


def test_request_is_tagged_and_its_signature_matches_botocore(ses):
    send_test_message(ses.channel)
    (sent,) = ses.sink.requests
    headers = {name: sent.headers[name] for name in ("content-type", "host", "x-amz-date", "x-amz-security-token")}
    request = AWSRequest("POST", ses.sink.url + sent.path, headers, sent.body)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials("key-id-for-tests", "secret-key-for-tests"), "ses", "eu-west-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    parameters = f"Credential={signer.scope(request)}, SignedHeaders={';'.join(headers)}, Signature={signature}"
    assert sent.headers["authorization"] == f"AWS4-HMAC-SHA256 {parameters}"
    assert (ses.accepted_keys, sent.json()["ConfigurationSetName"]) == ([HANDOFF_KEY], "sendbook")


@pytest.mark.parametrize(
    ("status", "name", "text", "kind", "retry_after"),
    [
        (429, "TooManyRequestsException", "Maximum sending rate exceeded.", "rate-limited", None),
        (429, "TooManyRequestsException", "Daily message quota exceeded.", "rate-limited", 3600),
        (400, "LimitExceededException", "", "rate-limited", 3600),
        (400, "MessageRejected", "Message contains a virus.", "content-rejected", None),
        (400, "MessageRejected", "Email address is not verified.", "channel-fault", None),
        (400, "SendingPausedException", "", "channel-fault", None),
        (400, "BadRequestException", "Illegal header", "content-rejected", None),
        (403, "InvalidSignatureException", "", "channel-fault", None),
        (500, "InternalFailure", "", "uncertain", None),
    ],
)
def test_error_response_determines_the_outcome(ses, status, name, text, kind, retry_after):
    ses.enqueue_json_reply(status, {"message": text}, **{"x-amzn-errortype": f"{name}:http://internal.example.test/"})
    outcome = send_test_message(ses.channel)
    assert (outcome.kind, outcome.retry_after) == (kind, retry_after)


def test_non_ascii_local_part_is_rejected_at_intake(ses):
    with pytest.raises(InvalidInput, match="only ASCII"):
        ses.channel.check("zoë@example.test", Notification(key="k", channel="out", body="b"))


def build_bounce(bounce_type, subtype, diagnostic=None, **recipient_fields):
    recipients = [{"diagnosticCode": diagnostic, **recipient_fields}]
    return {"bounce": {"bounceType": bounce_type, "bounceSubType": subtype, "bouncedRecipients": recipients}}


@pytest.mark.parametrize(
    ("event_type", "details", "expected"),
    [
        ("Send", {}, [("accepted", None)]),
        ("DeliveryDelay", {}, [("delayed", None)]),
        ("Bounce", build_bounce("Permanent", "General", "smtp; 550 5.1.1 unknown"), [("bounced", "invalid-address")]),
        ("Bounce", build_bounce("Permanent", "General", "smtp; 550 5.7.1 refused"), [("bounced", "policy")]),
        ("Bounce", build_bounce("Permanent", "OnAccountSuppressionList"), [("bounced", "policy")]),
        ("Bounce", build_bounce("Transient", "MailboxFull"), [("bounced", "mailbox-full")]),
        ("Bounce", build_bounce("Permanent", "General", "smtp; 552 5.2.2 Full"), [("bounced", "mailbox-full")]),
        ("Bounce", build_bounce("Transient", "General"), [("accepted", None)]),
        ("Bounce", build_bounce("Transient", "General", status="4.4.7"), [("bounced", "expired")]),
        ("Bounce", build_bounce("Transient", "General", action="failed"), [("bounced", "undeliverable")]),
        ("Bounce", build_bounce("Transient", "General", "smtp; 550 5.1.1 No"), [("bounced", "undeliverable")]),
        ("Bounce", build_bounce("Undetermined", "Undetermined"), [("bounced", "undeliverable")]),
        ("Bounce", build_bounce("Transient", "MessageTooLarge"), [("bounced", "content-rejected")]),
        ("Bounce", {"bounce": None}, [("unreadable", None)]),
        ("Complaint", {"complaint": {}}, [("complained", None)]),
        ("Complaint", {"complaint": {"complaintFeedbackType": "not-spam"}}, []),
        ("Rendering Failure", {}, [("bounced", "content-rejected")]),
        ("Open", {}, []),
    ],
)
def test_event_type_determines_the_receipt(ses, event_type, details, expected):
    receipts = read_receipts(ses, ses.build_callback({"eventType": event_type, "mail": MAIL, **details}))
    assert [(receipt.kind, receipt.cause) for receipt in receipts] == expected
    readable = [receipt for receipt in receipts if receipt.kind != "unreadable"]
    assert all((receipt.id, receipt.provider_id) == (HANDOFF_KEY, "ses-1") for receipt in readable)


def test_both_signature_versions_verify_with_one_certificate_fetch(ses):
    event = {"notificationType": "Delivery", "mail": {"messageId": "ses-1"}}
    assert [read_receipts(ses, ses.build_callback(event, version))[0].provider_id for version in "12"] == ["ses-1"] * 2
    assert len(ses.sink.requests) == 1


def replace_fields(request, **fields):
    return replace(request, body=json.dumps({**json.loads(request.body), **fields}).encode())


def test_unknown_topic_or_certificate_host_is_rejected_without_a_request(ses):
    for request in (
        ses.build_callback({}, TopicArn=TOPIC.replace("123456789012", "999999999999")),
        replace_fields(
            ses.build_delivery_callback(HANDOFF_KEY),
            SigningCertURL=f"{ses.sink.url}/SimpleNotificationService-0123.pem",
        ),
        replace_fields(
            ses.build_delivery_callback(HANDOFF_KEY),
            SigningCertURL="https://sns.eu-west-1.amazonaws.com.example.test/a.pem",
        ),
        ReceiptRequest(b"[]", {}),
    ):
        with pytest.raises(UnverifiedReceipt):
            read_receipts(ses, request)
    assert ses.sink.requests == []


@pytest.mark.parametrize("change", [{"Message": "{}"}, {"Subject": None}, {"Signature": "é"}, {"Message": "\ud83d"}])
def test_altered_notification_is_rejected(ses, change):
    with pytest.raises(UnverifiedReceipt):
        read_receipts(ses, replace_fields(ses.build_delivery_callback(HANDOFF_KEY), **change))


def test_certificate_fetch_failure_is_retryable(ses):
    ses.sink.script(503)
    with pytest.raises(SnsUnreachable):
        read_receipts(ses, ses.build_delivery_callback(HANDOFF_KEY))
    assert read_receipts(ses, ses.build_delivery_callback(HANDOFF_KEY))[0].kind == "delivered"


def test_subscription_is_confirmed_at_sns_url_and_not_at_subscribe_url(ses):
    request = ses.build_callback(
        "Visit", Type="SubscriptionConfirmation", Token="t1", SubscribeURL=f"{ses.sink.url}/other"
    )
    assert read_receipts(ses, request) == []
    assert ses.sink.requests[-1].path.startswith("/?Action=ConfirmSubscription&")
    assert ses.sink.requests[-1].path.endswith("mail-events&Token=t1")
