"""Signed notes (c2sp.org/signed-note), and the checkpoints that they contain (c2sp.org/tlog-checkpoint)."""

import re
from dataclasses import dataclass
from typing import Self

from sendbook.ledger.domain.errors import InvalidInput, quote_value
from sendbook.ledger.proofs.keys import KEY_ID_BYTES, SignerKey, VerifierKey, from_base64, is_key_name, to_base64
from sendbook.ledger.proofs.merkle import HASH_BYTES

MAX_NOTE_BYTES = 1024 * 1024
MAX_SIGNATURES = 100
_SIGNATURE_MARK = "\N{EM DASH}"
_FORBIDDEN_CHARS = re.compile(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]")
_TREE_SIZE = re.compile(r"0|[1-9][0-9]{0,19}")


def sign_note(text: str, key: SignerKey) -> str:
    if not text.endswith("\n") or _FORBIDDEN_CHARS.search(text):
        raise InvalidInput("a note's text must end in a newline, and hold no other control character.")
    signature = to_base64(key.verifier.id + key.sign_message(text.encode()))
    return f"{text}\n{_SIGNATURE_MARK} {key.name} {signature}\n"


def open_note(note: str, key: VerifierKey) -> str:
    """Return the note's text, or raise InvalidInput unless `key` signed it. Other keys' signatures are ignored."""
    text, signatures = _split_note(note)
    key_signatures = [raw[KEY_ID_BYTES:] for name, raw in signatures if name == key.name and raw.startswith(key.id)]
    if not key_signatures:
        name, raw = signatures[0]
        signer = f"{quote_value(name)} (ID {raw[:KEY_ID_BYTES].hex()})"
        raise InvalidInput(
            f"the note is signed by {signer}, not by the key {quote_value(key.name)} (ID {key.id.hex()})."
        )
    if not all(key.verify_signature(text.encode(), signature) for signature in key_signatures):
        raise InvalidInput("the note's signature doesn't match: its text or signature was changed after signing.")
    return text


def has_signature_from(note: str, key: VerifierKey) -> bool:
    """Return True if the note has a signature line for `key`. The signature is not verified."""
    return any(name == key.name and raw.startswith(key.id) for name, raw in _split_note(note)[1])


def _split_note(note: str) -> tuple[str, list[tuple[str, bytes]]]:
    """Return the note's text, and the key name and bytes of each signature."""
    if len(note) > MAX_NOTE_BYTES:
        raise InvalidInput("the note is over the limit of 1 MiB.")
    if _FORBIDDEN_CHARS.search(note):
        cause = "Windows line ends (CRLF), and was signed with LF" if "\r\n" in note else "a control character"
        raise InvalidInput(f"the note is damaged: it has {cause}.")
    text, blank_line, signature_block = note.rpartition("\n\n")
    if not blank_line or not signature_block.endswith("\n"):
        raise InvalidInput("the note is damaged: it must end with an empty line, a signature line and one newline.")
    lines = signature_block[:-1].split("\n")
    if len(lines) > MAX_SIGNATURES:
        raise InvalidInput(f"the note has more signatures than the limit of {MAX_SIGNATURES}.")
    return text + "\n", [_split_signature(line) for line in lines]


def _split_signature(line: str) -> tuple[str, bytes]:
    match line.split(" "):
        case [mark, name, encoded] if mark == _SIGNATURE_MARK and is_key_name(name):
            if (raw := from_base64(encoded)) and len(raw) > KEY_ID_BYTES:
                return name, raw
    raise InvalidInput("the note is damaged: a signature line must be an em dash, the key's name and base64.")


@dataclass(frozen=True)
class Checkpoint:
    """The Merkle `root` of the first `size` events of the log named `origin`."""

    origin: str
    size: int
    root: bytes

    def __post_init__(self) -> None:
        if not self.origin or "\n" in self.origin:
            raise InvalidInput("a checkpoint's origin must be one line that names the log.")
        if not 0 <= self.size < 2**64:
            raise InvalidInput("a checkpoint's size must be a whole number below 2**64.")
        if len(self.root) != HASH_BYTES:
            raise InvalidInput(f"a checkpoint's root must be {HASH_BYTES} bytes, written in base64.")

    def to_signed_note(self, key: SignerKey) -> str:
        return sign_note(f"{self.origin}\n{self.size}\n{to_base64(self.root)}\n", key)

    @classmethod
    def parse_verified(cls, note: str, key: VerifierKey) -> Self:
        """Verify the signature and parse the note. The caller must check that `origin` is the expected log."""
        return cls._parse_text(open_note(note, key))

    @classmethod
    def parse_unverified(cls, note: str) -> Self:
        """Parse the note without verifying a signature."""
        return cls._parse_text(_split_note(note)[0])

    @classmethod
    def _parse_text(cls, text: str) -> Self:
        lines = text[:-1].split("\n")  # Extension lines may follow the first three.
        if len(lines) < 3 or not all(lines) or not _TREE_SIZE.fullmatch(lines[1]):
            raise InvalidInput("the note is signed, but is no checkpoint: its lines must be origin, size and root.")
        return cls(lines[0], int(lines[1]), from_base64(lines[2]) or b"")
