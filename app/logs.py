"""Formats log records safely. Other libraries' messages, and exception messages, can contain secrets or content."""

import logging
import traceback

from sendbook.ledger.domain.errors import StoreError

_TRUSTED_LOGGERS = ("sendbook", "uvicorn")


def is_trusted(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] in _TRUSTED_LOGGERS


def get_safe_message(record: logging.LogRecord) -> str:
    """Return the message of a trusted logger's record, or only the source location of any other."""
    return record.getMessage().strip() if is_trusted(record) else f"withheld ({record.filename}:{record.lineno})"


def describe_error_safely(error: BaseException) -> tuple[str, list[str]]:
    """Return the class name of `error`, or the message of a StoreError, and the locations of its stack frames."""
    stack = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]
    return str(error) if isinstance(error, StoreError) else type(error).__name__, stack
