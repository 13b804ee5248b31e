"""Reads notifications from JSON Lines, JSON and CSV files. Every row is validated before any is returned."""

from sendbook.importing.spool import ValidatedFile
from sendbook.importing.validation import FORMATS, validate_file

__all__ = ["FORMATS", "ValidatedFile", "validate_file"]
