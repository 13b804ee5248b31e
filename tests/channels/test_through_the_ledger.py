"""Built-in channels driven by a real ledger, including the crash results that docs/channels/README.md lists."""

from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest

from sendbook import Channel, Ledger
from sendbook.channels.registry import BUILT_IN_CHANNELS
from sendbook.testing import SinkReply
from sendbook.testing.conformance import run_on
from tests.channels.stubs.apprise import AppriseStub
from tests.channels.stubs.catalog import STUBS
from tests.channels.stubs.fcm import FcmStub, build_fcm_error
from tests.channels.stubs.resend import ResendStub
from tests.channels.stubs.smtp import SmtpStub
from tests.channels.stubs.webhook import WebhookStub
from tests.channels.stubs.webpush import WebPushStub
from tests.support.invariants import assert_ledger_consistent
from tests.support.ledgers import drain_with_retries, list_event_types
from tests.support.processes import KILLED, ChildProcesses, kill_self, patch_after_call
from tests.support.waiting import run_worker, wait_for_status

BODY = "It is on its way."


def read_documented_row(type_name):
    """Return the channel's row of the documented table, keyed by column."""
    page = (Path(__file__).parents[2] / "docs/channels/README.md").read_text()
    table_lines = [line for line in page.splitlines() if line.startswith("|")]
    header, *rows = ([cell.strip() for cell in line.split("|")] for line in table_lines)
    return dict(zip(header, next(row for row in rows if f"({type_name}.md)" in row[1]), strict=True))


def send_then_crash(db, config):
    with Ledger(db, config) as ledger:
        patch_after_call(type(ledger.channels["out"]), "send", kill_self)
        ledger.work(drain=True)


@pytest.fixture
def crash_worker(tmp_path, clock):
    """Return a context manager that yields the ledger after a worker crash, and a function that counts copies."""

    @contextmanager
    def run_until_crash(stub):
        db, clock.now = tmp_path / "sendbook.db", datetime.now(UTC)
        with stub, Ledger(db, config := {"channels": {"out": stub.settings}}, clock=clock) as ledger:
            sent = ledger.send(key="k", channel="out", to=stub.to, subject="Shipped", body=BODY)
            with ChildProcesses() as children:
                assert children.start_process(send_then_crash, db, config).wait() == KILLED
            message_id = BODY if isinstance(stub, AppriseStub) else sent.id
            assert (ledger.status("k").status, stub.copies(message_id)) == ("sending", 1)
            yield ledger, lambda: stub.copies(message_id)
            assert_ledger_consistent(ledger)

    return run_until_crash


def test_every_built_in_channel_has_a_stub():
    assert STUBS.keys() == BUILT_IN_CHANNELS.keys()


@pytest.mark.parametrize("type_name", STUBS)
def test_crash_after_acceptance_has_the_documented_result(crash_worker, clock, type_name):
    row = read_documented_row(type_name)
    with crash_worker(stub := STUBS[type_name]()) as (ledger, count_copies):
        drain_with_retries(ledger, clock, rounds=2, step="5m")
        status = ledger.status("k")
        assert status.status == "sent-to-provider"
        assert count_copies() == (1 if type_name in ("postmark", "resend", "ntfy") else 2)
        assert status.may_be_duplicated == (count_copies() == 2)
        expected_text = "one copy" if count_copies() == 1 else "two copies, flagged"
        assert row["A crash after acceptance ends with"].startswith(expected_text)
    promises = stub.channel.promises
    documented = [row[column] != "no" for column in ("Collapses", "Lookup", "Receipts")]
    assert documented == [promises.collapses, promises.looks_up, promises.confirms]
    assert row["Drops repeats"].startswith("for ") == bool(promises.deduplicates_for_ms)


def test_deduplicating_webhook_receiver_gets_one_copy(crash_worker, clock):
    with crash_worker(WebhookStub(deduplicates_for="1d")) as (ledger, count_copies):
        drain_with_retries(ledger, clock, rounds=1, step="5m")
        assert (count_copies(), ledger.status("k").may_be_duplicated) == (1, False)
        assert ledger.status("k").attempt_log[-1].outcome == "duplicate"


@pytest.mark.parametrize("type_name", ["ses", "twilio"])
def test_receipt_within_settles_in_prevents_a_second_copy(crash_worker, clock, type_name):
    with crash_worker(stub := STUBS[type_name](settles_in="10m")) as (ledger, count_copies):
        drain_with_retries(ledger, clock, rounds=1, step="5m")
        assert ledger.status("k").status == "uncertain"
        callback = stub.build_delivery_callback(ledger.status("k").handoff_key)
        ledger.receipts(run_on(stub.channel, lambda: stub.channel.read_receipts(callback)))
        drain_with_retries(ledger, clock, rounds=1, step="1h")
        status = ledger.status("k")
        assert (count_copies(), status.status, status.may_be_duplicated) == (1, "delivered", False)


def test_resend_retry_after_the_deduplication_window_is_flagged(crash_worker, clock):
    with crash_worker(ResendStub()) as (ledger, _):
        drain_with_retries(ledger, clock, rounds=1, step="25h")
        assert ledger.status("k").may_be_duplicated


def test_at_most_once_delivery_is_dead_lettered_with_may_have_arrived(crash_worker, clock):
    with crash_worker(SmtpStub(retry={"max_uncertain_resends": 0})) as (ledger, count_copies):
        drain_with_retries(ledger, clock, rounds=2, step="5m")
        assert (count_copies(), list_event_types(ledger, "k")[-1]) == (1, "dead-lettered")
        assert ledger.status("k").may_have_arrived is True


def test_allow_only_suppresses_all_other_recipients(open_ledger):
    with SmtpStub() as server:
        channels = {"email": server.settings, "own-list": {**server.settings, "allow_only": ["bo@customer.test"]}}
        ledger = open_ledger({"allow_only": ["*@example.test"], "channels": channels})
        addresses = ["Ana <ANA@example.test>", "bo@customer.test", "ana@example.test.customer.test"]
        addresses.append('"ana@example.test" <cy@customer.test>')
        ledger.send_many(
            {"key": channel + to, "channel": channel, "to": to, "body": BODY}
            for channel in channels
            for to in addresses
        )
        ledger.work(drain=True)
    assert sorted(to.lower() for mail in server.envelopes for to in mail.rcpt_tos) == ["ana@example.test", addresses[1]]
    assert [delivery.cause for delivery in ledger.list(status="suppressed")] == ["not-on-allow-list"] * 6


@pytest.mark.parametrize(
    ("type_name", "fields", "cause"),
    [
        *(
            (type_name, {"to": "not an address"}, "invalid-address")
            for type_name in ("fcm", "webpush", "ntfy", "twilio", "smtp")
        ),
        ("fcm", {"to": FcmStub.to, "data": [1]}, "content-rejected"),
        ("webpush", {"to": '{"endpoint": "x", "keys": {"p256dh": "a", "auth": "b"}}'}, "invalid-address"),
    ],
)
def test_delivery_invalidated_by_a_settings_change_fails_without_suppression(open_ledger, type_name, fields, cause):
    open_ledger(channels={"out": Channel()}).send(key="k", channel="out", body=BODY, **fields)
    with STUBS[type_name]() as stub:
        settings = {name: value for name, value in stub.settings.items() if name != "topic"}
        ledger = open_ledger({"channels": {"out": settings}})
        ledger.work(drain=True)
    status = ledger.status("k")
    assert (status.status, status.cause, status.may_have_arrived) == ("failed", cause, False)
    assert list(ledger.suppressions()) == []


def test_oversized_push_fails_without_suppressing_its_token(open_ledger):
    with FcmStub() as fcm:
        fcm.sink.script(build_fcm_error(400, "INVALID_ARGUMENT", "Android message is too big"))
        ledger = open_ledger({"channels": {"push": fcm.settings}})
        for key in ("too-big", "next"):
            ledger.send(key=key, channel="push", to=fcm.to, body=BODY)
            ledger.work(drain=True)
    results = [(delivery.status, delivery.cause) for delivery in ledger.list()]
    assert results == [("failed", "content-rejected"), ("sent-to-provider", None)]


def test_stale_410_after_unsuppress_does_not_suppress_again(open_ledger, clock):
    with WebPushStub() as service:
        service.sink.script(201, SinkReply(410, hang=True), 410)
        ledger = open_ledger({"channels": {"push": {**service.settings, "timeout": "60s"}}})
        with run_worker(ledger):
            # A destination has one slot until it has answered.
            ledger.send(key="first", channel="push", to=service.to, body=BODY)
            wait_for_status(ledger, "first", "sent-to-provider")
            ledger.send(key="slow", channel="push", to=service.to, body=BODY)
            service.sink.wait_for(2)
            ledger.send(key="quick", channel="push", to=service.to, body=BODY)
            to = wait_for_status(ledger, "quick", "failed").to
            clock.advance("1s")
            assert ledger.unsuppress(to) == "lifted"
            service.sink.release()
    assert (ledger.status("slow").status, list(ledger.suppressions())) == ("failed", [])
