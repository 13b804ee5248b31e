"""Validate email addresses, and format them for an envelope or a header."""

import re
from functools import lru_cache
from typing import NamedTuple, override

from email_validator import EmailNotValidError, validate_email

from sendbook.channels.email.headers import encode_words, is_header_safe
from sendbook.ledger.domain.errors import InvalidInput, quote_value

MAX_NAME_CHARS = 200
_MAX_MAILBOX_CHARS = 700
_UNQUOTED_NAME = re.compile(r'([^"<>@]+)(<[^<>]*>)')
_SIMPLE_ADDRESS = re.compile(r"(?=[^@]{1,64}@)([a-z0-9_+-]+(?:\.[a-z0-9_+-]+)*)@([a-z0-9.-]{1,180})")


class Mailbox(NamedTuple):
    name: str
    local: str
    domain: str
    ascii_domain: str

    @property
    def address(self) -> str:
        """The envelope address. Only the local part can require SMTPUTF8, because the domain is IDNA-encoded."""
        return f"{self.local}@{self.ascii_domain}"

    @property
    def header(self) -> str:
        if not self.name:
            return self.address
        name = _quote_name(self.name) if is_header_safe(self.name) else encode_words(self.name)
        return f"{name} <{self.address}>"

    @property
    def unicode_header(self) -> str:
        """The mailbox with an unencoded display name, for a provider API that encodes the header itself."""
        return self._format_with_name(self.address)

    @override
    def __str__(self) -> str:
        return self._format_with_name(f"{self.local}@{self.domain}")

    def _format_with_name(self, address: str) -> str:
        return f"{_quote_name(self.name)} <{address}>" if self.name else address


def _quote_name(name: str) -> str:
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


def parse_mailbox(text: str) -> Mailbox:
    """Parse `ana@example.com` or `Ana <ana@example.com>` without a DNS query, or raise InvalidInput."""
    try:
        # The validator spends nearly all its time on the domain, and most recipients share a few domains.
        if match := _SIMPLE_ADDRESS.fullmatch(text):
            return Mailbox("", match[1], *_validate_domain(match[2]))
        return _validate_mailbox(text)
    except EmailNotValidError as error:
        cause = str(error)
        raise InvalidInput(f"{quote_value(text)} is not an email address: {cause[0].lower()}{cause[1:]}") from None


@lru_cache(maxsize=4096)
def _validate_domain(domain: str) -> tuple[str, str]:
    """Return the Unicode and ASCII forms of `domain`."""
    mailbox = _validate_mailbox(f"a@{domain}")
    return mailbox.domain, mailbox.ascii_domain


def _validate_mailbox(text: str) -> Mailbox:
    if len(text) > _MAX_MAILBOX_CHARS:
        raise EmailNotValidError("It is too long.")
    # The validator requires quotes around a name with an accent or a comma, and users often omit them.
    if match := _UNQUOTED_NAME.fullmatch(text):
        text = f"{_quote_name(match[1].strip(' '))} {match[2]}"
    validated = validate_email(text, check_deliverability=False, test_environment=True, allow_display_name=True)
    if len(validated.display_name or "") > MAX_NAME_CHARS:
        raise EmailNotValidError(f"The name is over the limit of {MAX_NAME_CHARS} characters.")
    return Mailbox(validated.display_name or "", validated.local_part, validated.domain, validated.ascii_domain)
