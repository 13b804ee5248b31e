import subprocess
import sys

PROGRAM = """
import os, signal, sys, threading, time
from sendbook import Ledger

import_started = threading.Event()

class SlowFinder:
    def find_spec(self, name, path, target=None):
        if name == "sendbook.projections.queries.history" and not import_started.is_set():
            from importlib.machinery import PathFinder
            spec = PathFinder.find_spec(name, path)
            execute_module = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (import_started.set(), time.sleep(0.5), execute_module(module))
            return spec

ledger = Ledger(sys.argv[1], channels={"email": print})
ledger.send(key="k", channel="email", body="b")
sys.meta_path.insert(0, SlowFinder())
threading.Thread(target=ledger.history, args=["k"]).start()
assert import_started.wait(30)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(20)
print(ledger.history("k")[0].type)
"""


def test_child_forked_during_a_lazy_import_can_use_the_ledger(tmp_path):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM, tmp_path / "sendbook.db"]
    assert subprocess.check_output(command, text=True, timeout=60) == "intent-recorded\n"
