from functools import partial

import pytest

from sendbook.worker.tuning import WorkerTuning
from tests.support.fixtures import children, open_live, sink  # noqa: F401


@pytest.fixture
def override_tuning(monkeypatch):
    """Return a function that overrides fields of WorkerTuning for the workers that start afterwards."""
    return lambda **fields: monkeypatch.setattr("sendbook.client.WorkerTuning", partial(WorkerTuning, **fields))
