"""The row type, size limit and error that the readers of all formats share."""

from typing import Any

from sendbook.ledger.domain.notification import CONTENT_TOO_LARGE_MESSAGE

# The line number where a row starts, and its fields. A plain tuple, because the spool serializes it with marshal.
type NumberedRow = tuple[int, dict[str, Any]]

# Enough for the largest content after base64 encoding and escaping. The ledger checks the size of the decoded content.
MAX_ROW_CHARS = 64 * 1024 * 1024
ROW_TOO_LONG_MESSAGE = (
    f"the row runs on for over 64 MiB: either a quote is never closed, or {CONTENT_TOO_LARGE_MESSAGE}."
)


class RowError(Exception):
    """Invalid input at `line_number`. The caller adds the file name."""

    def __init__(self, line_number: int, message: str) -> None:
        super().__init__(line_number, message)
        self.line_number = line_number
        self.message = message
