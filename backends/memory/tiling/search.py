"""The cheapest set of stretches for a budget, by the estimates."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from unclone.backends.memory import schedules
from unclone.backends.memory.legalize.pooling import spared_indices
from unclone.backends.memory.model import Body, Home, Value
from unclone.backends.memory.plan import Plan, best_plan
from unclone.backends.memory.sharing import Sharing
from unclone.backends.memory.tiling.estimates import Estimate, Option, bytes_of
from unclone.backends.memory.tiling.stretches import Stretches, is_barrier

# Each tiling on the ladder has at most this share of the peak of the one before.
_RUNG = 0.96
# How far a stretch may reach, in operators that need memory of their own.
_LONGEST = 48
# See `_firsts`.
_MOST_NARROW_PLACES, _ABOUT_AS_NARROW = 3, 1.2


@dataclass(frozen=True)
class Tiling:
    options: tuple[Option, ...]
    peak: int
    price: int


class TilingSearch:
    def __init__(self, body: Body, alignment: int, exact: bool) -> None:
        order = schedules.as_given(body)
        self.stretches = Stretches(order, exact)
        self._sharing = sharing = Sharing(body, order, alignment)
        sharing.share_all()
        nested = {s: [best_plan(b, alignment) for b in s.bodies] for s in order if s.bodies}
        live = Plan(sharing, nested).live_during_steps()
        self._live = [
            n - spared_indices(s.node, alignment) for n, s in zip(live, order, strict=True)
        ]
        # The values that are live before each step and after the last. `_crossing` is their bytes.
        self._entering: list[list[Value]] = [[] for _ in range(len(order) + 1)]
        for value, (start, end) in sharing.life.items():
            start, end = (0, len(order) + 1) if value.home is Home.STATE else (start, end)
            if value.home is not Home.READ_ONLY:
                for position in range(start, end):
                    self._entering[position].append(value)
        self._crossing = [bytes_of(values, sharing) for values in self._entering]
        self._options = cache(self._estimate)

    def ladder(self) -> list[Tiling]:
        """Tilings with ever lower peaks, until the method memory that they add outweighs that."""
        rungs = [Tiling((), max(self._live, default=0), 0)]
        least = rungs[0]
        while rung := self.cheapest(int(rungs[-1].peak * _RUNG) - 1):
            rungs.append(rung)
            least = min(least, rung, key=lambda one: one.peak + one.price)
            if rung.peak + rung.price > 1.25 * (least.peak + least.price):
                break
        return rungs[1 : rungs.index(least) + 3]

    def cheapest(self, budget: int) -> Tiling | None:
        over = [live > budget for live in self._live]
        starts, ends = self._edges(over, budget, -1), self._edges(over, budget, 1)
        # The best for the steps before each position.
        best: list[Tiling | None] = [Tiling((), 0, 0)]
        for last, live in enumerate(self._live):
            plain = None if over[last] else best[last]
            found = plain and Tiling(plain.options, max(plain.peak, live), plain.price)
            if last in ends:
                for first in self._firsts(last, over, starts):
                    before = best[first]
                    if before is None or (found and before.price >= found.price):
                        continue
                    for option in self._options(first, last):
                        price = before.price + option.price
                        if option.peak <= budget and (found is None or price < found.price):
                            peak = max(before.peak, option.peak)
                            found = Tiling((*before.options, option), peak, price)
            best.append(found)
        return best[-1] if budget > 0 else None

    def _edges(self, over: Sequence[bool], budget: int, direction: int) -> set[int]:
        """Where a stretch may end or begin. Further from a peak, fewer bytes must be live."""
        edges, narrowest = set(), 0
        for position in range(len(over))[::direction]:
            crossing = self._crossing[position + (direction > 0)]
            narrowest = budget + 1 if over[position] else narrowest
            if crossing < narrowest:
                edges.add(position)
                narrowest = crossing
        return edges

    def _firsts(self, last: int, over: Sequence[bool], starts: set[int]) -> Iterator[int]:
        """Where the stretches that end at `last` and are worth an estimate begin.

        A place inside a stretch may be about as narrow as the narrower of its ends. Two stretches
        that meet there need about as little memory, so one with several such places is left out.
        A chain of similar blocks then costs a few short estimates for each block, not a long one
        for each pair of blocks.
        """
        has_peak, length = False, 0
        inside: list[int] = []
        for first in range(last, -1, -1):
            length += self._live[first] > self._crossing[first]
            if length > _LONGEST or is_barrier(self.stretches.order[first]):
                return
            has_peak |= over[first]
            narrower_end = min(self._crossing[first], self._crossing[last + 1])
            narrow_places = bisect.bisect_right(inside, narrower_end * _ABOUT_AS_NARROW)
            if has_peak and first in starts and narrow_places <= _MOST_NARROW_PLACES:
                yield first
            bisect.insort(inside, self._crossing[first])

    def _estimate(self, first: int, last: int) -> list[Option]:
        step, options = self.stretches.order[last], []
        for axis in range(step.results[0].fake.dim() if step.results else 0):
            is_cut = self.stretches.tiled(step, axis)
            if is_cut and (stretch := self.stretches.between(first, last, axis)):
                estimate = Estimate(stretch, self.stretches, self._sharing, self._entering[first])
                options += estimate.options()
        return options
