"""Attachment content that is given as text: base64 is decoded, and anything else is rejected."""

import base64
import json
from random import Random

import pytest

from sendbook import Attachment, InvalidInput
from tests.support.internals import get_store
from tests.support.mails import make_mail

WORDS = "\n".join(["Anna", "Bert", "Cleo", "Dave"] * 10)


@pytest.mark.parametrize("filename", ["a.txt", "a.pdf", "notes"])
@pytest.mark.parametrize("text", ["paid", "Paid", "ZERO", "12345678", "not paid yet", "key=", WORDS, "Zoë"])
def test_plain_text_is_rejected_with_remedy(ledger, filename, text):
    with pytest.raises(InvalidInput, match=r"attachments.0.content: .* content.encode\(\)"):
        ledger.send(make_mail("a", attachments=[{"filename": filename, "content": text}]))


@pytest.mark.parametrize("filename", ["license.txt", "license.pdf"])
@pytest.mark.parametrize("text", ["aB3dE5gH7jK9mN1p", "YWJj", "McDonald", "0f" * 64, ("0f" * 32 + "\n") * 4])
def test_token_is_rejected_whatever_its_filename(filename, text):
    with pytest.raises(ValueError, match="could be plain text or base64"):
        Attachment(filename=filename, content=text)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("a.txt", b""),
        ("a.txt", b"paid"),
        ("a.csv", "name\nZoë\n".encode()),
        *(("a.png", Random(1).randbytes(size)) for size in (43, 44, 97, 98, 99)),
        ("a.txt", Random(1).randbytes(300)),
    ],
)
def test_base64_is_decoded(filename, content, encode):
    assert Attachment(filename=filename, content=encode(content).decode()).content == content


def test_text_in_json_is_always_base64(ledger, provider):
    attachment = {"filename": "a.txt", "content": "paid"}
    row = json.dumps(make_mail("a", attachments=[attachment]))
    get_store(ledger).database.execute_write("INSERT INTO sendbook_inbox (notification) VALUES ($1)", row)
    ledger.work(drain=True)
    assert provider.messages[0].attachments == (Attachment.model_validate_json(json.dumps(attachment)),)
    assert provider.messages[0].attachments[0].content == base64.b64decode("paid")
