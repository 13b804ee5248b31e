"""Temporary garbage collector and GIL settings for bulk work on the main thread."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A batch allocates many objects and creates no reference cycles, so collections can be rare.
_GC_THRESHOLDS = (100_000, 50, 50)
# With the default, a thread that returns from I/O waits up to 5 ms for the GIL.
_SWITCH_INTERVAL_SECONDS = 0.0005


@contextmanager
def tune_interpreter() -> Iterator[None]:
    """Raise the garbage collection thresholds and shorten the GIL switch interval within the block.

    Off the main thread, do nothing: the settings are process-wide, and the host program has other work.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_thresholds, previous_interval_seconds = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(*_GC_THRESHOLDS)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
        sys.setswitchinterval(previous_interval_seconds)
