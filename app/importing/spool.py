"""A temporary file that holds validated rows until they are recorded.

With it, a pipe is read only once, and the recorded rows are the validated ones even if the source file changes.
"""

import marshal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

from sendbook.importing.rows import NumberedRow
from sendbook.ledger.domain.errors import SendbookError
from sendbook.ledger.domain.notification import Notification

# Receives the number of source bytes processed so far.
type ByteProgressCallback = Callable[[int], object]


class ValidatedFile:
    """The rows of a file that passed validation. Iterating yields (line number, notification). Close it after use."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.row_count = 0
        self.size_bytes = 0
        self._batch_count = 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def append_batch(self, rows: list[NumberedRow], bytes_read: int) -> None:
        """Spool `rows`, after which `bytes_read` bytes of the source had been read."""
        try:
            # Nested in one bytes object, a batch loads with one read instead of one per value.
            marshal.dump(marshal.dumps((bytes_read, rows)), self._spool)
            self._spool.flush()
        except OSError as error:
            raise SendbookError(
                f"{self.name} can't be copied to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a directory with enough free space. Nothing was recorded."
            ) from None
        self._batch_count += 1
        self.row_count += len(rows)
        self.size_bytes = bytes_read

    def iter_notifications(self, on_progress: ByteProgressCallback | None = None) -> Iterator[tuple[int, Notification]]:
        """Yield each row's line number and notification. Call `on_progress` after each batch, up to `size_bytes`."""
        offset = 0
        for _ in range(self._batch_count):
            self._spool.seek(offset)
            bytes_read, rows = marshal.loads(marshal.load(self._spool))
            offset = self._spool.tell()
            for line_number, fields in rows:
                yield line_number, Notification.parse(fields)
            if on_progress:
                on_progress(bytes_read)

    def __iter__(self) -> Iterator[tuple[int, Notification]]:
        return self.iter_notifications()

    def close(self) -> None:
        with suppress(OSError):  # On a full disk, closing retries the write that failed.
            self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
