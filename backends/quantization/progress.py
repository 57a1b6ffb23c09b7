"""Says how far a long step is, and how long it will still take."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Progress = Callable[[str], None]
T = TypeVar("T")

# A step that has taken less than this says too little about the rest.
_LEAST_SECONDS = 2


class Countdown:
    """For work of a known amount, in any unit. The clock starts when this is made."""

    def __init__(self, progress: Progress, total: float) -> None:
        self._progress, self._total, self._done = progress, total, 0.0
        self._start = time.monotonic()

    def starting(self, text: str, amount: float = 1) -> None:
        elapsed = time.monotonic() - self._start
        if self._done and elapsed >= _LEAST_SECONDS:
            left = max(self._total - self._done, 0) * elapsed / self._done
            text += (
                f", about {left / 60:.0f} min left" if left > 90 else f", about {left:.0f} s left"
            )
        self._progress(text)
        self._done += amount


def numbered(samples: Sequence[T], doing: str, progress: Progress) -> Iterator[tuple[int, T]]:
    """Counts from 1."""
    countdown = Countdown(progress, len(samples))
    for number, sample in enumerate(samples, start=1):
        countdown.starting(f"{doing} on sample {number} of {len(samples)}")
        yield number, sample
