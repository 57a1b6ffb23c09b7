"""Takes constant indices along one dimension with slices, joins, transposes and broadcasts.

The search cuts the indices into simpler lists, plans each of those, and keeps the cheapest plan.
For example, [0, 1, 4, 5, 8, 9] is three rows that take the same places in blocks of 4. So view the
source as [3, 4], slice [0:2] from its last dimension, and view the result as [6]: one copy, where
joining three slices would take four operators.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unclone.backends.xnnpack.costs import Costs
from unclone.backends.xnnpack.forms import common
from unclone.fx_passes.core import shapes

# Takes along the given dimension.
Step = Callable[[Tensor, int], Tensor]

_MOST_PIECES = 12
_MOST_OPERATORS = 48
_MOST_LEVELS = 5
_MOST_JOINED_AT_ONCE = 5


class Take(NamedTuple):
    cost: float
    operators: int
    step: Step


class _Job(NamedTuple):
    indices: bytes
    # The source's sizes.
    outer: int
    size: int
    inner: int
    # How many more times the indices may be cut up.
    levels: int
    costs: Costs


def plan_take(
    costs: Costs,
    indices: np.ndarray,
    sizes: Sequence[int],
    may_multiply: bool,
    may_reshape: bool = True,
) -> Take | None:
    """The cheapest plan found, for `sizes` before, in and after the dimension to take along.

    A repeat needs `may_multiply`. Without `may_reshape`, there are only slices and joins.
    """
    search, (outer, size, inner) = _Search(costs, may_multiply, may_reshape), sizes
    plans = [search.best(indices, outer, size, inner, _MOST_LEVELS)]
    may_turn = may_reshape and outer > 1
    if may_turn and (turned := search.best(indices, 1, size, outer * inner, _MOST_LEVELS)):

        @_in_three_dimensions
        def as_outermost(x: Tensor, *_: shapes.Size) -> Tensor:
            return turned.step(x.permute(1, 0, 2), 0).permute(1, 0, 2)

        moved = costs.transposed * (size + len(indices)) * outer * inner + 2 * costs.operator
        plans.append(Take(turned.cost + moved, turned.operators + 2, as_outermost))
    return _cheapest(plans)


def _in_three_dimensions(step: Callable[[Tensor, Any, Any], Tensor]) -> Step:
    """For a step that takes along the middle one of three dimensions, given the other two."""

    def along(x: Tensor, dim: int) -> Tensor:
        before, after = x.shape[:dim], x.shape[dim + 1 :]
        outer, inner = math.prod(before), math.prod(after)
        taken = step(x.reshape(outer, x.shape[dim], inner), outer, inner)
        return taken.reshape(*before, taken.shape[1], *after)

    return along


def _cheapest(plans: Iterable[Take | None]) -> Take | None:
    usable = (plan for plan in plans if plan and plan.operators <= _MOST_OPERATORS)
    return min(usable, key=lambda plan: plan.cost, default=None)


def _copy(job: _Job, rows: int, run: int) -> float:
    return job.costs.of_copy(job.outer * rows * job.inner, run * job.inner)


def _part(job: _Job, start: int, stop: int) -> Take:
    """One slice, padded with zeros if it reaches past the source's end."""
    excess, stop = max(stop - job.size, 0), min(stop, job.size)
    steps = [(start, stop) != (0, job.size), excess > 0]

    def step(x: Tensor, dim: int) -> Tensor:
        x = x.narrow(dim, start, stop - start) if steps[0] else x
        return common.padded(x, [0, 0] * (x.dim() - 1 - dim) + [0, excess])

    return Take(sum(steps) * _copy(job, stop - start, stop - start), sum(steps), step)


class _Search:
    def __init__(self, costs: Costs, may_multiply: bool, may_reshape: bool) -> None:
        self._costs, self._may_multiply, self._may_reshape = costs, may_multiply, may_reshape
        self._solve = functools.cache(lambda job: _cheapest(self._plans(job)))

    def best(
        self, indices: np.ndarray, outer: int, size: int, inner: int, levels: int
    ) -> Take | None:
        listed = indices.astype(np.int64).tobytes()
        return self._solve(_Job(listed, outer, size, inner, levels, self._costs))

    def _plans(self, job: _Job) -> Iterator[Take | None]:
        indices = np.frombuffer(job.indices, np.int64)
        if (np.diff(indices) == 1).all():
            yield _part(job, int(indices[0]), int(indices[-1]) + 1)
            return
        if self._may_multiply and not np.diff(indices).any():
            yield _repeated(job, int(indices[0]), len(indices))
            return
        if not job.levels:
            return
        if self._may_reshape:
            yield from self._by_rows(job, indices)
        yield self._joined(job, indices)

    def _by_rows(self, job: _Job, indices: np.ndarray) -> Iterator[Take | None]:
        for width in _periods(indices):
            rows = indices.reshape(-1, width)
            yield self._by_blocks(job, rows)
            if width > 1 and np.ptp(rows[0]) >= np.gcd.reduce(rows[:, 0] - rows[0, 0]) > 0:
                yield self._swapped(job, rows)
                yield self._side_by_side(job, rows)

    def _by_blocks(self, job: _Job, rows: np.ndarray) -> Take | None:
        """Plan for `rows` of indices that each take the same places in a block of equal size."""
        starts, within = rows.min(axis=1), rows[0] - rows[0].min()
        first, span = int(starts.min()), int(within.max()) + 1
        width = int(np.gcd.reduce(starts - first)) or span
        if span > width or (width == 1 and len(within) == 1):
            return None
        early = min(first % width, width - span)
        blocks, count = (starts - first) // width, int(starts.max() - first) // width + 1
        part = _part(job, first - early, first - early + count * width)
        outer, inner, levels = job.outer, job.inner, job.levels - 1
        inside = self.best(within + early, outer * count, width, inner, levels)
        across = inside and self.best(blocks, outer, count, len(within) * inner, levels)
        if not inside or not across:
            return None

        @_in_three_dimensions
        def step(x: Tensor, outer: Any, inner: Any) -> Tensor:
            x = part.step(x, 1).reshape(outer * count, width, inner)
            x = inside.step(x, 1).reshape(outer, count, len(within) * inner)
            return across.step(x, 1).reshape(outer, rows.size, inner)

        return _together([part, inside, across], step)

    def _swapped(self, job: _Job, rows: np.ndarray) -> Take | None:
        """Plan for `rows` that overlap or interleave: take them by columns, then transpose."""
        columns = self.best(
            rows.T.flatten(), job.outer, job.size, job.inner, min(job.levels - 1, 2)
        )
        if not columns:
            return None

        @_in_three_dimensions
        def step(x: Tensor, outer: Any, inner: Any) -> Tensor:
            x = columns.step(x, 1).reshape(outer, *rows.T.shape, inner)
            return x.permute(0, 2, 1, 3).reshape(outer, rows.size, inner)

        own = min(_copy(job, rows.size, 1), job.costs.transposed * _copy(job, rows.size, rows.size))
        return Take(columns.cost + own, columns.operators + 1, step)

    def _side_by_side(self, job: _Job, rows: np.ndarray) -> Take | None:
        """Plan for `rows` that are overlapping windows: join strips that do not overlap."""
        step = abs(int(rows[1, 0] - rows[0, 0])) or 1
        if rows.shape[1] <= step or rows.shape[1] > _MOST_PIECES * step:
            return None
        return self._join(job, np.split(rows, range(step, rows.shape[1], step), axis=1))

    def _joined(self, job: _Job, indices: np.ndarray) -> Take | None:
        pieces = _pieces(indices)
        return self._join(job, [p[None] for p in pieces]) if len(pieces) <= _MOST_PIECES else None

    def _join(self, job: _Job, strips: list[np.ndarray]) -> Take | None:
        outer, inner, rows = job.outer, job.inner, len(strips[0])
        found = [self.best(s.flatten(), outer, job.size, inner, job.levels - 1) for s in strips]
        plans = [plan for plan in found if plan]
        if len(plans) < len(strips):
            return None

        def end_to_end(x: Tensor, dim: int) -> Tensor:
            return torch.cat([plan.step(x, dim) for plan in plans], dim)

        @_in_three_dimensions
        def row_by_row(x: Tensor, outer: Any, inner: Any) -> Tensor:
            taken = [plan.step(x, 1) for plan in plans]
            parts = [one.reshape(outer * rows, one.shape[1] // rows, inner) for one in taken]
            return torch.cat(parts, 1).reshape(outer, sum(strip.size for strip in strips), inner)

        passes = 1 + (len(strips) > _MOST_JOINED_AT_ONCE)
        own = passes * sum(_copy(job, strip.size, strip.shape[1]) for strip in strips)
        step = end_to_end if rows == 1 else row_by_row
        return _together([*plans, Take(own, 1, step)], step)


def _periods(indices: np.ndarray) -> list[int]:
    """The widths at which the indices fold into rows that differ only by an offset."""
    widths = [width for width in range(1, len(indices)) if len(indices) % width == 0]
    if (np.diff(indices) == -1).all():
        return [width for width in widths if width <= _MOST_JOINED_AT_ONCE][-1:]
    periods = [1]
    for width in widths[1:]:
        steps = np.diff(indices.reshape(-1, width), axis=1)
        last = periods[-1]
        goes_on = (indices[last] - indices[0]) * width == (indices[width] - indices[0]) * last
        if not goes_on and (steps == steps[0]).all():
            periods.append(width)
    return periods


def _together(plans: list[Take], step: Step) -> Take:
    return Take(sum(plan.cost for plan in plans), sum(plan.operators for plan in plans), step)


def _repeated(job: _Job, index: int, count: int) -> Take:
    part = _part(job, index, index + 1)

    def step(x: Tensor, dim: int) -> Tensor:
        ones = x.new_full([count, *[1] * (x.dim() - 1 - dim)], 1)
        return part.step(x, dim) * ones

    run = count if job.inner == 1 else 1
    return Take(part.cost + _copy(job, count, run), part.operators + 1, step)


def _pieces(indices: np.ndarray) -> list[np.ndarray]:
    """Cut the indices into two or more evenly spaced runs. The longer run gets a shared index."""
    steps = np.diff(indices)
    if (steps == steps[0]).all():
        # Without its first index, a run of prime length divides into blocks.
        return np.split(indices, len(indices) if len(indices) <= _MOST_JOINED_AT_ONCE else [1])
    changes = np.flatnonzero(np.diff(steps)) + 1
    if len(changes) > 2 * _MOST_PIECES:
        return [indices] * (_MOST_PIECES + 1)
    free, cuts = np.ones(len(indices), bool), {0, len(indices)}
    spans = itertools.pairwise([0, *changes, len(steps)])
    for start, end in sorted(spans, key=lambda span: (span[0] - span[1], steps[span[0]] != 1)):
        if len(own := start + np.flatnonzero(free[start : end + 1])):
            free[own] = False
            cuts |= {int(own[0]), int(own[-1]) + 1}
    return np.split(indices, sorted(cuts)[1:-1])
