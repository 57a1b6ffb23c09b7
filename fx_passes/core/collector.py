"""Holds back Python's cycle collector during work on a whole graph.

Each full collection walks all that torch holds, and frees nothing that we made. On a large graph
they would take a third of the time.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def slowed() -> Iterator[None]:
    """For ExecuTorch's stages. They do make garbage, so a pause would cost memory."""
    thresholds = gc.get_threshold()
    # 0 means that the caller has turned collection off.
    gc.set_threshold(thresholds[0] and max(thresholds[0], 100_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
