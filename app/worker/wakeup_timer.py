"""The event that a worker waits for between dispatch cycles."""

import asyncio
from math import inf
from typing import override


class WakeupTimer(asyncio.Event):
    """An event that can also be set after a delay. `clear` cancels the delay."""

    def __init__(self) -> None:
        super().__init__()
        self._timer: asyncio.TimerHandle | None = None
        self._delay_seconds = inf

    def set_within(self, delay_seconds: float) -> None:
        """Set the event after `delay_seconds`. Only a shorter delay replaces the timer, so many results share one."""
        if delay_seconds < self._delay_seconds:
            self._cancel_timer()
            self._timer = asyncio.get_running_loop().call_later(delay_seconds, self.set)
            self._delay_seconds = delay_seconds

    @override
    def clear(self) -> None:
        super().clear()
        self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._delay_seconds = None, inf
