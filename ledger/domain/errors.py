"""Sendbook's exceptions, and helpers for their messages. Each message is one line that names the cause."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import override

from pydantic import ValidationError

ONE_LINE_PATTERN = r"^[^\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]*$"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"

_MAX_QUOTED_CHARS = 80
_PATTERN_MESSAGES = frozendict(
    {
        ONE_LINE_PATTERN: "must be one line, with no control characters",
        NAME_PATTERN: "must be letters, digits, dots, hyphens and underscores",
    }
)
_ERROR_TYPE_MESSAGES = frozendict(
    {
        "missing": "is required",
        "string_unicode": "must be valid Unicode text",
        "timezone_aware": "needs a time zone, as in 2027-01-31T09:00:00Z",
        **dict.fromkeys(("model_type", "dict_type"), "must be an object with named fields"),
        **dict.fromkeys(("list_type", "tuple_type"), "must be a list"),
    }
)


class SendbookError(Exception):
    """The base class of Sendbook's exceptions."""


class InvalidInput(SendbookError, ValueError):
    """A notification, receipt, file or argument failed validation, and no part of it was written."""


class ConfigError(SendbookError):
    """The configuration is invalid."""


class NotFound(SendbookError, LookupError):
    """No record has the given ID or key."""


class Conflict(SendbookError):
    """The idempotency key was already used with other content. The conflict is recorded, and the original is kept."""

    def __init__(self, id: str, key: str) -> None:
        super().__init__(id, key)
        self.id = id
        self.key = key

    @override
    def __str__(self) -> str:
        key = quote_value(self.key)
        return f"key {key} was already used for {self.id} with other content. A new message needs a new key."


class CommandKeyConflict(Conflict):
    """The `command_key` of a retry was already used with other arguments. Nothing was recorded."""

    @override
    def __str__(self) -> str:
        key = quote_value(self.key)
        return f"command_key {key} was already used for {self.id} with other arguments. A new retry needs a new key."


class IllegalTransition(SendbookError):
    """The delivery's status does not allow the command. Nothing was changed."""

    def __init__(self, id: str, status: str, refusal: str) -> None:
        super().__init__(id, status, refusal)
        self.id = id
        self.status = status
        self.rejection_reason = refusal

    @override
    def __str__(self) -> str:
        return f"delivery {self.id} is {self.status}: {self.rejection_reason}."


class StoreError(SendbookError):
    """A database operation failed. Unless `retryable` is True, it will fail again until the cause is fixed."""

    retryable = False


class NotALedger(StoreError):
    """The database holds no ledger, or one in a format that this release does not support."""


class StoreUnavailable(StoreError):
    """The database is unreachable, busy or full. The call may have committed, and is safe to retry."""

    retryable = True


def quote_value(text: str) -> str:
    """Return `text` quoted, escaped and truncated to one short line, for use in an error message."""
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:_MAX_QUOTED_CHARS])
    return f'"{escaped}{"..." if len(text) > _MAX_QUOTED_CHARS else ""}"'


def suggest_closest_match(word: str, candidates: Iterable[str]) -> str:
    """Return a "Did you mean" sentence to append to an error message, or "" if no candidate is similar to `word`."""
    matches = get_close_matches(word[:_MAX_QUOTED_CHARS].lower(), list(candidates), n=1)
    return f' Did you mean "{matches[0]}"?' if matches else ""


def format_validation_error(error: ValidationError, fields: Iterable[str] = ()) -> str:
    """Return the first error as a sentence that names the field but omits its value, which may be a secret.

    `fields` are the valid field names, from which a correction is suggested.
    """
    details = error.errors(include_url=False, include_input=False)
    # A misspelled field also causes a "missing" error, which is the less specific of the two.
    detail = next((item for item in details if item["type"] == "extra_forbidden"), details[0])
    field = ".".join(str(part) for part in detail["loc"])
    if detail["type"] == "extra_forbidden":
        return f"unknown field {quote_value(field)}.{suggest_closest_match(str(detail['loc'][-1]), fields)}"
    cause = _ERROR_TYPE_MESSAGES.get(detail["type"]) or detail["msg"].removeprefix("Value error, ").rstrip(".")
    if detail["type"] == "string_pattern_mismatch":
        cause = _PATTERN_MESSAGES.get(detail["ctx"]["pattern"], cause)
    cause = cause[0].lower() + cause[1:]
    return f"{field}: {cause}." if field else f"{cause}."
