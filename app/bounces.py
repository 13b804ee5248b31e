"""Records bounce mail as receipts."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple

from sendbook.commands.channel_policy import ChannelPolicies
from sendbook.commands.receipts import ReceiptResult, record_receipts
from sendbook.commands.unit_of_work import MAX_BATCH_ITEMS
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner
lazy from sendbook.channels.bounces import BounceReport


class RecordedBounce(NamedTuple):
    """`recorded` is None if the mail yields no receipt: it could not be parsed, or reports no final result."""

    report: BounceReport
    recorded: ReceiptResult | None


def record_bounce_reports(
    store: Store, policies: ChannelPolicies, view_runner: ViewRunner, reports: Iterable[BounceReport]
) -> Iterator[RecordedBounce]:
    """Yield a result for each report. Each batch is recorded when the iteration reaches it."""
    for batch in batched(reports, MAX_BATCH_ITEMS, strict=False):
        receipts = [report.receipt for report in batch if report.receipt]
        results = iter(record_receipts(store, policies, view_runner, receipts) if receipts else ())
        yield from (RecordedBounce(report, next(results) if report.receipt else None) for report in batch)
