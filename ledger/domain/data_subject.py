"""Matches the addresses of a data subject, for erasure and export requests."""

import re
from collections.abc import Iterable

from sendbook.ledger.domain.addresses import normalize_address

_MIN_TOKEN_CHARS = 20
# Excludes the suffix of a longer address. In JSON, the preceding letter may belong to an escape such as \n.
_START_BOUNDARY = r"(?:(?<![^\W_])(?<![^\W_]\.)|(?<=\\[nrt]))"
_END_BOUNDARY = r"(?![^\W_]|\.[^\W_])"
_URL_END_BOUNDARY = r"(?![\w/?-]|\.\w)"
_EMAIL_OR_PHONE = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w.-]*\w|\+[0-9]{6,15}")


class DataSubject:
    """A person, identified by `addresses` within `tenant`, or within all tenants if that is None."""

    def __init__(self, addresses: Iterable[str], tenant: str | None) -> None:
        raw_addresses = set(addresses)
        self.addresses = sorted({normalize_address(address) for address in raw_addresses})
        self.tenant = tenant
        self._forms = {address.lower() for address in (*raw_addresses, *self.addresses)}
        self.spellings = {*raw_addresses, *self.addresses, *self._forms}
        """The values to look up in an index that matches exactly."""
        self._patterns = {form: _compile_address_pattern(form) for form in self._forms if _is_distinctive(form)}

    def has_address(self, address: object) -> bool:
        return isinstance(address, str) and normalize_address(address) in self.addresses

    def includes_tenant(self, tenant: object) -> bool:
        """Return True if the request covers the data of `tenant`."""
        return self.tenant is None or self.tenant == tenant

    def may_occur_in(self, text: str) -> bool:
        """Return True if an address is a substring of `text`. This is a fast prefilter."""
        text = text.lower()
        return any(form in text for form in self._forms)

    def is_mentioned_in(self, text: str, other_addresses: Iterable[str] = ()) -> bool:
        """Return True if `text` contains one of the subject's addresses, other than inside one of `other_addresses`."""
        text = text.lower()
        if not any(form in text for form in self._patterns):
            return False
        for other_address in map(str.lower, other_addresses):
            if any(form in other_address for form in self._patterns):
                text = text.replace(other_address, " ")
        return any(pattern.search(text) for pattern in self._patterns.values())


def extract_addresses(text: str) -> set[str]:
    """Return the email addresses and international phone numbers in `text`."""
    return set(_EMAIL_OR_PHONE.findall(text))


def _is_distinctive(address: str) -> bool:
    """Return False for a short name such as "42" or "bob", which would match unrelated text."""
    return "@" in address or "://" in address or address.startswith("+") or len(address) >= _MIN_TOKEN_CHARS


def _compile_address_pattern(address: str) -> re.Pattern[str]:
    start_boundary = _START_BOUNDARY if address[0].isalnum() else ""
    return re.compile(start_boundary + re.escape(address) + (_URL_END_BOUNDARY if "://" in address else _END_BOUNDARY))
