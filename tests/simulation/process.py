"""A simulated process: a real Ledger whose reads and appends are points for fault injection and interleaving."""

from contextlib import contextmanager
from functools import partial

from sendbook import Ledger, NotFound, StoreUnavailable
from sendbook.ledger.store.backends.base import ConnectionLost
from tests.simulation.history import ObservedCall
from tests.simulation.settings import CATEGORIES, CHANNELS, CONFIG, TENANTS, URL_CHANNEL
from tests.support.internals import get_backend_name, get_pinned_connection, get_store


class Crash(Exception):
    """Terminates the process, which loses its in-memory state."""


class Process:
    def __init__(self, simulation):
        self.simulation = simulation
        self.random, self.scale, self.history = simulation.random, simulation.scale, simulation.history
        self.ledger = Ledger(simulation.db, CONFIG, channels=CHANNELS, clock=simulation.clock, random=self.random)
        self.is_busy = False
        self._database = get_store(self.ledger).database
        self._can_lose_connection = False
        _wrap_method(get_store(self.ledger).recorder, "append_write_set", self._append_with_faults)
        _wrap_method(self._database, "fetch_bulk", self._fetch_with_interleaving)
        if get_backend_name(self._database) == "postgres":
            _wrap_method(self._database, "execute_write", self._write_with_faults)

    def run_action(self, action):
        self.is_busy = True
        try:
            action()
        except Crash:
            self.reset_state()
        except StoreUnavailable, NotFound:
            pass  # The check of promise 1 reports a confirmed delivery that is missing.
        finally:
            self.is_busy = False

    def reset_state(self):
        """Discard the state that a crash loses."""

    def inject_faults_after_commit(self):
        """Raise at random, so that the caller does not learn of a successful commit."""
        if self.simulation.should_inject_fault("lost commit reply", 0.03):
            raise StoreUnavailable("injected fault: the reply to the commit was lost.")
        if self.simulation.should_inject_fault("crash after a commit", 0.015):
            raise Crash

    @contextmanager
    def _observe_call(self, name, /, **arguments):
        """Record the block in the history as a call of `name`, which is confirmed unless the block raises."""
        simulation = self.simulation
        call = ObservedCall(arguments, next(simulation.ticks), simulation.get_head_position())
        self.history.calls[name].append(call)
        try:
            yield call
            call.is_confirmed = True
        finally:
            call.end_tick, call.head_after = next(simulation.ticks), simulation.get_head_position()
            call.ended_at_ms = simulation.clock.max_ms

    def _choose_recipient(self, channel=None):
        """Return one of a few addresses. Channels of all media share them, so that a scope that is too wide shows."""
        number = self.random.randrange(2 * self.scale.batch_size)
        return f"https://host.test/customer{number}" if channel == URL_CHANNEL else f"person{number}@example.test"

    def _choose_scope(self):
        return {"tenant": self.random.choice(TENANTS), "category": self.random.choice(CATEGORIES)}

    def _run_other_processes(self, probability):
        # An open SQLite transaction blocks every other writer.
        if self.is_busy and get_pinned_connection(self._database) is None:
            self.simulation.run_interleaved_actions(probability)

    def _fetch_with_interleaving(self, fetch_bulk, *arguments):
        self._run_other_processes(0.01)
        return fetch_bulk(*arguments)

    def _append_with_faults(self, append_write_set, write_set):
        self._run_other_processes(0.2)
        if self.simulation.should_inject_fault("lost commit", 0.03):
            raise StoreUnavailable("injected fault: the commit did not reach the database.")
        if self.simulation.should_inject_fault("crash before a commit", 0.015):
            raise Crash
        # At most one lost connection for each append, because the store sleeps in real time before further retries.
        self._can_lose_connection = True
        result = append_write_set(write_set)
        if result is None:
            self.simulation.counts["version conflict"] += 1
        else:
            self.inject_faults_after_commit()
        return result

    def _write_with_faults(self, execute_write, sql, *arguments):
        if not (self._can_lose_connection and "sendbook_append" in sql):
            return execute_write(sql, *arguments)
        self._can_lose_connection = False
        if not self.simulation.should_inject_fault("lost connection", 0.05):
            return execute_write(sql, *arguments)
        if self.random.random() < 0.7:
            execute_write(sql, *arguments)
        self._run_other_processes(0.5)
        raise ConnectionLost("injected fault: the connection was lost.")


def _wrap_method(instance, name, wrapper):
    """Replace a method with `wrapper`, which receives the original method and then its arguments."""
    setattr(instance, name, partial(wrapper, getattr(instance, name)))
