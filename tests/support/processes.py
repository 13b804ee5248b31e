"""Child processes, and faults that they inject by monkeypatching, so that the product needs no test hooks."""

import inspect
import multiprocessing
import os
import signal
from contextlib import ExitStack

import psutil

from sendbook import Ledger
from tests.support.waiting import TIMEOUT_SECONDS

# The fork server preloads these modules, so that each child starts in milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "uvloop",
        "sendbook.worker.entry_points",
        "sendbook.ledger.store.backends.postgres_listener",
        "sendbook.channels.webhook",
    ]
)
KILLED = -signal.SIGKILL


class ChildProcess:
    def __init__(self, function, *arguments, **options):
        self._process = CONTEXT.Process(target=function, args=arguments, kwargs=options)
        self._process.start()

    @property
    def is_running(self):
        return self._process.is_alive()

    @property
    def is_stopped(self):
        return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED

    def send_signal(self, signal_number):
        os.kill(self._process.pid, signal_number)

    def wait(self):
        """Wait for the process to exit, and return its exit status."""
        self._process.join(TIMEOUT_SECONDS)
        assert not self.is_running, f"process {self._process.pid} did not exit within {TIMEOUT_SECONDS} s"
        return self._process.exitcode

    def stop(self):
        self._process.terminate()
        return self.wait()

    def kill(self):
        self._process.kill()
        return self.wait()


class ChildProcesses(ExitStack):
    """Starts child processes, and on exit kills those that are still running."""

    def start_process(self, function, *arguments, **options):
        child = ChildProcess(function, *arguments, **options)
        self.callback(child.kill)
        return child

    def start_worker(self, db, config, **options):
        return self.start_process(run_child_worker, db, config, **options)


def run_child_worker(db, config, *, drain=False, prepare=None):
    with Ledger(db, config) as ledger:
        if prepare:
            prepare()
        ledger.work(drain=drain)


def patch_after_call(owner, name, action):
    """Patch the method `owner.name` to call `action` with its positional arguments after each return."""
    method = getattr(owner, name)

    def call_method(*arguments, **options):
        result = method(*arguments, **options)
        action(*arguments)
        return result

    async def call_async_method(*arguments, **options):
        result = await method(*arguments, **options)
        action(*arguments)
        return result

    setattr(owner, name, call_async_method if inspect.iscoroutinefunction(method) else call_method)


def kill_self(*_):
    signal.raise_signal(signal.SIGKILL)


def suspend_self(marker_path):
    """Create `marker_path` and stop this process with SIGSTOP, unless the file already exists."""
    if not marker_path.exists():
        marker_path.touch()
        signal.raise_signal(signal.SIGSTOP)
