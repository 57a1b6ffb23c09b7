import gc

import pytest


@pytest.fixture(autouse=True)
def collect_garbage_rarely():
    """At the default rate, collecting takes a third of each lowering."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*thresholds)
