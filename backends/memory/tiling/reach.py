"""Which rows of an operand a band of a result reads.

A *row* is one index along the axis that is cut, whichever axis that is. The methods take numbers,
or arrays of them for many bands at once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Rows = Any
# An argument's name, and the position within it if it is a list.
ArgumentPlace = tuple[str, int | None]


@dataclass(frozen=True)
class Reach:
    """Every `granule` rows of the result come from `stride` rows of the operand."""

    axis: int
    stride: int = 1
    granule: int = 1

    def needed(self, low: Rows, high: Rows) -> tuple[Rows, Rows]:
        return low // self.granule * self.stride, high // self.granule * self.stride

    def ahead(self, high: float) -> float:
        """The end of the rows in `needed`, neither rounded nor limited to the operand's size."""
        return high / self.granule * self.stride

    def is_padded(self, low: Rows, high: Rows) -> Rows:
        return False

    def computed(self, low: Rows, high: Rows) -> tuple[Rows, Rows]:
        """The rows that the call yields. Those outside the band are thrown away."""
        return low, high


@dataclass(frozen=True, kw_only=True)
class Window(Reach):
    """The rows that a convolution or a pool reads.

    Their kernels pad both edges or neither. So a band at an edge is padded on both sides, and the
    rows that come of the wrong padding are thrown away. It starts at a multiple of the stride.
    """

    size: int
    extent: int
    padding: int
    ceil_mode: bool = False

    def _span(self, low: Rows, high: Rows) -> tuple[Rows, Rows]:
        return low * self.stride - self.padding, self.ahead(high)

    def ahead(self, high: Rows) -> Rows:
        return (high - 1) * self.stride - self.padding + self.extent

    def is_padded(self, low: Rows, high: Rows) -> Rows:
        start, end = self._span(low, high)
        return (start < 0) | (end > self.size)

    def needed(self, low: Rows, high: Rows) -> tuple[Rows, Rows]:
        start, end = self._span(low, high)
        in_step = np.maximum(start, 0) // self.stride * self.stride
        return np.where(self.is_padded(low, high), in_step, start), np.minimum(end, self.size)

    def computed(self, low: Rows, high: Rows) -> tuple[Rows, Rows]:
        start, end = self.needed(low, high)
        room = end - start + 2 * self.padding - self.extent
        count = room // self.stride + 1
        if self.ceil_mode:
            starts_inside = count * self.stride < end - start + self.padding
            count = count + ((room % self.stride > 0) & starts_inside)
        first, padded = start // self.stride, self.is_padded(low, high)
        return np.where(padded, first, low), np.where(padded, first + count, high)


@dataclass(frozen=True, kw_only=True)
class Border(Reach):
    """The rows that a pad reads. A band at an edge gets both borders, and enough rows to mirror."""

    size: int
    before: int
    after: int

    def ahead(self, high: float) -> float:
        return high - self.before

    def is_padded(self, low: Rows, high: Rows) -> Rows:
        return (low < self.before) | (high > self.before + self.size)

    def needed(self, low: Rows, high: Rows) -> tuple[Rows, Rows]:
        least = min(max(self.before, self.after) + 1, self.size)
        start, end = low - self.before, high - self.before
        return (
            np.maximum(np.where(end > self.size, np.minimum(start, self.size - least), start), 0),
            np.minimum(np.where(start < 0, np.maximum(end, least), end), self.size),
        )

    def computed(self, low: Rows, high: Rows) -> tuple[Rows, Rows]:
        start, end = self.needed(low, high)
        padded = self.is_padded(low, high)
        return np.where(padded, start, low), np.where(padded, end + self.before + self.after, high)


@dataclass(frozen=True)
class Band:
    """One call of an operator that is cut."""

    # Of its first result, with the rows that are thrown away.
    shape: list[int]
    is_padded: bool


@dataclass(frozen=True)
class Cut:
    """How an operator yields its result in bands. Operands that are not listed are read whole."""

    reaches: Mapping[ArgumentPlace, Reach]
    # The arguments that differ for a band.
    adapt: Callable[[Band], Mapping[str, Any]] = field(default=lambda band: {})
    # Whether the kernel is right for a band that reads so many rows, and is padded or not.
    allows: Callable[[int, bool], bool] | None = None

    @property
    def leading(self) -> Reach:
        return next(iter(self.reaches.values()))
