import asyncio
import email
import email.policy

import pytest
from email_validator import EmailNotValidError, validate_email
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import ValidationError

from sendbook.channels.email.addresses import parse_mailbox
from sendbook.channels.email.mime import build_mail
from sendbook.channels.email.smtp import Smtp
from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.domain.notification import Attachment, Notification
from tests.channels.stubs.provider import HANDOFF_KEY, make_test_message, send_test_message
from tests.channels.stubs.smtp import SmtpStub

NOTIFICATION = Notification(key="k", channel="out", subject="Hello")
ONE_LINE = st.text(st.characters(exclude_categories=["Cc", "Cs", "Zl", "Zp"]), min_size=1, max_size=300)


def make_channel(**settings):
    return Smtp(**{"host": "127.0.0.1", "sender": "shop@example.test", **settings})


def build_and_parse(channel=None, **fields):
    message = make_test_message(**fields)
    raw = asyncio.run(build_mail(channel or make_channel(), message, parse_mailbox(message.to)))
    lines = raw.split(b"\r\n")
    assert raw.isascii() and lines[-1] == b""
    assert all(len(line) <= 998 and not set(line) & {0, 10, 13} for line in lines)
    mail = email.message_from_bytes(raw, policy=email.policy.default)
    assert not any(part.defects for part in mail.walk())
    return mail


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("ana@example.com", "ana@example.com"),
        ("Ana.B+tag@Example.TEST", "Ana.B+tag@example.test"),
        ("a@xn--bcher-kva.test", "a@bücher.test"),
        ("zoë@example.test", "zoë@example.test"),
        ("<ana@example.test>", "ana@example.test"),
        ("Zoë B <zoe@example.test>", '"Zoë B" <zoe@example.test>'),
        (r'"B, \"Ana\"" <ana@example.test>', r'"B, \"Ana\"" <ana@example.test>'),
    ],
)
def test_address_is_normalized(address, expected):
    assert make_channel().check(address, NOTIFICATION) == make_channel().check(expected, NOTIFICATION) == expected


@pytest.mark.parametrize(
    "to",
    [
        None,
        "ana",
        "ana@",
        "ana@example",
        "a..b@example.test",
        "a@example.test, b@example.test",
        "a@example.test\r\nBcc: b@example.test",
        "Ana\n <a@example.test>",
        "a@example.test> NOTIFY=NEVER",
        "a" * 4000 + "@example.test",
    ],
)
def test_invalid_address_is_rejected_at_intake_and_not_sent(to):
    with pytest.raises(InvalidInput, match=r"^to: [^\n]+$"):
        make_channel().check(to, NOTIFICATION)
    with SmtpStub() as server:
        assert send_test_message(server.channel, to=to).code == "bad-address"
    assert not server.connections


@given(st.text("ab1.+-_", max_size=6), st.text("ab1.-", max_size=6))
def test_simple_address_fast_path_agrees_with_the_validator(local, domain):
    text = f"{local}@{domain}.test"
    try:
        expected = validate_email(text, check_deliverability=False, test_environment=True).normalized
    except EmailNotValidError:
        with pytest.raises(InvalidInput):
            parse_mailbox(text)
    else:
        assert str(parse_mailbox(text)) == expected


def test_notification_with_only_data_is_rejected():
    with pytest.raises(InvalidInput, match="data is not sent"):
        make_channel().check("ana@example.test", Notification(key="k", channel="out", data={"a": 1}))


@pytest.mark.parametrize(
    "settings",
    [
        {"sender": "Shop\r\nBcc: x <shop@example.test>"},
        {"reply_to": "nobody"},
        {"headers": {"X-A": "b\r\nBcc: c@example.test"}},
        {"headers": {"X-A: b\r\nBcc": "c"}},
        {"headers": {"Message-ID": "<a@example.test>"}},
        {"unsubscribe_url": "https://example.test/everyone"},
        {"username": "shop"},
        {"host": "mail.example.test:587"},
        {"host": "mail..example.test"},
    ],
)
def test_invalid_setting_is_rejected(settings):
    with pytest.raises(ValidationError):
        make_channel(**settings)


@given(ONE_LINE)
@example("=?utf-8?b?eA==?=")
@example(" padded ")
@example("x" * 4096)
@example("a\r\nBcc: b@example.test")
def test_subject_round_trips(subject):
    mail = build_and_parse(subject=subject)
    assert (str(mail["Subject"]), mail["Bcc"]) == (subject, None)


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r"), min_size=1), st.booleans())
@example("x" * 5000 + " \n.\n--=_alternative\n\t", True)
@example("=" * 75 + "\n" + "a" * 75 + " \n" + "é" * 80, False)
def test_body_round_trips(body, with_html):
    mail = build_and_parse(body=body, html="<p>é</p>" if with_html else None)
    assert mail.get_body(["plain"]).get_content().replace("\r\n", "\n") == body
    assert not with_html or mail.get_body(["html"]).get_content() == "<p>é</p>"


@given(ONE_LINE.map(lambda name: f"a{name}.pdf"), st.binary())
@example('a"; b\\.pdf', b"")
@example("🎉" * 500 + ".pdf", b"\r\n.\r\n")
def test_attachment_round_trips(filename, content):
    (part,) = build_and_parse(attachments=(Attachment(filename=filename, content=content),)).iter_attachments()
    assert (part.get_filename(), part.get_content_type(), part.get_content()) == (filename, "application/pdf", content)


@pytest.mark.parametrize("filename", ["old.eml", "logs.tar.gz", "README"])
def test_attachment_without_a_safe_content_type_is_octet_stream(filename):
    (part,) = build_and_parse(attachments=(Attachment(filename=filename, content=b"a\nb"),)).iter_attachments()
    assert (part.get_content_type(), part.get_content()) == ("application/octet-stream", b"a\nb")


def test_display_name_containing_an_address_adds_no_recipient():
    (to,) = build_and_parse(to='"eve@example.test, Zoë" <zoe@example.test>')["To"].addresses
    assert (to.display_name, to.addr_spec) == ("eve@example.test, Zoë", "zoe@example.test")


@pytest.mark.parametrize(
    ("setting", "message_url", "expected_header", "one_click"),
    [
        (None, None, None, False),
        (None, "https://l.test/u/abc", "<https://l.test/u/abc>", True),
        (None, "http://l.test/u/a b>", "<http://l.test/u/a%20b%3E>", False),
        (
            "https://s.test/{id}?to={to}",
            "https://l.test/u",
            f"<https://s.test/{HANDOFF_KEY}?to=ana%40example.test>",
            True,
        ),
    ],
)
def test_one_click_unsubscribe_requires_an_https_url(setting, message_url, expected_header, one_click):
    mail = build_and_parse(make_channel(unsubscribe_url=setting), unsubscribe_url=message_url)
    assert mail["List-Unsubscribe"] == expected_header
    assert mail["List-Unsubscribe-Post"] == ("List-Unsubscribe=One-Click" if one_click else None)
