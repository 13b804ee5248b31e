from base64 import b64decode, b64encode
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sendbook.ledger.domain.errors import InvalidInput
from sendbook.ledger.proofs.keys import SignerKey, VerifierKey
from sendbook.ledger.proofs.notes import Checkpoint, open_note, sign_note

# Built from the specification, without the code under test. The seed's base64 contains "+", the field separator.
SEED = b"\xfb\xef\xbe\xef" * 8
PRIVATE = Ed25519PrivateKey.from_private_bytes(SEED)
PUBLIC = b"\x01" + PRIVATE.public_key().public_bytes_raw()
KEY_ID = sha256(b"example.com/log\n" + PUBLIC).digest()[:4]
SECRET = b64encode(b"\x01" + SEED).decode()
SIGNER = f"PRIVATE+KEY+example.com/log+{KEY_ID.hex()}+{SECRET}"
VERIFIER = f"example.com/log+{KEY_ID.hex()}+{b64encode(PUBLIC).decode()}"
TEXT = f"example.com/log\n42\n{b64encode(bytes(range(32))).decode()}\n"
NOTE = f"{TEXT}\n\u2014 example.com/log {b64encode(KEY_ID + PRIVATE.sign(TEXT.encode())).decode()}\n"
CHECKPOINT = Checkpoint("example.com/log", 42, bytes(range(32)))
KEY = VerifierKey.parse(VERIFIER)


def iter_corrupted_copies(text):
    for index in range(len(text)):
        yield text[:index]
        yield text[:index] + ("y" if text[index] == "x" else "x") + text[index + 1 :]


def test_keys_and_checkpoints_match_published_formats():
    signer = SignerKey.parse(SIGNER + "\r\n")
    assert "+" in SECRET
    assert (signer.serialize_private_key(), str(signer.verifier)) == (SIGNER, VERIFIER)
    assert CHECKPOINT.to_signed_note(signer) == NOTE
    assert Checkpoint.parse_verified(NOTE, KEY) == CHECKPOINT


def test_generated_key_round_trips_and_repr_omits_secret():
    key = SignerKey.generate_key("shop")
    parsed_key = SignerKey.parse(key.serialize_private_key())
    assert Checkpoint.parse_verified(CHECKPOINT.to_signed_note(parsed_key), key.verifier) == CHECKPOINT
    assert f"{key} {key!r}" == "SignerKey(name='shop') SignerKey(name='shop')"
    assert len(b64decode(key.serialize_private_key().split("+", 4)[4])) == 33


@pytest.mark.parametrize("name", ["", "two words", "a+b", "line\n", "no\u00a0break"])
def test_invalid_key_name_is_rejected(name):
    with pytest.raises(InvalidInput, match="can't name a key"):
        SignerKey.generate_key(name)


@pytest.mark.parametrize(
    ("text", "parse"),
    [
        (SIGNER, SignerKey.parse),
        (VERIFIER, VerifierKey.parse),
        (NOTE, lambda note: Checkpoint.parse_verified(note, KEY)),
    ],
    ids=["signing key", "public key", "checkpoint"],
)
def test_corruption_at_any_index_raises_one_line_error_without_secret(text, parse):
    for corrupted in iter_corrupted_copies(text):
        with pytest.raises(InvalidInput) as error:
            parse(corrupted)
        assert "\n" not in str(error.value) and SECRET[:8] not in str(error.value)


def test_swapped_public_and_private_keys_raise_specific_errors():
    with pytest.raises(InvalidInput, match="this is the private signing key"):
        VerifierKey.parse(SIGNER)
    with pytest.raises(InvalidInput, match="A public key can't sign"):
        SignerKey.parse(VERIFIER)


def test_witness_signature_is_ignored_and_does_not_replace_log_signature():
    witness_note = sign_note(TEXT, SignerKey.generate_key("example.com/log"))
    assert open_note(witness_note + NOTE.removeprefix(TEXT + "\n"), KEY) == TEXT
    with pytest.raises(InvalidInput, match="not by the key"):
        open_note(witness_note, KEY)


@pytest.mark.parametrize(
    ("note", "cause"),
    [
        (NOTE.replace("\n42\n", "\n41\n"), "changed after signing"),
        (NOTE.replace("\n", "\r\n"), "Windows line ends"),
        (NOTE.replace("\u2014", "-"), "em dash"),
        (NOTE + NOTE.removeprefix(TEXT + "\n") * 100, "limit of 100"),
        ("x" * 2**20 + NOTE, "limit of 1 MiB"),
        ("\ud800" + NOTE, "damaged"),
    ],
    ids=range(6),
)
def test_malformed_note_error_names_cause(note, cause):
    with pytest.raises(InvalidInput, match=cause):
        open_note(note, KEY)


@pytest.mark.parametrize(
    "text",
    ["hello\n", TEXT + "\n", TEXT[:-6] + "\n", *(TEXT.replace("42", size) for size in ["042", "-1", "4_2", "9" * 20])],
)
def test_signed_note_with_invalid_text_is_not_a_checkpoint(text):
    with pytest.raises(InvalidInput, match="checkpoint"):
        Checkpoint.parse_verified(sign_note(text, SignerKey.parse(SIGNER)), KEY)


def test_checkpoint_with_extension_lines_is_accepted():
    assert Checkpoint.parse_verified(sign_note(TEXT + "more\n", SignerKey.parse(SIGNER)), KEY) == CHECKPOINT
