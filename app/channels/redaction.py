"""Redact credentials from text before it is stored, logged or displayed."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from urllib.parse import quote, quote_plus, unquote

from pydantic import BaseModel, SecretBytes, SecretStr

from sendbook.channels.base import Channel

REDACTED = "[redacted]"
_MIN_SUBSTRING_CHARS = 8
_URL = re.compile(
    r"(?<=[A-Za-z0-9]:)(?P<slashes>//|\\/\\/)(?P<user>[^\s/]*@)?(?P<host>[^\s/\\?#\"<>]*)(?P<rest>[^\s\"<>]*)"
)
# A server or a library may echo part of a secret: a token without its scheme, or one component of a URL.
_SEPARATORS = re.compile(r"[\s/?&=:@#]+")


def redact_secrets(channel: Channel, text: str) -> str:
    """Return `text` without the channel's secrets in their common encodings, and with URLs cut to scheme and host.

    Call this before truncating `text`, because a truncated secret no longer matches.
    """
    if secrets := tuple(_iter_secrets(channel)):
        text = _compile_secrets_pattern(secrets).sub(REDACTED, text)
    return _URL.sub(_redact_url, text)


def _redact_url(url: re.Match[str]) -> str:
    return url["slashes"] + url["host"] + (f"/{REDACTED}" if url["rest"].strip("/") else url["rest"])


def _iter_secrets(value: object) -> Iterator[str]:
    if isinstance(value, SecretStr | SecretBytes):
        secret = value.get_secret_value()
        if text := (secret if isinstance(secret, str) else secret.decode(errors="replace")).strip():
            yield text
    elif isinstance(value, BaseModel):
        yield from _iter_secrets([getattr(value, name) for name in type(value).model_fields])
    elif isinstance(value, Mapping):
        yield from _iter_secrets(list(value.values()))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _iter_secrets(item)


def _split_secret(secret: str) -> set[str]:
    parts = {secret, secret.removeprefix("whsec_")}
    if url := _URL.search(secret):
        password = (url["user"] or "").removesuffix("@").partition(":")[2]
        parts |= {password, unquote(password)}
        secret = f"{url['user'] or ''} {url['rest']}"
    return (parts | {part for part in _SEPARATORS.split(secret) if len(part) >= _MIN_SUBSTRING_CHARS}) - {""}


def _iter_encodings(secret: str) -> Iterator[str]:
    raw = secret.encode(errors="replace")
    escaped = json.dumps(secret)[1:-1]
    yield from (secret, quote(raw), quote(raw, safe=""), quote_plus(raw), escaped, escaped.replace("/", "\\/"))
    yield from (repr(secret)[1:-1], repr(raw)[2:-1], raw.hex(), base64.b64encode(raw).decode())
    # Inside a longer base64 string, as in Basic authentication, a secret has one of three alignments.
    for offset in range(3):
        aligned = raw[offset : offset + (len(raw) - offset) // 3 * 3]
        if len(aligned) >= 6:
            yield from (base64.b64encode(aligned).decode(), base64.urlsafe_b64encode(aligned).decode())


@lru_cache(maxsize=256)
def _compile_secrets_pattern(secrets: tuple[str, ...]) -> re.Pattern[str]:
    forms = {form for secret in secrets for part in _split_secret(secret) for form in _iter_encodings(part)}
    # A short value, such as a header's "1", is redacted only as a whole word.
    alternatives = (
        re.escape(form) if len(form) >= _MIN_SUBSTRING_CHARS else rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])"
        for form in sorted(forms, key=len, reverse=True)
    )
    return re.compile("|".join(alternatives))
