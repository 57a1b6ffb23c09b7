"""Stack shapes from the bottom up. The time does not depend on how many are live at once."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np

from unclone.backends.memory.packing.geometry import Shape, area


class _Skyline:
    """The top of what is placed, as level stretches of sections. Neighbours differ in level."""

    def __init__(self, sections: int) -> None:
        self._from: dict[int, tuple[int, int]] = {}  # start -> (stop, level)
        self._until: dict[int, tuple[int, int]] = {}  # stop -> (start, level)
        self._heap: list[tuple[int, int, int]] = []
        self.add(0, sections, 0)

    def add(self, start: int, stop: int, level: int) -> None:
        if start == stop:
            return
        if start in self._until and self._until[start][1] == level:
            start = self._until.pop(start)[0]
        if stop in self._from and self._from[stop][1] == level:
            stop = self._from.pop(stop)[0]
        self._from[start] = (stop, level)
        self._until[stop] = (start, level)
        heapq.heappush(self._heap, (level, start, stop))

    def pop_lowest(self) -> tuple[int, int, int]:
        while True:
            level, start, stop = heapq.heappop(self._heap)
            if self._from.get(start) == (stop, level):  # Otherwise it was joined to a neighbour.
                del self._from[start], self._until[stop]
                return start, stop, level

    def lower_neighbour(self, start: int, stop: int) -> int:
        return min(side[1] for side in (self._until.get(start), self._from.get(stop)) if side)


def stack(roofs: Sequence[Shape], sections: int) -> list[int]:
    """Fill the lowest stretch with the longest shape that lies within it, until all are placed."""
    by_start = sorted(range(len(roofs)), key=lambda index: roofs[index][0].start)
    starts = [roofs[index][0].start for index in by_start]
    first_from = np.searchsorted(starts, np.arange(sections + 1)).tolist()
    stops = np.array([roofs[index][-1].stop for index in by_start], dtype=np.int32)
    merits = [(roofs[i][-1].stop - roofs[i][0].start, area(roofs[i])) for i in by_start]
    ranks = np.zeros_like(stops)  # Zero once placed.
    ranks[sorted(range(len(roofs)), key=merits.__getitem__)] = np.arange(1, len(roofs) + 1)

    def take_best_within(start: int, stop: int) -> int | None:
        first, last = first_from[start], first_from[stop]
        if first == last:
            return None
        eligible = ranks[first:last] * (stops[first:last] <= stop)
        best = int(eligible.argmax())
        if not eligible[best]:
            return None
        ranks[first + best] = 0
        return by_start[first + best]

    skyline = _Skyline(sections)
    bases = [0] * len(roofs)
    unplaced = len(roofs)
    while unplaced:
        start, stop, level = skyline.pop_lowest()
        index = take_best_within(start, stop)
        if index is None:
            skyline.add(start, stop, skyline.lower_neighbour(start, stop))
            continue
        roof = roofs[index]
        bases[index] = level
        unplaced -= 1
        skyline.add(start, roof[0].start, level)
        for box in roof:
            skyline.add(box.start, box.stop, level + box.high)
        skyline.add(roof[-1].stop, stop, level)
    return bases
