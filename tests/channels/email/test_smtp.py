import asyncio
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import trustme
import uvloop

from sendbook.channels.email.smtp import Smtp
from sendbook.ledger.domain.notification import Attachment
from sendbook.testing.conformance import ChannelConformance
from tests.channels.stubs.mailpit import Mailpit
from tests.channels.stubs.provider import (
    HANDOFF_KEY,
    build_channel_with,
    make_test_message,
    run_sequentially,
    send_test_message,
)
from tests.channels.stubs.smtp import DROP, HANG, PASSWORD, SmtpStub

pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data", "ignore:Requiring AUTH")
CREDENTIALS = {"username": "shop", "password": PASSWORD}


class TestSmtpConforms(ChannelConformance):
    provider = SmtpStub


@pytest.fixture
def server():
    with SmtpStub() as stub:
        yield stub


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """Server contexts for 127.0.0.1 and for another name, and the PEM files of the first and of their CA."""
    directory, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    tls = SimpleNamespace(
        context=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        wrong_name_context=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ca_file=directory / "ca.pem",
        cert_file=directory / "cert.pem",
        key_file=directory / "key.pem",
    )
    certificate = authority.issue_cert("127.0.0.1")
    certificate.configure_cert(tls.context)
    authority.issue_cert("other.test").configure_cert(tls.wrong_name_context)
    authority.cert_pem.write_to_path(tls.ca_file)
    certificate.cert_chain_pems[0].write_to_path(tls.cert_file)
    certificate.private_key_pem.write_to_path(tls.key_file)
    return tls


def send_sequentially(channel, *handoff_keys):
    """Send one mail for each handoff key on one event loop, so that they can share a connection."""
    return run_sequentially(channel, *(channel.send(make_test_message(handoff_key=key)) for key in handoff_keys))


def make_large_attachments(megabytes):
    return (Attachment(filename="large.bin", content=bytes(range(256)) * 4096 * megabytes),)


def test_accepted_mail_has_the_queue_id_and_the_handoff_key_in_message_id(server):
    outcome = send_test_message(server.channel, handoff_key=f"{HANDOFF_KEY}-2")
    assert (outcome.kind, outcome.provider_id) == ("accepted", "Q1")
    assert server.mails[0]["Message-ID"] == f"<{HANDOFF_KEY}-2@example.test>"
    assert (server.envelopes[0].mail_from, server.envelopes[0].rcpt_tos) == ("shop@example.test", ["ana@example.test"])


def test_message_id_and_envelope_id_include_the_bounce_tag():
    with SmtpStub(extensions=["DSN"]) as server:
        send_test_message(server.channel, bounce_tag="5" * 20)
    assert server.mails[0]["Message-ID"] == f"<{HANDOFF_KEY}.{'5' * 20}@example.test>"
    assert server.connections[0].mail_commands[0].endswith(f" ENVID={HANDOFF_KEY}.{'5' * 20}")


def test_envelope_id_is_the_handoff_key_when_the_server_supports_dsn():
    with SmtpStub(extensions=["DSN"], return_path="bounces@example.test") as server:
        send_test_message(server.channel)
    assert server.connections[0].mail_commands[0].endswith(f" RET=HDRS ENVID={HANDOFF_KEY}")
    assert server.envelopes[0].mail_from == "bounces@example.test"


@pytest.mark.parametrize(
    ("command", "reply", "kind", "blocks_address"),
    [
        ("MAIL", "451 4.3.0 Try later", "transient", None),
        ("MAIL", "550 5.1.1 Who are you", "channel-fault", None),
        ("MAIL", "530 5.7.0 Authentication required", "channel-fault", None),
        ("MAIL", "552 5.3.4 Too big", "content-rejected", None),
        ("RCPT", "421 4.3.2 Shutting down", "transient", None),
        ("RCPT", "452 4.2.2 Mailbox full", "transient", None),
        ("RCPT", "552 Too many recipients", "transient", None),
        ("RCPT", "550 5.1.1 <spam-sender@example.test>: User unknown", "invalid-address", True),
        ("RCPT", "550-5.1.10 Null MX\r\n550 5.1.10 for this domain", "invalid-address", True),
        ("RCPT", "550 5.2.1 This account is disabled", "invalid-address", True),
        ("RCPT", "552 5.2.2 Mailbox full", "mailbox-full", None),
        ("RCPT", "550 5.1.1 User is over quota", "mailbox-full", None),
        ("RCPT", "550 No", "invalid-address", False),
        ("RCPT", "550 5.1.1.20 says no", "invalid-address", False),
        ("RCPT", "550 5.1.1 Listed at https://dnsbl.example.test/q", "channel-fault", None),
        ("RCPT", "550 5.2.1 The user is receiving mail at a rate that is too high", "rate-limited", None),
        ("RCPT", "554 5.7.1 Client host rejected", "channel-fault", None),
        ("RCPT", "554 5.7.1 <ana@example.test>: Relay access denied", "channel-fault", None),
        ("RCPT", "550 5.1.1 <shop@example.test>: Sender address rejected: User unknown", "channel-fault", None),
        ("RCPT", "553 5.1.8 Domain does not exist", "channel-fault", None),
        ("RCPT", "nonsense", "transient", None),
        ("DATA", "451 4.3.0 No room", "transient", None),
        ("DATA", "250 Out of step", "transient", None),
        ("DOT", "451 4.7.1 Greylisted", "transient", None),
        ("DOT", "554 Transaction failed", "content-rejected", None),
        ("DOT", "550 5.6.0 Malformed", "content-rejected", None),
        ("DOT", "550 5.7.1 Looks like spam", "policy", None),
        ("DOT", "550 5.7.26 DMARC failed", "channel-fault", None),
        ("DOT", "nonsense", "uncertain", None),
    ],
)
def test_error_reply_is_classified_by_stage_and_code_and_does_not_affect_the_next_mail(
    server, command, reply, kind, blocks_address
):
    server.script(command, reply)
    rejected, following = send_sequentially(server.channel, HANDOFF_KEY, HANDOFF_KEY)
    assert (rejected.kind, following.kind, server.accepted_keys) == (kind, "accepted", [HANDOFF_KEY])
    assert blocks_address is None or rejected.blocks_address is blocks_address
    assert "@" not in rejected.code


@pytest.mark.parametrize("fault", [DROP, HANG])
@pytest.mark.parametrize("command", ["MAIL", "RCPT", "DATA"])
def test_missing_reply_before_the_final_dot_is_transient(command, fault):
    with SmtpStub(timeout="200ms") as server:
        server.script(command, fault)
        assert (send_test_message(server.channel).kind, server.accepted_keys) == ("transient", [])


@pytest.mark.parametrize(("fault", "code"), [(DROP, "connection-lost"), (HANG, "timeout")])
def test_missing_reply_to_the_final_dot_is_uncertain_and_not_retried(fault, code):
    with SmtpStub(timeout="2s" if fault == HANG else "30s") as server:
        server.script("DOT", None, fault)
        _, outcome = send_sequentially(server.channel, HANDOFF_KEY, "b")
    assert (outcome.kind, outcome.code, server.accepted_keys) == ("uncertain", code, [HANDOFF_KEY, "b"])


@pytest.mark.parametrize("runner", [asyncio.run, uvloop.run])
def test_large_mail_is_uncertain_only_after_it_is_fully_written(server, runner):
    async def send_large_mails():
        server.script("DATA", "354 Go on, and be cut off")
        server.script("DOT", DROP)
        messages = [make_test_message(attachments=make_large_attachments(megabytes)) for megabytes in (20, 1, 1)]
        outcomes = [await server.channel.send(message) for message in messages]
        await server.channel.close()
        return [outcome.kind for outcome in outcomes]

    assert runner(send_large_mails()) == ["transient", "uncertain", "accepted"]
    assert next(server.mails[1].iter_attachments()).get_content() == make_large_attachments(1)[0].content


@pytest.mark.parametrize("fault", [DROP, HANG])
def test_failure_at_quit_does_not_change_the_outcome(server, fault):
    server.script("QUIT", fault)
    assert send_test_message(server.channel).kind == "accepted"


def test_connection_is_reused_after_a_rejected_recipient(server):
    server.script("RCPT", None, "550 5.1.1 Unknown")
    outcomes = send_sequentially(server.channel, *[HANDOFF_KEY] * 4)
    assert [outcome.kind for outcome in outcomes] == ["accepted", "invalid-address", "accepted", "accepted"]
    assert len(server.connections) == 1


@pytest.mark.parametrize("fault", [DROP, "421 4.7.0 Too many messages on this connection"])
def test_idle_connection_closed_by_the_server_is_replaced_within_the_attempt(server, fault):
    server.script("MAIL", None, fault)
    outcomes = send_sequentially(server.channel, HANDOFF_KEY, "b")
    assert ([outcome.kind for outcome in outcomes], server.accepted_keys) == (["accepted"] * 2, [HANDOFF_KEY, "b"])


def test_error_reply_on_a_reused_connection_is_not_retried(server):
    server.script("MAIL", None, "451 4.3.0 Try later")
    outcomes = send_sequentially(server.channel, HANDOFF_KEY, HANDOFF_KEY)
    assert ([outcome.kind for outcome in outcomes], len(server.connections)) == (["accepted", "transient"], 1)


def test_hung_send_blocks_no_other_and_its_connection_is_not_reused(server):
    async def send_with_one_hung():
        server.script("DOT", *[None] * 6, HANG)
        messages = [make_test_message(handoff_key=f"k{index}") for index in range(20)]
        sends = {asyncio.ensure_future(server.channel.send(message)) for message in messages}
        while len(sends) > 1:
            done, sends = await asyncio.wait(sends, return_when=asyncio.FIRST_COMPLETED)
            assert {task.result().kind for task in done} == {"accepted"}
        sends.pop().cancel()
        return await server.channel.send(make_test_message())

    assert run_sequentially(server.channel, send_with_one_hung())[0].kind == "accepted"
    assert len(server.accepted_keys) == len(set(server.accepted_keys)) == 21


def test_refused_connection_is_transient():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        outcome = send_test_message(Smtp(host="127.0.0.1", port=bound.getsockname()[1], sender="shop@example.test"))
    assert (outcome.kind, outcome.code) == ("transient", "connect-failed")


def test_host_name_resolves_while_the_default_executor_is_busy(server, monkeypatch):
    async def send_beside_blocked_executor():
        loop, release = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(max_workers=1))
        blocked_call = loop.run_in_executor(None, release.wait)
        try:
            return await channel.send(make_test_message())
        finally:
            release.set()
            await blocked_call

    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        addresses = [refusing.getsockname(), ("127.0.0.1", server.port)]
        records = [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", address) for address in addresses]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments: records)
        channel = build_channel_with(server, host="mail.example.test")
        assert run_sequentially(channel, send_beside_blocked_executor())[0].kind == "accepted"


def test_mail_over_the_server_size_limit_is_rejected_before_upload():
    with SmtpStub(server={"data_size_limit": 1000}) as server:
        outcome = send_test_message(server.channel, body="x" * 2000)
    assert (outcome.kind, outcome.code, server.connections[0].mail_commands) == ("content-rejected", "too-large", [])


@pytest.mark.parametrize("smtputf8", [True, False])
def test_only_a_non_ascii_local_part_requires_smtputf8(smtputf8):
    with SmtpStub(server={"enable_SMTPUTF8": smtputf8}) as server:
        addresses = ("a@bücher.test", "Zoë <zoe@example.test>", "zoë@example.test")
        domain, name, local = (send_test_message(server.channel, to=to) for to in addresses)
    assert (domain.kind, server.envelopes[0].rcpt_tos) == ("accepted", ["a@xn--bcher-kva.test"])
    assert (name.kind, server.mails[1]["To"].addresses[0].display_name) == ("accepted", "Zoë")
    if smtputf8:
        assert (local.kind, server.envelopes[2].rcpt_tos) == ("accepted", ["zoë@example.test"])
    else:
        assert (local.kind, local.code, local.blocks_address) == ("invalid-address", "smtputf8-unsupported", False)


def make_tls_server(mode, context, **settings):
    if mode == "implicit":
        options = {"auth_required": True, "auth_require_tls": False}
        return SmtpStub(server=options, implicit_tls=context, tls=mode, **settings)
    options = {"tls_context": context, "require_starttls": True, "auth_required": True}
    return SmtpStub(server=options, tls=mode, **settings)


@pytest.mark.parametrize("mode", ["starttls", "implicit"])
def test_authentication_over_tls_succeeds_and_a_wrong_password_is_a_channel_fault(tls, mode):
    with make_tls_server(mode, tls.context, ca_file=tls.ca_file, **CREDENTIALS) as server:
        assert send_test_message(server.channel, attachments=make_large_attachments(1)).kind == "accepted"
        outcome = send_test_message(build_channel_with(server, password="wrong"))
    assert (outcome.kind, outcome.code, server.accepted_keys) == ("channel-fault", "smtp-5.7.8", [HANDOFF_KEY])


@pytest.mark.parametrize("mode", ["starttls", "implicit"])
@pytest.mark.parametrize("defect", ["unknown authority", "another name"])
def test_invalid_certificate_is_a_channel_fault(tls, mode, defect):
    context, ca_file = (tls.wrong_name_context, tls.ca_file) if defect == "another name" else (tls.context, None)
    with make_tls_server(mode, context, ca_file=ca_file, **CREDENTIALS) as server:
        outcome = send_test_message(server.channel)
    assert (outcome.kind, outcome.code, server.accepted_keys) == ("channel-fault", "tls-certificate", [])


@pytest.mark.parametrize("mode", [None, "implicit"])
def test_server_without_tls_is_a_channel_fault_unless_tls_is_none(mode):
    with SmtpStub(tls=mode, server={"auth_require_tls": False}, **CREDENTIALS) as server:
        outcome = send_test_message(server.channel)
    assert (outcome.kind, outcome.code, server.accepted_keys) == ("channel-fault", "tls-unavailable", [])


def test_mailpit_parses_every_field_as_sent(tls):
    files = ["--smtp-tls-cert", tls.cert_file, "--smtp-tls-key", tls.key_file]
    settings = {"tls": "starttls", "ca_file": tls.ca_file, "sender": '"Café, Ltd" <shop@example.test>', **CREDENTIALS}
    subject, name = "Grüße 🎉 " * 12 + "=?utf-8?q?x?=", "Rechnung für März, eine recht lange Datei.pdf"
    with Mailpit(*files, "--smtp-require-starttls", "--smtp-auth-accept-any", "--enable-chaos", **settings) as mailpit:
        outcome = send_test_message(
            mailpit.channel,
            to="山田 太郎 <taro@example.test>",
            subject=subject,
            body="Hallo\n.\n..Zoë\n",
            html="<p>Zoë</p>",
            attachments=(Attachment(filename=name, content=bytes(range(256))),),
            unsubscribe_url="https://ledger.example.test/unsubscribe/abc",
        )
        assert outcome.kind == "accepted"
        mail = mailpit.request_json(f"message/{outcome.provider_id}")
        attached = mailpit.request_bytes(f"message/{outcome.provider_id}/part/{mail['Attachments'][0]['PartID']}")
        mailpit.request_json("chaos", put_json={"Recipient": {"ErrorCode": 451, "Probability": 100}})
        assert (send_test_message(mailpit.channel).kind, mailpit.accepted_keys) == ("transient", [HANDOFF_KEY])
    assert (mail["From"]["Name"], mail["To"][0]["Name"], mail["Subject"]) == ("Café, Ltd", "山田 太郎", subject)
    assert (mail["Text"], mail["HTML"]) == ("Hallo\r\n.\r\n..Zoë\r\n", "<p>Zoë</p>")
    assert (mail["Attachments"][0]["FileName"], attached) == (name, bytes(range(256)))
    assert mail["ListUnsubscribe"]["Links"] == ["https://ledger.example.test/unsubscribe/abc"]
    assert mail["ListUnsubscribe"]["HeaderPost"] == "List-Unsubscribe=One-Click"
    assert mail["ListUnsubscribe"]["Errors"] == ""
