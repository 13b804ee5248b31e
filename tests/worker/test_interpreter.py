import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest


def get_interpreter_settings():
    return gc.get_threshold(), sys.getswitchinterval()


def iter_rows_then_raise(observed_settings):
    observed_settings.append(get_interpreter_settings())
    yield {"key": "k", "channel": "email", "body": "x"}
    raise LookupError


def test_interpreter_settings_change_only_on_main_thread_and_are_restored(ledger):
    initial_settings, observed_settings = get_interpreter_settings(), []
    with pytest.raises(LookupError):
        ledger.send_many(iter_rows_then_raise(observed_settings))
    with pytest.raises(LookupError), ThreadPoolExecutor(1) as executor:
        executor.submit(ledger.send_many, iter_rows_then_raise(observed_settings)).result()
    ledger.work(drain=True)
    on_main_thread, on_other_thread = observed_settings
    assert on_main_thread != initial_settings
    assert on_other_thread == get_interpreter_settings() == initial_settings
