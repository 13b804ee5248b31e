"""Temporary signal handlers for the worker, the server and the import."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handle_signals(
    handler: Callable[[int, FrameType | None], object], signals: Sequence[signal.Signals] = STOP_SIGNALS
) -> Iterator[None]:
    """Install `handler` for `signals` within the block. Off the main thread, where Python forbids that, do nothing."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {number: signal.signal(number, handler) for number in signals if is_main_thread}
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            # None stands for a handler that was installed outside Python, which cannot be restored.
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
