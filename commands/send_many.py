"""Records any number of notifications, in batches of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import overload, override

from sendbook.commands.send import Intent, Sent, prepare_commit
from sendbook.commands.unit_of_work import MAX_BATCH_BYTES, MAX_BATCH_ITEMS, PendingCommit
from sendbook.ledger.domain.errors import Conflict, InvalidInput
from sendbook.ledger.domain.identity import ID_BYTES
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.runner import ViewRunner


class SentMany(Sequence[Sent]):
    """A `Sent` for each accepted row, in order. `refused` maps the index of every other row to its error."""

    def __init__(self) -> None:
        self.recorded = 0
        self.duplicates = 0
        self.refused: dict[int, InvalidInput | Conflict] = {}
        # Packed, so that a million rows take 17 MB.
        self._ids = bytearray()
        self._duplicate_flags = bytearray()

    def add_result(self, index: int, result: Sent | Conflict) -> None:
        if isinstance(result, Conflict):
            self.refused[index] = result
            return
        self._ids += bytes.fromhex(result.id)
        self._duplicate_flags.append(result.duplicate)
        self.duplicates += result.duplicate
        self.recorded += not result.duplicate

    @override
    def __len__(self) -> int:
        return len(self._duplicate_flags)

    @overload
    def __getitem__(self, index: int) -> Sent: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sent]: ...
    @override
    def __getitem__(self, index: int | slice) -> Sent | list[Sent]:
        resolved_index = range(len(self))[index]
        if isinstance(resolved_index, range):
            return [self[item_index] for item_index in resolved_index]
        offset = resolved_index * ID_BYTES
        return Sent(self._ids[offset : offset + ID_BYTES].hex(), bool(self._duplicate_flags[resolved_index]))

    @override
    def __repr__(self) -> str:
        return f"SentMany(recorded={self.recorded}, duplicates={self.duplicates}, refused={len(self.refused)})"


class PartlyRefused(InvalidInput):
    """The rows in `result.refused` were rejected, and all the others were recorded."""

    def __init__(self, result: SentMany) -> None:
        super().__init__(result)
        self.result = result

    @override
    def __str__(self) -> str:
        index, result = min(self.result.refused), self.result
        counts = f"Refused: {len(result.refused)}. Recorded: {result.recorded}. Duplicates: {result.duplicates}."
        return f"row {index + 1}: {result.refused[index]} {counts}"


def send_many[T](
    store: Store, view_runner: ViewRunner, rows: Iterable[T], to_intent: Callable[[T], Intent], result: SentMany
) -> None:
    """Record `rows`. `result` is updated after each commit, so it stays accurate if this call is interrupted."""

    def commit_batch(indexes: list[int], pending_commit: PendingCommit[list[Sent | Conflict]]) -> None:
        for index, row_result in zip(indexes, pending_commit.commit(), strict=True):
            result.add_result(index, row_result)
        if len(indexes) >= MAX_BATCH_ITEMS:
            pending_commit.unit_of_work.cache_append()
            view_runner.apply_cached_appends()
            store.append_cache.clear_appends()

    # This thread prepares the next batch while the executor commits the previous one.
    with ThreadPoolExecutor(1, "sendbook-intake") as executor:
        previous_commit: Future[None] | None = None
        intents = _iter_valid_intents(rows, to_intent, result)
        while batch := pop_batch(intents):
            pending_commit = prepare_commit(store, list(batch.values()))
            if previous_commit:
                previous_commit.result()
            previous_commit = executor.submit(commit_batch, list(batch), pending_commit)
        if previous_commit:
            previous_commit.result()


def _iter_valid_intents[T](
    rows: Iterable[T], to_intent: Callable[[T], Intent], result: SentMany
) -> Iterator[tuple[int, Intent]]:
    """Yield the index and intent of each valid row, and add the errors of the others to `result.refused`."""
    for index, row in enumerate(rows):
        try:
            yield index, to_intent(row)
        except InvalidInput as error:
            error.__context__ = None  # The context and the traceback would keep the whole row in memory.
            result.refused[index] = error.with_traceback(None)


def pop_batch[Key](keyed_intents: Iterator[tuple[Key, Intent]]) -> dict[Key, Intent]:
    """Consume and return intents until they reach MAX_BATCH_ITEMS deliveries or MAX_BATCH_BYTES."""
    batch = {}
    delivery_count = size_bytes = 0
    for key, intent in keyed_intents:
        batch[key] = intent
        delivery_count += len(intent.routing)
        size_bytes += len(intent.encoded_message)
        if delivery_count >= MAX_BATCH_ITEMS or size_bytes >= MAX_BATCH_BYTES:
            break
    return batch
