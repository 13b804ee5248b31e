import io
import json
import mailbox
from base64 import encodebytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sendbook.channels.bounces import read_bounces
from sendbook.ledger.domain.errors import InvalidInput
from tests.channels.stubs.provider import HANDOFF_KEY

RETURNED_HEADERS = f"To: Ana <ana@example.test>\nMessage-ID:\n <{HANDOFF_KEY}@example.test>\n"


def make_report(report_fields, kind="delivery-status", returned=RETURNED_HEADERS, part_headers=""):
    return (
        "From: MAILER-DAEMON@example.test\nDate: Sat, 2 Jan 2027 09:00:00 +0000\nMessage-ID: <r1@example.test>\n"
        f'Content-Type: multipart/report; report-type={kind}; boundary="b"\n\n'
        "--b\nContent-Type: text/plain\n\nSorry.\n\nFrom now on, check the address.\n"
        f"--b\nContent-Type: message/{kind}\n{part_headers}\n{report_fields}\n"
        f"--b\nContent-Type: text/rfc822-headers\n\n{returned}\n--b--\n"
    ).encode()


def make_recipient_fields(status="5.1.1", diagnostic="User unknown", action="failed", to="ana@example.test"):
    return f"\nFinal-Recipient: rfc822; {to}\nAction: {action}\nStatus: {status}\nDiagnostic-Code: smtp; {diagnostic}\n"


def make_dsn(*args, **kwargs):
    return make_report("Reporting-MTA: dns; mail.example.test\n" + make_recipient_fields(*args, **kwargs))


def read_reports(mail):
    return list(read_bounces(io.BytesIO(mail)))


def test_dsn_becomes_a_receipt_for_the_returned_message():
    (report,) = read_reports(make_dsn())
    receipt = report.receipt
    assert (report.file, report.status_code, report.suppresses, report.unread) == ("-", "5.1.1", True, None)
    assert (receipt.kind, receipt.cause) == ("bounced", "invalid-address")
    assert (receipt.id, receipt.to) == (HANDOFF_KEY, "ana@example.test")
    assert receipt.occurred_at.isoformat() == "2027-01-02T09:00:00+00:00"


def test_tag_is_separated_from_the_handoff_key():
    (report,) = read_reports(make_dsn().replace(HANDOFF_KEY.encode(), f"{HANDOFF_KEY}-2.{'ab' * 10}".encode()))
    assert (report.receipt.id, report.receipt.bounce_tag) == (f"{HANDOFF_KEY}-2", "ab" * 10)


def test_envelope_id_identifies_a_bounce_without_returned_headers():
    (report,) = read_reports(
        make_report(f"Original-Envelope-Id: {HANDOFF_KEY}-2\n{make_recipient_fields()}", returned="")
    )
    assert report.receipt.id == f"{HANDOFF_KEY}-2"


@pytest.mark.parametrize(
    ("mail", "status", "kind", "cause"),
    [
        (make_dsn("5.0.0", "550 5.1.1 No such user"), "5.1.1", "bounced", "invalid-address"),
        (make_dsn("5.2.2", "552 Mailbox full"), "5.2.2", "bounced", "mailbox-full"),
        (make_dsn("5.1.1", "550 Over quota"), "5.1.1", "bounced", "mailbox-full"),
        (make_dsn("5.1.1", "550 Rejected as spam"), "5.1.1", "bounced", "policy"),
        (make_dsn("5.7.1", "550 Refused"), "5.7.1", "bounced", "policy"),
        (make_dsn("5.3.4", "552 Too big"), "5.3.4", "bounced", "content-rejected"),
        (make_dsn("5.0.0", "550 Host 10.5.1.1 said no"), "5.0.0", "bounced", "undeliverable"),
        (make_dsn("4.4.7", "Gave up", "FAILED"), "4.4.7", "bounced", "expired"),
        (make_dsn("4.1.1", "450 User unknown"), "4.1.1", "bounced", "undeliverable"),
        (make_dsn("5.1.1", "Still trying", "delayed"), "5.1.1", "delayed", None),
        (make_dsn("2.0.0", "250 Ok", "delivered"), "2.0.0", "delivered", None),
        (make_dsn(to="forwarded-to@example.test"), "5.1.1", "bounced", "undeliverable"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_only_an_invalid_address_is_suppressed(mail, status, kind, cause):
    (report,) = read_reports(mail)
    assert (report.status_code, report.receipt.kind, report.receipt.cause) == (status, kind, cause)
    assert report.suppresses is (cause == "invalid-address")


def test_relayed_action_produces_no_receipt():
    (report,) = read_reports(make_dsn("2.0.0", "250 Ok", "relayed"))
    assert (report.action, report.receipt, report.unread) == ("relayed", None, None)


def test_unknown_action_does_not_affect_other_recipients():
    blocks = [
        make_recipient_fields(),
        make_recipient_fields(action="mislaid"),
        make_recipient_fields("5.2.2", to="bo@example.test"),
    ]
    reports = read_reports(make_report("".join(blocks)))
    results = [(bool(report.receipt), bool(report.unread)) for report in reports]
    assert results == [(True, False), (False, True), (True, False)]
    assert reports[0].receipt.event_id != reports[2].receipt.event_id


@pytest.mark.parametrize(("feedback", "is_complaint"), [("abuse", True), ("not-spam", False), ("auth-failure", False)])
def test_only_complaint_feedback_types_suppress(feedback, is_complaint):
    (report,) = read_reports(make_report(f"Feedback-Type: {feedback}\nVersion: 1\n", "feedback-report"))
    assert (report.suppresses, report.recipient, report.unread) == (is_complaint, "ana@example.test", None)
    assert not is_complaint or (report.receipt.kind, report.receipt.id) == ("complained", HANDOFF_KEY)


@pytest.mark.parametrize(
    "mail",
    [
        b"",
        bytes(range(256)),
        b"Subject: failure notice\n\n<ana@example.test>: 550 5.1.1 User unknown\n",
        b"Subject: Fwd: is this real?\nContent-Type: message/rfc822\n\n" + make_dsn(),
        b"".join(b"Content-Type: multipart/mixed; boundary=%d\n\n--%d\n" % (index, index) for index in range(5000)),
        b'Content-Type: multipart/report; a="' + b";" * 1_000_000,
        make_report("Reporting-MTA: dns; mail.example.test\n"),
    ],
    ids=["empty", "binary", "prose", "enclosed", "deep", "long header", "no recipient"],
)
def test_non_report_mail_is_unread(mail):
    (report,) = read_reports(mail)
    assert report.unread and (report.receipt, report.status_code, report.suppresses) == (None, None, False)


@pytest.mark.parametrize(
    "saved_mail",
    [
        make_dsn().replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + make_dsn(),
        b"\nReceived: by another.example.test\n" + make_dsn(),
        b"From MAILER-DAEMON Sat Jan  2 09:00:00 2027\n" + make_dsn(),
        make_dsn().replace(b'boundary="b"', b'boundary="rewritten"'),
        make_report(
            encodebytes(f"Reporting-MTA: dns; mail.example.test\n{make_recipient_fields()}".encode()).decode(),
            "global-delivery-status",
            part_headers="Content-Transfer-Encoding: base64\n",
        ),
    ],
    ids=["crlf", "bom", "moved", "mbox", "wrong boundary", "base64"],
)
def test_event_id_is_independent_of_the_storage_format(saved_mail):
    assert read_reports(saved_mail) == read_reports(make_dsn())


def test_directories_maildirs_and_mbox_files_are_read_without_modification(tmp_path):
    maildir, mbox = mailbox.Maildir(tmp_path / "a"), mailbox.mbox(tmp_path / "b.mbox")
    maildir.add(make_dsn("5.1.1"))
    (tmp_path / "a" / "tmp" / "half-written").write_bytes(make_dsn("5.9.9"))
    mbox.add(make_dsn("5.1.2"))
    mbox.add(make_dsn("5.1.3"))
    mbox.close()
    (tmp_path / "c.eml").write_bytes(make_dsn("5.1.6") + b"A large returned message.\n" * 200_000)
    (tmp_path / ".hidden").write_bytes(make_dsn("5.9.9"))
    before = sorted(tmp_path.rglob("*"))
    results = [(report.mail, report.status_code) for report in read_bounces([tmp_path])]
    assert results == [(1, "5.1.1"), (1, "5.1.2"), (2, "5.1.3"), (1, "5.1.6")]
    assert sorted(tmp_path.rglob("*")) == before


def test_missing_path_is_rejected_before_reading(tmp_path):
    with pytest.raises(InvalidInput, match="no file or directory"):
        read_bounces([tmp_path, tmp_path / "missing"])


@given(st.integers(0, len(make_dsn())), st.integers(0, 40), st.binary(max_size=20))
def test_corrupted_mail_still_produces_a_report(offset, deleted_count, inserted):
    assert read_reports(make_dsn()[:offset] + inserted + make_dsn()[offset + deleted_count :])


@pytest.fixture(scope="module")
def sisimai_results(shared_data):
    """Pairs of the Sisimai team's expected result and Sendbook's reports, one for each mail."""
    directory = shared_data / "bounces"
    expectations = map(json.loads, (directory / "expected.jsonl").read_text().splitlines())
    return [(expected, list(read_bounces(directory / expected["file"]))) for expected in expectations]


def test_at_least_95_percent_of_real_dsns_have_the_expected_codes(sisimai_results):
    matches = [
        [report.status_code for report in reports] == [recipient["status"] for recipient in expected["recipients"]]
        for expected, reports in sisimai_results
        if expected["dsn"]
    ]
    assert sum(matches) / len(matches) >= 0.95


def test_real_mail_suppresses_only_unknown_or_disabled_addresses(sisimai_results):
    # Sisimai says "filtered" for a "user unknown" that comes after the message's content.
    permanent_reasons = {"userunknown", "hostunknown", "hasmoved", "notaccept", "suspend", "filtered", "feedback"}
    suppressed = {
        recipient["reason"]
        for expected, reports in sisimai_results
        for recipient, report in zip(expected["recipients"], reports, strict=False)
        if report.suppresses
    }
    assert "userunknown" in suppressed and suppressed <= permanent_reasons


def test_real_mail_in_neither_format_is_unread(sisimai_results):
    other_formats = [
        reports
        for expected, reports in sisimai_results
        if not expected["dsn"] and not expected["file"].startswith("arf")
    ]
    assert other_formats and all(report.unread for reports in other_formats for report in reports)
