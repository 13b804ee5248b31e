from base64 import b64encode

import pytest

from sendbook.channels.base import ReceiptRequest, UnverifiedReceipt
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import Attachment, Notification
from sendbook.testing.conformance import ChannelConformance
from tests.channels.stubs.postmark import PostmarkStub
from tests.channels.stubs.provider import (
    HANDOFF_KEY,
    build_channel_with,
    make_test_message,
    read_receipts,
    run_sequentially,
    send_test_message,
)


class TestPostmarkConforms(ChannelConformance):
    provider = PostmarkStub


@pytest.fixture
def postmark():
    with PostmarkStub(stream="receipts") as stub:
        yield stub


def lookup_message(stub, **fields):
    return run_sequentially(stub.channel, stub.channel.lookup(make_test_message(**fields)))[0]


def test_request_contains_all_mail_fields(postmark):
    file = Attachment(filename="a.pdf", content=b"\xff")
    outcome = send_test_message(
        postmark.channel, to="Zoë <a@bücher.test>", html="<p>", attachments=(file,), unsubscribe_url="https://u.test/1"
    )
    assert (outcome.kind, len(outcome.provider_id)) == ("accepted", 36)
    assert postmark.sink.requests[0].json() == {
        "From": "shop@example.test",
        "To": '"Zoë" <a@xn--bcher-kva.test>',
        "Subject": "Shipped",
        "TextBody": "It is on its way.",
        "HtmlBody": "<p>",
        "MessageStream": "receipts",
        "Metadata": {"sendbook_id": HANDOFF_KEY},
        "Headers": [
            {"Name": "List-Unsubscribe", "Value": "<https://u.test/1>"},
            {"Name": "List-Unsubscribe-Post", "Value": "List-Unsubscribe=One-Click"},
        ],
        "Attachments": [{"Name": "a.pdf", "Content": b64encode(b"\xff").decode(), "ContentType": "application/pdf"}],
    }


@pytest.mark.parametrize(
    ("status", "error", "text", "kind"),
    [
        (200, None, "Message accepted, but delivery may be delayed.", "accepted"),
        (200, 406, "Inactive recipient", "policy"),
        (200, 9999, "New", "uncertain"),
        (422, 406, "Inactive recipient", "policy"),
        (422, 300, "Invalid 'To' address: 'x'.", "invalid-address"),
        (422, 300, "Invalid 'From' address: 'x'.", "channel-fault"),
        (422, 300, "Provide either email TextBody or HtmlBody or both.", "content-rejected"),
        (422, 400, "Sender signature not found", "channel-fault"),
        (422, 413, "Account may not send", "channel-fault"),
        (401, 10, "Bad token", "channel-fault"),
        (413, None, "", "content-rejected"),
        (429, None, "", "rate-limited"),
        (503, 100, "Maintenance", "transient"),
        (500, 406, "", "uncertain"),
    ],
)
def test_error_code_takes_precedence_over_http_status(postmark, status, error, text, kind):
    postmark.enqueue_json_reply(status, {"ErrorCode": error, "Message": text})
    assert send_test_message(postmark.channel).kind == kind


def test_lookup_resolves_a_lost_response_with_one_copy(postmark):
    assert lookup_message(postmark) is None
    postmark.lose_next_reply()
    assert send_test_message(postmark.channel).kind == "uncertain"
    assert (lookup_message(postmark).kind, postmark.accepted_keys) == ("accepted", [HANDOFF_KEY])
    assert lookup_message(postmark, handoff_key=f"{HANDOFF_KEY}-2") is None


@pytest.mark.parametrize(("status", "body"), [(500, {}), (200, {}), (200, {"Messages": [{"Metadata": {}}]})])
def test_inconclusive_lookup_is_uncertain(postmark, status, body):
    postmark.enqueue_json_reply(status, body)
    assert lookup_message(postmark).kind == "uncertain"


def test_mail_without_body_or_over_the_size_limit_is_rejected_at_intake(postmark):
    file = Attachment(filename="a.bin", content=bytes(8 * 2**20))
    for content, expected_error in [
        ({"subject": "s"}, "needs a body"),
        ({"body": "b", "attachments": [file]}, "10 MB"),
    ]:
        with pytest.raises(InvalidInput, match=expected_error):
            postmark.channel.check("ana@example.test", Notification(key="k", channel="out", **content))


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        ({"RecordType": "Delivery"}, [("delivered", None)]),
        ({"Type": "HardBounce", "Details": "smtp;550 5.1.1 Unknown"}, [("bounced", "invalid-address")]),
        ({"Type": "HardBounce", "Details": "smtp;552 5.2.2 Mailbox full"}, [("bounced", "mailbox-full")]),
        ({"Type": "HardBounce", "Details": "smtp;554 Client host blocked"}, [("bounced", "policy")]),
        ({"Type": "SoftBounce", "Details": "smtp;452 4.2.2 Over quota"}, [("bounced", "mailbox-full")]),
        ({"Type": "SoftBounce", "Details": "smtp;550 5.1.1 Unknown"}, [("bounced", "undeliverable")]),
        ({"Type": "SoftBounce", "Description": "For example, a full mailbox"}, [("bounced", "undeliverable")]),
        ({"Type": "SoftBounce"}, [("bounced", "undeliverable")]),
        ({"Type": "Transient"}, [("delayed", None)]),
        ({"Type": "AutoResponder"}, []),
        ({"RecordType": "SpamComplaint", "Type": "SpamComplaint"}, [("complained", None)]),
        (
            {"RecordType": "SubscriptionChange", "SuppressSending": True, "SuppressionReason": "ManualSuppression"},
            [("opted-out", None)],
        ),
        ({"RecordType": "SubscriptionChange", "SuppressSending": True, "SuppressionReason": "HardBounce"}, []),
        ({"RecordType": "Open"}, []),
    ],
)
def test_event_type_determines_the_receipt(postmark, event, expected):
    defaults = {
        "RecordType": "Bounce",
        "MessageID": "pm-1",
        "Email": "ana@example.test",
        "Metadata": {"sendbook_id": HANDOFF_KEY},
    }
    receipts = read_receipts(postmark, postmark.build_callback({**defaults, **event}))
    assert [(receipt.kind, receipt.cause) for receipt in receipts] == expected
    assert all((receipt.id, receipt.provider_id) == (HANDOFF_KEY, "pm-1") for receipt in receipts)
    assert receipts == read_receipts(postmark, postmark.build_callback({**defaults, **event}))


SUBSCRIPTION_CHANGE = {
    "RecordType": "SubscriptionChange",
    "Recipient": "ana@example.test",
    "ChangedAt": "2026-03-01T10:00:00Z",
    "SuppressSending": True,
    "SuppressionReason": "ManualSuppression",
}
REACTIVATION = {**SUBSCRIPTION_CHANGE, "SuppressSending": False, "SuppressionReason": None}


def test_reactivation_is_an_opt_in_for_the_address_and_not_for_one_message(postmark):
    event = {**REACTIVATION, "MessageStream": "receipts", "MessageID": "pm-1", "Metadata": {"sendbook_id": HANDOFF_KEY}}
    [receipt] = read_receipts(postmark, postmark.build_callback(event))
    assert (receipt.kind, receipt.to, receipt.id, receipt.provider_id) == ("opted-in", "ana@example.test", None, None)
    assert receipt.occurred_at.isoformat() == "2026-03-01T10:00:00+00:00"


@pytest.mark.parametrize("message_id", [None, "pm-1"])
@pytest.mark.parametrize(
    "event", [SUBSCRIPTION_CHANGE, REACTIVATION, {"RecordType": "Bounce", "Type": "Unsubscribe", "Email": "a@b.test"}]
)
def test_subscription_change_on_another_stream_is_only_kept_for_review(postmark, event, message_id):
    callback = postmark.build_callback({**event, "MessageStream": "broadcast", "MessageID": message_id})
    [receipt] = read_receipts(postmark, callback)
    assert (receipt.kind, receipt.code) == ("unreadable", "other-stream")
    assert '"broadcast"' in receipt.detail and '"receipts"' in receipt.detail


@pytest.mark.parametrize(
    "malformed_event", [None, 7, {}, {"RecordType": None}, {"RecordType": "Delivery", "MessageID": "\ud83d"}]
)
def test_malformed_event_is_unreadable_and_does_not_affect_others(postmark, malformed_event):
    valid_event = {"RecordType": "Delivery", "MessageID": "pm-1", "Metadata": None, "DeliveredAt": "soon"}
    receipts = read_receipts(postmark, postmark.build_callback([valid_event, malformed_event, valid_event]))
    assert [receipt.kind for receipt in receipts] == ["delivered", "unreadable", "delivered"]


def test_receipt_without_the_correct_password_is_rejected(postmark):
    for request in (
        postmark.build_callback({}, "wrong"),
        ReceiptRequest(b"{}", {}),
        ReceiptRequest(b"", {"authorization": "Basic é"}),
    ):
        with pytest.raises(UnverifiedReceipt):
            read_receipts(postmark, request)
    unprotected = build_channel_with(postmark, receipt_password=None)
    assert postmark.channel.promises.confirms and not unprotected.promises.confirms
    with pytest.raises(UnverifiedReceipt):
        run_sequentially(unprotected, unprotected.read_receipts(postmark.build_delivery_callback(HANDOFF_KEY)))
