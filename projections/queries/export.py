"""Writes deliveries as CSV or JSON Lines, and computes totals from the same rows."""

import csv
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import batched, takewhile
from typing import IO, Any, Literal

from pydantic import BaseModel, Field

from sendbook.ledger.domain.lifecycle import Status
from sendbook.ledger.store.store import Store
from sendbook.projections.queries.search import SearchQuery, iter_matching_positions
from sendbook.projections.queries.search_plan import PAGE_SIZE
from sendbook.projections.queries.status import DeliveryStatus, build_statuses

ExportFormat = Literal["csv", "jsonl"]
_CSV_COLUMNS = tuple(name for name in DeliveryStatus.model_fields if name not in ("attempt_log", "cursor"))
# The characters that start a spreadsheet formula, including their full-width forms. The apostrophe is also escaped, so
# that the escaping is reversible.
_FORMULA_PREFIXES = tuple("=+-@'\uff1d\uff0b\uff0d\uff20")


def _create_status_counts() -> dict[str, int]:
    return dict.fromkeys((status.value for status in Status), 0)


class Totals(BaseModel, defer_build=True):
    """Each delivery counts in exactly one status, so `statuses` adds up to `deliveries`, as does all of `channels`."""

    deliveries: int = 0
    statuses: dict[str, int] = Field(default_factory=_create_status_counts)
    channels: dict[str, dict[str, int]] = {}
    may_be_duplicated: int = 0

    def add_delivery(self, delivery: DeliveryStatus) -> None:
        if delivery.channel not in self.channels:
            self.channels[delivery.channel] = _create_status_counts()
        self.deliveries += 1
        self.statuses[delivery.status] += 1
        self.channels[delivery.channel][delivery.status] += 1
        self.may_be_duplicated += delivery.may_be_duplicated


def iter_selected_deliveries(
    store: Store, query: SearchQuery, head: int, now_ms: int, until: int
) -> Iterator[DeliveryStatus]:
    """Yield the matching deliveries as of the position `until`.

    Those recorded after the position `head` are omitted, so that an export ends however fast new ones arrive.
    """
    max_position = min(head, until)
    first_positions = takewhile(lambda position: position <= max_position, iter_matching_positions(store, query))
    for page in batched(first_positions, PAGE_SIZE, strict=False):
        yield from build_statuses(store, store.repository.get_deliveries_at(page, until).values(), now_ms, until)


def compute_totals(deliveries: Iterable[DeliveryStatus]) -> Totals:
    totals = Totals()
    for delivery in deliveries:
        totals.add_delivery(delivery)
    return totals


def write_export(deliveries: Iterable[DeliveryStatus], file: IO[str], format: ExportFormat) -> Totals:
    """Write `deliveries` to `file`, and return their totals."""
    totals, csv_writer = Totals(), csv.writer(file)
    if format != "jsonl":
        csv_writer.writerow(_CSV_COLUMNS)
    for delivery in deliveries:
        if format == "jsonl":
            file.write(delivery.model_dump_json(ensure_ascii=True) + "\n")
        else:
            csv_writer.writerow([_format_csv_value(getattr(delivery, name)) for name in _CSV_COLUMNS])
        totals.add_delivery(delivery)
    return totals


def _format_csv_value(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value[:1].isspace() or value.startswith(_FORMULA_PREFIXES) else value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return value
