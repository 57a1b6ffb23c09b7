"""Which rows each operator of a stretch computes in each turn, and which must be kept for later.

A *stretch* is a run of operators that is cut into bands of rows. In each *turn*, every operator
computes just the rows that its readers need next. For two convolutions with kernels of 3 rows and
no padding, on 10 rows, in two turns:

            first reads   and computes   second reads   and computes
    turn 1  0..6          0..4           0..4           0..2
    turn 2  5..9          5..7           3..7           3..5

Rows 3 and 4 of the first result are kept for the second turn, not computed again. A *pace* is one
way to divide the rows into turns. The arrays here hold the turns of several paces end to end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unclone.backends.memory.tiling.reach import Reach
from unclone.backends.memory.tiling.stretches import Stream, Stretch, Tiled

Counts = NDArray[np.int64]
# For each turn, how much of the stretch is still to do after it: 1 is the whole of its results.
Pace = NDArray[np.float64]

MOST_TURNS = 128
_NEVER = 1 << 40
_ROUNDING = 1e-6


@dataclass(frozen=True)
class _Front:
    """With the share `left` still to do, an operator has computed `end - slope * left` rows."""

    end: float
    slope: float


def _fronts(stretch: Stretch) -> dict[Tiled, _Front]:
    fronts: dict[Tiled, _Front] = {}
    for tiled in reversed(stretch.tiled):
        asking = [(fronts[r], reach) for s in tiled.streams for r, reach in stretch.readers[s]]
        later = [_Front(r.ahead(f.end), f.slope * r.stride / r.granule) for f, r in asking]
        if not later or any(value in stretch.sinks for value, _ in tiled.streams):
            later.append(_Front(tiled.size, tiled.size))
        fronts[tiled] = _Front(max(f.end for f in later), max(f.slope for f in later))
    return fronts


def paces(stretch: Stretch) -> list[Pace]:
    """Ever finer: from two turns, to one turn for each row of the largest tensor."""
    fronts = _fronts(stretch)
    start = max(front.end / front.slope for front in fronts.values())
    slope = fronts[max(fronts, key=lambda tiled: tiled.step.results[0].nbytes)].slope
    rows = start * slope
    few = {math.ceil(rows / turns - _ROUNDING) for turns in (2, 3, 4, 5, 6, 8, 10)}
    many = {base << shift for base in (1, 3, 5, 7) for shift in range(24)}
    heights = sorted(few | {height for height in many if height < min(few)}, reverse=True)
    counts = {height: math.ceil(rows / height - _ROUNDING) for height in heights}
    return [
        np.arange(turns - 1, -1, -1) * height / slope
        for height, turns in counts.items()
        if 2 <= turns <= MOST_TURNS
    ]


class Bands:
    """Each array has one entry for each turn of each pace."""

    def __init__(self, stretch: Stretch, paces: Sequence[Pace]) -> None:
        lengths = list(map(len, paces))
        self.firsts = np.cumsum([0, *lengths[:-1]])
        # Added before a running maximum or minimum, this keeps one pace from affecting the next.
        self._apart = np.repeat(np.arange(len(paces)), lengths) * 2 * _NEVER
        self._lasts = np.cumsum(lengths) - 1
        # An operator yields the rows from `low` to `high`, and reads those in `needed`.
        self.low: dict[Tiled, Counts] = {}
        self.high: dict[Tiled, Counts] = {}
        self.needed: dict[tuple[Tiled, Reach], tuple[Counts, Counts]] = {}
        self.readers = stretch.readers
        left = np.concatenate(paces)
        for tiled, front in _fronts(stretch).items():
            self._advance(tiled, front, left, stretch)

    def _advance(self, tiled: Tiled, front: _Front, left: Pace, stretch: Stretch) -> None:
        asked = [self.needed[reader][1] for s in tiled.streams for reader in self.readers[s]]
        granule = tiled.cut.leading.granule
        is_sink = not asked or any(value in stretch.sinks for value, _ in tiled.streams)
        limit = tiled.size if is_sink else max(int(ends.max()) for ends in asked)
        even = np.floor(front.end - front.slope * left + _ROUNDING).astype(np.int64)
        high = np.maximum(np.minimum(even, limit), 0) // granule * granule
        for ends in asked:
            high = np.maximum(high, -(-ends // granule) * granule)
        high = np.maximum.accumulate(high + self._apart) - self._apart
        low = self.before(high)
        self.low[tiled], self.high[tiled] = low, high
        for _, _, reach in tiled.reads:
            start, end = reach.needed(low, high)
            idle = low == high
            self.needed[tiled, reach] = np.where(idle, _NEVER, start), np.where(idle, 0, end)

    def are_allowed(self) -> NDArray[np.bool_]:
        """For each pace, whether every kernel is right for every band that it would get."""
        allowed = np.ones(len(self._apart), dtype=bool)
        for tiled, low in self.low.items():
            if allows := tiled.cut.allows:
                reach, high = tiled.cut.leading, self.high[tiled]
                start, end = self.needed[tiled, reach]
                rows, is_padded = end - start, reach.is_padded(low, high)
                for count, pads in itertools.product(set(rows[low < high].tolist()), (False, True)):
                    if not allows(count, pads):
                        allowed &= (rows != count) | (is_padded != pads)
        return np.logical_and.reduceat(allowed, self.firsts)

    def before(self, counts: Counts) -> Counts:
        """Each turn's entry is the previous turn's, and 0 for a first one."""
        shifted = np.empty_like(counts)
        shifted[1:] = counts[:-1]
        shifted[self.firsts] = 0
        return shifted

    def kept_from(self, stream: Stream) -> Counts:
        """After each turn, the first row that a later turn reads. It may lie beyond all rows."""
        starts = np.full_like(self._apart, _NEVER)
        for reader in self.readers[stream]:
            starts[:-1] = np.minimum(starts[:-1], self.needed[reader][0][1:])
        starts[self._lasts] = _NEVER
        return np.minimum.accumulate((starts + self._apart)[::-1])[::-1] - self._apart
