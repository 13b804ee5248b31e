"""Encode header values, so that any string arrives unchanged and is never parsed as header syntax."""

import re
from base64 import b64encode
from itertools import batched
from urllib.parse import quote

_MAX_UNENCODED_CHARS = 900  # A line may have 998 characters, the header's name included.
_UTF8_CHUNK = re.compile(rb".{1,39}(?![\x80-\xbf])", re.DOTALL)  # Whole characters. 39 bytes fit a 76-column line.
_FILENAME_CHUNK_CHARS = 20


def is_header_safe(text: str) -> bool:
    """Return whether `text` needs no encoding. Mail clients trim spaces and decode apparent encoded words."""
    return (
        text.isascii()
        and text.isprintable()
        and len(text) <= _MAX_UNENCODED_CHARS
        and "=?" not in text
        and text == text.strip()
    )


def encode_words(text: str) -> str:
    """Return `text` as RFC 2047 encoded words. The standard library's encoder is slower than the rest of a send."""
    return "\r\n ".join(f"=?utf-8?b?{b64encode(chunk).decode()}?=" for chunk in _UTF8_CHUNK.findall(text.encode()))


def encode_header_value(text: str) -> str:
    return text if is_header_safe(text) else encode_words(text)


def format_filename_parameter(name: str) -> str:
    if is_header_safe(name) and '"' not in name and "\\" not in name:
        return f'filename="{name}"'
    chunks = [quote("".join(characters), safe="") for characters in batched(name, _FILENAME_CHUNK_CHARS, strict=False)]
    if len(chunks) == 1:
        return f"filename*=utf-8''{chunks[0]}"
    chunks[0] = f"utf-8''{chunks[0]}"
    return ";\r\n ".join(f"filename*{index}*={chunk}" for index, chunk in enumerate(chunks))  # RFC 2231
