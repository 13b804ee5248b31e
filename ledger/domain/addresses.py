"""Normalizes email addresses, phone numbers and URLs, so that equivalent forms compare equal."""

import re
import unicodedata
from typing import Literal
from urllib.parse import urlsplit

from pydantic_core import from_json

# The kind of address that a channel sends to. A bounce or a complaint concerns every channel of its medium.
Medium = Literal["email", "sms", "push"]

_PHONE_NUMBER = re.compile(r"(?:tel:)?\(?(?:\+|00)([0-9 ()./-]{6,30})")
# The standard library's parser exceeds the recursion limit on a long run of brackets.
_IN_ANGLE_BRACKETS = re.compile(r"<([^<>@]*@[^<>]*)>")
_DEFAULT_PORTS = frozendict(http=80, https=443)


def normalize_address(address: str) -> str:
    """Return the form in which `address` is compared.

    Device tokens and user names may be case-sensitive, so they are only stripped, as is any malformed address.
    """
    address = address.strip()
    try:
        if address.startswith("{"):
            # A Web Push subscription is identified by its endpoint.
            address = str(from_json(address)["endpoint"])
        if "://" in address:
            return _normalize_url(address)
        if "@" in address:
            return _normalize_email(address)
    except ValueError, KeyError, OverflowError:
        # The Punycode codec raises OverflowError if a label encodes an offset that does not fit in a C ssize_t.
        return address
    if phone := _PHONE_NUMBER.fullmatch(address):
        return "+" + re.sub(r"\(0\)|\D", "", phone[1])
    return address


def _normalize_email(address: str) -> str:
    if "<" in address and (bracketed := _IN_ANGLE_BRACKETS.findall(address)):
        address = bracketed[-1].strip()
    mailbox, _, domain = address.lower().removeprefix("mailto:").rstrip(".").rpartition("@")
    if "xn--" in domain:
        domain = ".".join(map(_decode_idna_label, domain.split(".")))
    return unicodedata.normalize("NFC", f"{mailbox}@{domain}")


def _decode_idna_label(label: str) -> str:
    return label.removeprefix("xn--").encode().decode("punycode") if label.startswith("xn--") else label


def _normalize_url(address: str) -> str:
    url = urlsplit(address)
    port = "" if url.port in (None, _DEFAULT_PORTS.get(url.scheme)) else f":{url.port}"
    host = f"[{url.hostname}]" if ":" in (url.hostname or "") else url.hostname or ""
    return f"{url.scheme}://{host}{port}{url.path or '/'}{'?' if url.query else ''}{url.query}"
