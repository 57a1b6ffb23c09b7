"""Estimates a stretch's memory at each pace, without building it. The best are then planned."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unclone.backends.memory.model import Value
from unclone.backends.memory.sharing import Sharing
from unclone.backends.memory.tiling import prices
from unclone.backends.memory.tiling.bands import Bands, Counts, Pace, paces
from unclone.backends.memory.tiling.stretches import (
    Stream,
    Stretch,
    Stretches,
    Tiled,
    is_run,
    row_bytes,
)


@dataclass(frozen=True, eq=False)
class Option:
    stretch: Stretch
    pace: Pace
    peak: int
    # Bytes of the method allocator, which also rank options by flash and by time.
    price: int


def takes_arena(value: Value) -> bool:
    home = value.original().home
    return home is None or home.is_planned


def is_copied_in(stream: Stream) -> bool:
    """A channels-last tensor is sliced by address, so one outside the arena is copied into it."""
    return not takes_arena(stream[0]) and not stream[0].has_default_order


def bytes_of(values: Iterable[Value], sharing: Sharing) -> int:
    """The arena bytes that they take. Bytes that they share count once."""
    runs = defaultdict(list)
    for value in values:
        storage = sharing.storage[value]
        if takes_arena(storage.anchor or value):
            runs[storage].append((sharing.offset[value], sharing.offset[value] + value.nbytes))
    total = 0
    for spans in runs.values():
        reached = min(spans)[0]
        for start, end in sorted(spans):
            total += max(0, end - max(start, reached))
            reached = max(reached, end)
    return total


class Estimate:
    def __init__(
        self, stretch: Stretch, stretches: Stretches, sharing: Sharing, entering: list[Value]
    ) -> None:
        """`entering` are the values that are live when the stretch begins."""
        self._stretch, self._stretches, self._sharing = stretch, stretches, sharing
        self._paces = paces(stretch)
        self._older = [*entering, *(value for step in stretch.ahead for value in step.results)]
        self._entering = len(entering)
        self._producer = {stream: tiled for tiled in stretch.tiled for stream in tiled.streams}

    def options(self) -> list[Option]:
        """The paces worth having, cheapest first. Each has a lower peak than the one before."""
        if not self._paces:
            return []
        self._bands = bands = Bands(self._stretch, self._paces)
        read_whole = {value for tiled in self._stretch.tiled for value in tiled.read_whole}
        later = {v for v in self._older if self._stretches.is_needed_after(v, self._stretch.last)}
        self._lasting = later | read_whole.intersection(self._older)
        self._held = {stream: self._rows_held(stream) for stream in list(bands.readers)}
        self._held |= {s: self._rows_held(s) for s in self._producer if s not in self._held}
        # `_live` follows one turn from operator to operator, for all turns at once.
        self._live: Counts = np.sum([held[0] * row_bytes(s) for s, held in self._held.items()], 0)
        self._peak, self._price = np.zeros_like(self._live), np.zeros_like(self._live)
        for tiled in self._stretch.tiled:
            self._run(tiled)
        lasting = bytes_of(self._lasting, self._sharing)
        least = max(self._peak_ahead(), lasting + self._peak_of_joins())
        peaks = np.maximum(np.maximum.reduceat(self._peak, bands.firsts) + lasting, least)
        untiled = sum(tiled.price for tiled in self._stretch.tiled)
        costs = np.add.reduceat(self._price, bands.firsts) - untiled
        found: list[Option] = []
        allowed = bands.are_allowed()
        for index in np.lexsort((peaks, costs)):
            if allowed[index] and (not found or peaks[index] < found[-1].peak):
                pace, price = self._paces[index], max(int(costs[index]), 1)
                found.append(Option(self._stretch, pace, int(peaks[index]), price))
        return found

    def _rows_held(self, stream: Stream) -> tuple[Counts, Counts]:
        """How many of its rows are in memory before each turn, and after it."""
        bands, (value, axis) = self._bands, stream
        kept_from, size = bands.kept_from(stream), value.fake.shape[axis]
        if producer := self._producer.get(stream):
            high = bands.high[producer]
            after = high if value in self._stretch.sinks else np.maximum(high - kept_from, 0)
            return bands.before(after), after
        if not is_copied_in(stream) and (value in self._lasting or not takes_arena(value)):
            return np.zeros_like(kept_from), np.zeros_like(kept_from)
        freed = np.minimum(kept_from, size) if is_run(stream) else size * (kept_from >= size)
        return size - bands.before(freed), size - freed

    def _run(self, tiled: Tiled) -> None:
        bands, step = self._bands, tiled.step
        low, high = bands.low[tiled], bands.high[tiled]
        active = high > low
        first, last = tiled.cut.leading.computed(low, high)
        gathered, reusable, released = (np.zeros_like(low) for _ in range(3))
        is_overwriting = False
        for _, stream, reach in tiled.reads:
            copied, in_use = self._gather(stream, bands.needed[tiled, reach])
            gathered += copied
            if bands.readers[stream][-1] == (tiled, reach):
                released += self._freed(stream)
                reusable += in_use
                is_overwriting |= _may_overwrite(tiled, stream[0])
        self._note(self._live + gathered, active)
        self._live = self._live - released
        computed = (last - first) * sum(map(row_bytes, tiled.streams))
        others = step.results[len(tiled.streams) :]
        extras = sum(
            value.nbytes * (last - first) // tiled.size if value.node is None else 0
            for value in others
            if value.fake.dim() > 1
        ) + sum(value.nbytes for value in others if value.fake.dim() <= 1)
        is_placed = bool(step.moves) and (len(step.moves) == 1 or is_run(tiled.streams[0]))
        fresh = 0 if is_overwriting or is_placed else computed
        self._note(self._live + gathered + reusable + fresh + extras, active)
        is_cropped = active & (last - first > high - low)
        for stream in tiled.streams:
            self._live = self._live + (high - low) * row_bytes(stream)
            if not bands.readers[stream]:
                self._live = self._live - self._freed(stream)
        if not is_run(tiled.streams[0]):
            self._note(self._live + computed, is_cropped)
        self._price += active * tiled.price + is_cropped * prices.COPY

    def _freed(self, stream: Stream) -> Counts:
        """The bytes that are freed in each turn, once its last reader has run."""
        before, after = self._held[stream]
        producer = self._producer.get(stream)
        made = self._bands.high[producer] - self._bands.low[producer] if producer else 0
        return (before + made - after) * row_bytes(stream)

    def _gather(self, stream: Stream, needed: tuple[Counts, Counts]) -> tuple[Counts, Counts]:
        """The bytes copied to form an operand, and those of it that are freed after the call."""
        start, end = needed
        rows, producer = np.maximum(end - start, 0), self._producer.get(stream)
        if producer is None:
            is_placed = is_run(stream) and (takes_arena(stream[0]) or is_copied_in(stream))
            self._price += (rows > 0) * (prices.TENSOR + (0 if is_placed else prices.COPY))
            freed = np.minimum(rows * row_bytes(stream), self._freed(stream))
            return rows * row_bytes(stream) * (not is_placed), freed * is_placed
        low, high = self._bands.low[producer], self._bands.high[producer]
        is_band = (start == low) & (end == high)
        shared = np.maximum(end - np.maximum(start, low), 0) if is_run(stream) else rows * is_band
        self._price += ((rows > 0) & ~is_band) * 2 * (prices.TENSOR + prices.COPY)
        in_use = 0 if stream[0] in self._stretch.sinks else shared * row_bytes(stream)
        return (rows - shared) * row_bytes(stream), in_use + np.zeros_like(rows)

    def _note(self, live: Counts, when: NDArray[np.bool_]) -> None:
        self._peak = np.maximum(self._peak, live * when)

    def _peak_ahead(self) -> int:
        tiled = {one.step for one in self._stretch.tiled}
        position = self._stretches.position
        peak, count = 0, self._entering
        for step in self._stretch.ahead:
            count += len(step.results)
            live = [
                value
                for value in self._older[:count]
                if value.producer is step
                or self._stretches.is_needed_after(value, position[step] - 1)
                or not tiled.isdisjoint(value.readers)
            ]
            peak = max(peak, bytes_of(live, self._sharing))
        return peak

    def _peak_of_joins(self) -> int:
        sinks = [stream for stream in self._producer if stream[0] in self._stretch.sinks]
        copied = [stream[0].nbytes for stream in sinks if not is_run(stream)]
        return sum(value.nbytes for value, _ in sinks) + max(copied, default=0)


def _may_overwrite(tiled: Tiled, value: Value) -> bool:
    return value in tiled.step.overwritable and value.nbytes == tiled.step.results[0].nbytes
