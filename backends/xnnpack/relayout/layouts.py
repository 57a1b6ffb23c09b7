"""Where a tensor's elements lie after any chain of reshapes and transposes.

A layout splits each dimension into axes, outermost first. An axis's `place` orders it in memory.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Length(NamedTuple):
    bound: int
    is_dynamic: bool = False


class Axis(NamedTuple):
    size: Length
    place: tuple[float, ...]


ONE = Length(1)
Shape = tuple[Length, ...]
Layout = tuple[tuple[Axis, ...], ...]


def product(sizes: Iterable[Length]) -> Length:
    listed = list(sizes)
    return Length(math.prod(s.bound for s in listed), any(s.is_dynamic for s in listed))


def size_of(axes: Iterable[Axis]) -> Length:
    return product(axis.size for axis in axes)


def packed(shape: Shape) -> Layout:
    return _simplest([(Axis(size, (dim,)),) for dim, size in enumerate(shape)])


def _simplest(dims: Iterable[Iterable[Axis]]) -> Layout:
    """Drop axes of size 1 and join neighbours, so that equal layouts compare equal."""
    kept = [[axis for axis in axes if axis.size != ONE] for axes in dims]
    ranks = {place: n for n, place in enumerate(sorted(a.place for axes in kept for a in axes))}
    joined = [
        [Axis(size_of(run), run[0].place) for run in runs(axes, [ranks[a.place] for a in axes])]
        for axes in kept
    ]
    ranks = {place: n for n, place in enumerate(sorted(a.place for axes in joined for a in axes))}
    return tuple(tuple(Axis(a.size, (ranks[a.place],)) for a in axes) for axes in joined)


def runs(axes: Sequence[Axis], ranks: Sequence[float]) -> list[list[Axis]]:
    """The axes, cut wherever the next rank is not one higher."""
    steps = itertools.groupby(range(len(axes)), key=lambda at: ranks[at] - at)
    return [[axes[at] for at in run] for _, run in steps]


def transposed(layout: Layout, order: Sequence[int]) -> Layout:
    return tuple(layout[dim] for dim in order)


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    groups = regroup([axis for axes in layout for axis in axes], shape)
    return None if groups is None else _simplest(groups)


def resized(layout: Layout, shape: Shape) -> Layout | None:
    """The layout after a slice, padding or broadcast. None if that resizes a split dimension."""
    dims = [*[()] * len(shape), *layout][len(layout) :]
    result: list[tuple[Axis, ...]] = []
    last: tuple[float, ...] = (-1,)
    for axes, size in zip(dims, shape, strict=True):
        if size == ONE:
            axes = ()
        elif size_of(axes) != size:
            if len(axes) > 1:
                return None
            # A new axis follows the dimension before it, with which a reshape may join it.
            axes = (Axis(size, axes[0].place if axes else (*last, 0)),)
        result.append(axes)
        last = axes[-1].place if axes else last
    return _simplest(result)


def regroup(axes: Sequence[Axis], shape: Shape) -> list[list[Axis]] | None:
    """The axes of each dimension of `shape`, split where need be. None if they do not divide."""
    rest = deque(axes)
    if [axis.size for axis in axes] == [size for size in shape if size != ONE]:
        return [[] if size == ONE else [rest.popleft()] for size in shape]
    dynamic = [dim for dim, size in enumerate(shape) if size.is_dynamic]
    if len(dynamic) > 1 or size_of(axes) != product(shape):
        return None
    middle = dynamic[0] if dynamic else len(shape)
    outer = [_take(rest, size.bound, 0) for size in shape[:middle]]
    inner = [_take(rest, size.bound, -1) for size in reversed(shape[middle + 1 :])]
    groups = [*outer, *[list(rest)] * len(dynamic), *reversed(inner)]
    return None if None in groups else [group for group in groups if group is not None]


def _take(rest: deque[Axis], count: int, end: int) -> list[Axis] | None:
    """Remove axes of `count` elements in all, from the front (0) or the back (-1)."""
    taken: list[Axis] = []
    while count > 1:
        (bound, is_dynamic), place = rest[end]
        if is_dynamic or max(count, bound) % min(count, bound):
            return None
        if bound > count:
            rest[end] = Axis(Length(bound // count), (*place, 1 + end))
            taken.append(Axis(Length(count), (*place, -end)))
        else:
            taken.append(rest[end])
            del rest[end]
        count //= taken[-1].size.bound
    return taken[::-1] if end else taken


def move(old: Layout, new: Layout) -> list[Axis] | None:
    """The axes in `old`'s memory order, each with its rank in `new`. None if they do not divide."""
    pairs: list[tuple[Axis, Axis]] = []
    for one, other in zip(old, new, strict=True):
        if (sizes := _finest(one, other)) is None:
            return None
        pairs += zip(_split(one, sizes), _split(other, sizes), strict=True)
    ranks = {place: n for n, place in enumerate(sorted(after.place for _, after in pairs))}
    pairs.sort(key=lambda pair: pair[0].place)
    return [Axis(after.size, (ranks[after.place],)) for _, after in pairs]


def _finest(one: Sequence[Axis], other: Sequence[Axis]) -> Shape | None:
    fewer, more = sorted(([axis.size for axis in axes] for axes in (one, other)), key=len)
    if len(fewer) <= 1 or fewer == more:
        return tuple(more)
    ends = {product(sizes[:count]) for sizes in (fewer, more) for count in range(len(sizes) + 1)}
    steps = list(itertools.pairwise(sorted(ends)))
    if any(end.is_dynamic or end.bound % start.bound for start, end in steps):
        return None
    return tuple(Length(end.bound // start.bound) for start, end in steps)


def _split(axes: Sequence[Axis], sizes: Shape) -> list[Axis]:
    if len(axes) == 1:
        return [Axis(size, (*axes[0].place, n)) for n, size in enumerate(sizes)]
    return [axis for group in regroup(axes, sizes) or () for axis in group]
