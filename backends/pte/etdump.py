"""Reads the times in an ETDump. Importing ExecuTorch's own reader takes ten seconds."""

from __future__ import annotations

from typing import NamedTuple

from unclone.backends.pte.flatbuffer import Table

_SIZE_PREFIX = 4
_TICKS_PER_SECOND = 1e9


class Event(NamedTuple):
    instruction: int
    # The operator inside a delegate, or None for the instruction as a whole.
    inner: str | None
    seconds: float
    start: float


def read_calls(dump: bytes) -> list[list[Event]]:
    """The events of each call of a method, in order."""
    runs = Table(memoryview(dump), _SIZE_PREFIX).tables(1)
    timed = (
        [e.table(0) for e in run.tables(3) if e.has(0)]
        for run in runs
        if run.string(0) == "Execute"
    )
    return [
        [
            Event(e.scalar(2, "i"), e.string(4) or None, *_seconds_and_start(e))
            for e in events
            if e.has(4) or e.string(0) in ("OPERATOR_CALL", "DELEGATE_CALL")
        ]
        for events in timed
    ]


def _seconds_and_start(event: Table) -> tuple[float, float]:
    start, end = event.scalar(6, "Q"), event.scalar(7, "Q")
    return (end - start) / _TICKS_PER_SECOND, start / _TICKS_PER_SECOND
