"""Runs the importer on content in memory."""

import io

import pytest

from sendbook.importing import validate_file
from sendbook.ledger.domain.errors import InvalidInput


def read_numbered_rows(content, format=None, **options):
    """Return the line number and the non-default fields of each row in `content`, a str or bytes."""
    stream = io.BytesIO(content.encode() if isinstance(content, str) else content)
    with validate_file(stream, format, **options) as file:
        return [(line_number, notification.model_dump(exclude_defaults=True)) for line_number, notification in file]


def read_rows(content, format=None, **options):
    return [fields for _, fields in read_numbered_rows(content, format, **options)]


def get_import_error(content, format=None, **options):
    """Assert that `content` is rejected with a one-line message, and return the message."""
    with pytest.raises(InvalidInput) as raised:
        read_numbered_rows(content, format, **options)
    message = str(raised.value)
    assert message.endswith(" Nothing was recorded.") and "\n" not in message
    return message
