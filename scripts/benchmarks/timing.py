"""Interleaved timing, and the table that every benchmark prints."""

from __future__ import annotations

import logging
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

# Long enough for one contender's idle threads to stop spinning before the next one starts.
_SETTLE_SECONDS = 0.03
_TURN_SECONDS = 0.1


def quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def interleaved(contenders: Mapping[str, Callable[[int], Any]], rounds: int) -> dict[str, float]:
    """Median seconds per call. The contenders take turns, so that noise hits all of them alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            call(0)  # Untimed: brings the caches and the threads back.
            end = time.perf_counter() + _TURN_SECONDS
            while True:
                start = time.perf_counter()
                call(len(samples[name]))
                now = time.perf_counter()
                samples[name].append(now - start)
                if now > end:
                    break
    return {name: statistics.median(times) for name, times in samples.items()}


def set_threads(count: int) -> None:
    """Methods must be loaded after this, since they hold on to the old pool."""
    import torch
    from executorch.extension.pybindings import portable_lib

    torch.set_num_threads(count)
    portable_lib._unsafe_reset_threadpool(count)


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    print(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True), end="\n\n")
