"""Put each shape at the lowest address where it fits, and look for a good order to do so in."""

from __future__ import annotations

import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from unclone.backends.memory.packing.geometry import Shape, area, height

# Time and memory grow with the pairs of boxes that are live together.
MOST_PAIRS = 400_000
# Placing a box takes about as long as looking at this many of its neighbours.
WORK_PER_BOX = 20


def is_sparse(shapes: Sequence[Shape]) -> bool:
    """Whether few enough boxes are live together for FirstFit."""
    starts = sorted(box.start for shape in shapes for box in shape)
    stops = sorted(box.stop for shape in shapes for box in shape)
    pairs = sum(started - bisect_right(stops, start) for started, start in enumerate(starts))
    return pairs <= MOST_PAIRS


class FirstFit:
    """Places shapes exactly, so one may sit in the gaps of another."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._shapes = shapes
        self._heights = [height(shape) for shape in shapes]
        self._boxes = [box for shape in shapes for box in shape]
        firsts, count = accumulate(map(len, shapes), initial=0), len(self._boxes)
        self._boxes_of = [range(first, stop) for first, stop in pairwise(firsts)]
        self._neighbours: list[list[int]] = [[] for _ in self._boxes]
        live: list[int] = []
        for number in sorted(range(count), key=lambda number: self._boxes[number].start):
            start = self._boxes[number].start
            live = [other for other in live if self._boxes[other].stop > start]
            self._neighbours[number] += live
            for other in live:
                self._neighbours[other].append(number)
            live.append(number)
        self.work_per_pass = WORK_PER_BOX * count + sum(map(len, self._neighbours))

    def place(
        self,
        order: Iterable[int],
        fixed: Mapping[int, int] | None = None,
        capacity: int | None = None,
    ) -> dict[int, int]:
        """Add the shapes in order to the fixed ones, leaving out those that exceed the capacity."""
        bases = dict(fixed or {})
        taken: list[tuple[int, int] | None] = [None] * len(self._boxes)
        for index, base in bases.items():
            self._take(index, base, taken)
        for index in order:
            base = self._lowest_base(index, taken)
            if capacity is None or base + self._heights[index] <= capacity:
                bases[index] = base
                self._take(index, base, taken)
        return bases

    def plans(self, target: int) -> Iterator[list[int]]:
        """Endless plans. Each moves ahead some shapes that the last one left above the target."""
        generator = random.Random(0)
        indices = range(len(self._shapes))
        order = sorted(indices, key=lambda i: (-self._heights[i], -area(self._shapes[i])))
        while True:
            bases = self.place(order)
            yield [bases[index] for index in indices]
            # Move each by a random amount. Moving them to the front soon repeats an earlier order.
            rank = {index: float(position) for position, index in enumerate(order)}
            for index in order:
                if bases[index] + self._heights[index] > target:
                    rank[index] *= generator.random()
            order.sort(key=rank.__getitem__)

    def _take(self, index: int, base: int, taken: list[tuple[int, int] | None]) -> None:
        for number in self._boxes_of[index]:
            box = self._boxes[number]
            taken[number] = (base + box.low, base + box.high)

    def _lowest_base(self, index: int, taken: list[tuple[int, int] | None]) -> int:
        forbidden: list[tuple[int, int]] = []  # Open intervals of bases.
        for number in self._boxes_of[index]:
            _, _, low, high = self._boxes[number]
            others = filter(None, map(taken.__getitem__, self._neighbours[number]))
            forbidden += [(other_low - high, other_high - low) for other_low, other_high in others]
        base = 0
        for after, before in sorted(forbidden):
            if after >= base:
                break
            if before > base:
                base = before
        return base
