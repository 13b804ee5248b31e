"""Finds the value that a caller probably meant, so that a command can reject one that would match nothing."""

import re
import unicodedata
from itertools import pairwise

from sendbook.ledger.domain.addresses import normalize_address

_NATIONAL_NUMBER = re.compile(r"(?:[ ()./-]*\d){7,15}")
_MAX_COUNTRY_CODE = 999
_MIN_TYPO_LABEL_CHARS = 6
_MIN_TYPO_TENANT_CHARS = 4
_ADDRESS_PART = r"""[^\s@,;<>"()]+"""
_EMAIL_ADDRESS = re.compile(
    rf"""(?<![^\s,;<>"(])(?:"[^"@]*"|{_ADDRESS_PART})@(?=[^\s@,;<>"()]*\.){_ADDRESS_PART}(?![^\s,;<>")])"""
)
_QUOTED_DISPLAY_NAME = re.compile(r'"[^"]*"\s*(?=<)')
_QUOTED_TEXT = re.compile(r"['`\u2018\u201c](.+)['`\u2019\u201d]")
_COMMA_IN_DOMAIN = re.compile(r"(@[^\s@.,]+),(?=[^\s@,]+$)")
_ASCII_BY_UNICODE_CATEGORY = frozendict(Cf="", Zs=" ", Pd="-")
_URL_SEPARATOR = re.compile(r"[\s,;](?=https?://)")
_NUMBER_SEPARATOR = re.compile(r"[,;]|\s(?=\+)")


def is_national_number(to: str) -> bool:
    return bool(_NATIONAL_NUMBER.fullmatch(normalize_address(to)))


def list_number_variants(national_number: str) -> list[str]:
    """Return `national_number` without punctuation, and in international form for every possible country code."""
    digits = re.sub(r"\D", "", national_number)
    subscriber_numbers = {digits, digits.removeprefix("0")}
    international = (f"+{code}{number}" for code in range(1, _MAX_COUNTRY_CODE + 1) for number in subscriber_numbers)
    return [digits, f"+{digits}", *international]


def list_contained_addresses(to: str) -> list[str]:
    """Return the distinct URLs, email addresses or phone numbers in `to`, ignoring stray characters around them."""
    if to.startswith("{"):
        return []
    text = _normalize_punctuation(to)
    if "://" in text:
        urls = [part.strip(" \t,;") for part in _URL_SEPARATOR.split(text)]
        addresses = urls if len(urls) > 1 else []
    elif "@" in text:
        addresses = _EMAIL_ADDRESS.findall("@".join(map(str.strip, _QUOTED_DISPLAY_NAME.sub("", text).split("@"))))
    else:
        parts = [part.strip() for part in _NUMBER_SEPARATOR.split(text.removeprefix("sms:")) if part.strip()]
        addresses = parts if all(_NATIONAL_NUMBER.fullmatch(part.removeprefix("+")) for part in parts) else []
    return list({normalize_address(address): address for address in addresses}.values())


def _normalize_punctuation(to: str) -> str:
    """Remove invisible characters and enclosing quotes, use ASCII spaces and hyphens, and correct "example,com"."""
    text = "".join(_ASCII_BY_UNICODE_CATEGORY.get(unicodedata.category(char), char) for char in to).strip()
    if quoted := _QUOTED_TEXT.fullmatch(text):
        text = quoted[1]
    return _COMMA_IN_DOMAIN.sub(r"\1.", text)


def is_near_label(first: str, second: str, min_chars: int = _MIN_TYPO_LABEL_CHARS) -> bool:
    """Return True if two labels differ only in case, in punctuation, or by one omitted or transposed letter.

    A difference in the letters counts only if the longer label has `min_chars` characters.
    """
    shorter, longer = sorted((re.sub(r"[\W_]", "", label.casefold()) for label in (first, second)), key=len)
    if shorter == longer:
        return True
    omissions = (longer[:index] + longer[index + 1 :] for index, char in enumerate(longer) if char.isalpha())
    transpositions = (
        longer[:index] + second_char + first_char + longer[index + 2 :]
        for index, (first_char, second_char) in enumerate(pairwise(longer))
        if first_char.isalpha() and second_char.isalpha()
    )
    return len(longer) >= min_chars and (shorter in omissions or shorter in transpositions)


def is_near_tenant(first: str, second: str) -> bool:
    """Like `is_near_label`, but also for short names and for one substituted letter.

    It is for commands that would match nothing, where a false positive costs little.
    """
    if is_near_label(first, second, _MIN_TYPO_TENANT_CHARS):
        return True
    if len(first) != len(second) or len(first) < _MIN_TYPO_TENANT_CHARS:
        return False
    differences = [pair for pair in zip(first, second, strict=True) if pair[0].casefold() != pair[1].casefold()]
    return len(differences) == 1 and "".join(differences[0]).isalpha()
