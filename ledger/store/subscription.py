"""The subscription through which runners of the eventsourcing library follow the log."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import override

from eventsourcing.persistence import ApplicationRecorder, Notification, Subscription

_PAGE_SIZE = 1000
_POLL_INTERVAL_SECONDS = 0.05


class PollingSubscription(Subscription[ApplicationRecorder]):
    def __init__(self, recorder: ApplicationRecorder, gt: int | None, topics: Sequence[str]) -> None:
        super().__init__(recorder, gt, topics)
        self._buffer: deque[Notification] = deque()
        self._stopped = threading.Event()

    @override
    def stop(self) -> None:
        super().stop()
        self._stopped.set()

    @override
    def __next__(self) -> Notification:
        while not self._stopped.is_set():
            if self._buffer:
                return self._buffer.popleft()
            # Filtered here, so that the position also advances past events of other topics.
            if page := self._recorder.select_notifications((self._last_notification_id or 0) + 1, _PAGE_SIZE):
                self._last_notification_id = page[-1].id
                self._buffer += (entry for entry in page if not self._topics or entry.topic in self._topics)
            else:
                self._stopped.wait(_POLL_INTERVAL_SECONDS)
        raise StopIteration
