"""Selects the deliveries, the format and the output file of an export."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, get_args

from sendbook.keywords import ExportFilters
from sendbook.ledger.domain.errors import InvalidInput, quote_value, suggest_closest_match
from sendbook.ledger.proofs.files import PathLike, prefix_errors_with_path, write_atomically
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
from sendbook.projections.queries.as_of import resolve_as_of
from sendbook.projections.queries.export import ExportFormat, iter_selected_deliveries
from sendbook.projections.queries.search import SearchQuery
from sendbook.projections.queries.status import DeliveryStatus

_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")


def resolve_export_format(output: PathLike | IO[str], format: ExportFormat | None) -> ExportFormat:
    """Return `format` if it is valid. If it is None, infer it from the suffix of `output`."""
    if format is None:
        is_jsonl = isinstance(output, str | os.PathLike) and Path(output).suffix.lower() in _JSONL_SUFFIXES
        return "jsonl" if is_jsonl else "csv"
    if format not in get_args(ExportFormat):
        raise InvalidInput(f'format: must be "csv" or "jsonl"; got {quote_value(str(format))}.')
    return format


def select_deliveries(store: Store, view_runner: ViewRunner, filters: ExportFilters) -> Iterator[DeliveryStatus]:
    known_names = ExportFilters.__annotations__
    if unknown := next((name for name in filters if name not in known_names), None):
        raise InvalidInput(f"unknown filter {quote_value(unknown)}.{suggest_closest_match(unknown, known_names)}")
    query = SearchQuery.parse({name: value for name, value in filters.items() if name != "as_of"})
    time_ms, max_position = resolve_as_of(store, filters.get("as_of"))
    return iter_selected_deliveries(store, query, view_runner.advance_to_head(), time_ms, max_position)


@contextmanager
def open_unless_protected(path: PathLike, protected_paths: list[Path]) -> Iterator[IO[str]]:
    """Open `path` for an atomic write. Raise InvalidInput if it resolves to one of `protected_paths`."""
    with prefix_errors_with_path(path):
        if Path(path).resolve() in protected_paths:
            raise InvalidInput("this is one of the ledger's own files. Choose another name.")
        with write_atomically(Path(path)) as file:
            yield file
