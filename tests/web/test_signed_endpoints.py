from dataclasses import replace

import pytest

from sendbook import Channel, InvalidInput, Receipt
from sendbook.testing.sink import SinkReply
from tests.channels.stubs.postmark import PostmarkStub
from tests.channels.stubs.resend import ResendStub
from tests.channels.stubs.ses import SesStub
from tests.channels.stubs.twilio import TwilioStub
from tests.support.suppressions import ANN, find_blocked_channels
from tests.web.helpers import NOTIFICATION, make_notification, parse_problem, sqlite_only


def post_callback(client, callback, channel="out"):
    return client.post(f"/receipts/{channel}?{callback.query}", content=callback.body, headers=callback.headers)


def send_and_start_server(stub, open_ledger, start_server):
    """Send one message through `stub`. Return the ledger, the delivery's ID and an unauthenticated client."""
    ledger = open_ledger(channels={"out": stub.channel})
    id = ledger.send(key="k", channel="out", to=stub.to, subject="Hi", body="Hello").id
    ledger.work(drain=True)
    return ledger, id, start_server(ledger)()


@pytest.mark.parametrize(
    ("stub_class", "success_status"), [(PostmarkStub, 200), (ResendStub, 200), (SesStub, 200), (TwilioStub, 204)]
)
def test_provider_callback_is_recorded_once_and_only_with_valid_signature(
    stub_class, success_status, open_ledger, start_server
):
    with stub_class() as stub:
        ledger, id, client = send_and_start_server(stub, open_ledger, start_server)
        valid_callback = stub.build_delivery_callback(id)
        tampered_callback = replace(valid_callback, body=valid_callback.body.replace(b"eliver", b"elivex"))
        # Postmark authenticates with a password, and does not sign the body.
        forged_callback = stub.build_callback({}, "wrong") if stub_class is PostmarkStub else tampered_callback
        for callback in (replace(tampered_callback, headers={}), forged_callback):
            assert parse_problem(post_callback(client, callback)) == (401, "unverified-receipt")
        assert (
            post_callback(client, valid_callback, "elsewhere").json() == post_callback(client, forged_callback).json()
        )
        assert ledger.status(id).status == "sent-to-provider"
        for _ in range(2):
            response = post_callback(client, valid_callback)
            assert (response.status_code, response.content) == (success_status, b"")
        assert ledger.status(id).status == "delivered"
        assert [line.type for line in ledger.history(id)].count("receipt-recorded") == 1
        assert post_callback(client, stub.build_delivery_callback("f" * 32)).status_code == success_status
        assert [receipt.channel for receipt in ledger.unmatched_receipts()] == ["out"]


def test_twilio_stop_covers_its_channel_until_start(open_ledger, start_server):
    with TwilioStub() as stub:
        ledger = open_ledger(channels={"out": stub.channel, "codes": Channel(medium="sms")})
        client = start_server(ledger)()
        for keyword, expected in (("STOP", "suppressed"), ("START", "sent-to-provider")):
            form = {"MessageSid": f"SM{keyword}", "SmsStatus": "received", "From": stub.to, "Body": keyword}
            assert post_callback(client, stub.build_callback(form)).status_code == 204
            targets = [{"channel": channel, "to": stub.to} for channel in ledger.channels]
            ledger.send(key=keyword, targets=targets, body="Hello", tenant="acme")
            ledger.work(drain=True)
            assert ledger.deliveries(keyword)[0].status == expected
            assert [claim.message.key for claim in ledger.claim("codes")] == [keyword]


def test_callback_with_opt_out_of_national_number_is_stored_as_unreadable(open_ledger, start_server):
    class NationalChannel(Channel):
        def check_address(self, to):
            raise InvalidInput("to: must start with +.")

        async def read_receipts(self, request):
            return [Receipt(kind="opted-out", to="020 7946 0958")]

    ledger = open_ledger(channels={"out": NationalChannel(medium="sms")})
    assert start_server(ledger)().post("/receipts/out", content=b"{}").status_code == 200
    [receipt] = ledger.unmatched_receipts()
    assert (receipt.kind, receipt.channel, "national phone number" in receipt.detail) == ("unreadable", "out", True)


@pytest.mark.parametrize(("stream", "expected"), [("broadcast", {"out"}), ("outbound", set())])
def test_postmark_subscription_change_covers_only_channel_of_its_stream(open_ledger, start_server, stream, expected):
    with PostmarkStub(stream=stream) as stub:
        ledger = open_ledger(channels={"out": stub.channel, "resets": Channel(medium="email")})
        client = start_server(ledger)()
        event = {"RecordType": "SubscriptionChange", "MessageStream": "broadcast", "MessageID": None, "Recipient": ANN}
        opt_out = {
            "SuppressSending": True,
            "SuppressionReason": "ManualSuppression",
            "ChangedAt": "2026-12-01T09:00:00Z",
        }
        post_callback(client, stub.build_callback(event | opt_out))
        assert find_blocked_channels(ledger, tenant="acme") == expected
        reactivation = {"SuppressSending": False, "SuppressionReason": None, "ChangedAt": "2026-12-02T09:00:00Z"}
        post_callback(client, stub.build_callback(event | reactivation))
        assert find_blocked_channels(ledger, tenant="acme") == set()


@sqlite_only
def test_callback_gets_503_while_verification_is_unavailable(open_ledger, start_server):
    with SesStub() as stub:
        ledger, id, client = send_and_start_server(stub, open_ledger, start_server)
        stub.sink.script(SinkReply(503))
        response = post_callback(client, stub.build_delivery_callback(id))
        assert (parse_problem(response), response.headers["retry-after"]) == ((503, "unavailable"), "1")
        assert post_callback(client, stub.build_delivery_callback(id)).status_code == 200
        assert ledger.status(id).status == "delivered"


def test_only_post_with_valid_token_unsubscribes(open_ledger, provider, start_server):
    ledger = open_ledger({"public_url": "https://mail.example.test"}, channels={"email": provider.make_channel()})
    ledger.send(make_notification("first", category="offers"))
    ledger.work(drain=True)
    client = start_server(ledger)()
    path = provider.messages[0].unsubscribe_url.removeprefix("https://mail.example.test")
    assert '<form method="post">' in client.get(path).text
    assert client.head(path).status_code == 200
    assert [client.post(invalid_path).status_code for invalid_path in (path[:-2], "/unsubscribe/é")] == [404, 404]
    assert parse_problem(client.post("/receipts/email", json={"kind": "opted-out"})) == (401, "unverified-receipt")
    assert list(ledger.suppressions()) == []
    form_data = {"List-Unsubscribe": "One-Click"}
    assert client.post(path, data=form_data).status_code == 200
    assert client.post(path, files={"List-Unsubscribe": (None, "One-Click")}).status_code == 200
    [suppression] = ledger.suppressions()
    assert (suppression.to, suppression.category) == (NOTIFICATION["to"], "offers")
