"""The shapes in which an operator, or a transpose, can work on data as it lies.

Say that a program adds a bias of shape [C, 1, 1] to an image of shape [N, C, H, W], whose data lies
as NHWC. No transpose is needed if the addition is declared on [N*H*W, C] and [1, C] instead. Such a
set of shapes is a frame. Neighbours in memory may merge if each tensor has both or broadcasts both.
A dimension that the operator slices, pads or joins has to stay one of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from unclone.backends.xnnpack.guards.faults import MOST_DIMS
from unclone.backends.xnnpack.relayout import layouts
from unclone.backends.xnnpack.relayout.layouts import ONE, Axis, Layout, Length, Shape


class Frame(NamedTuple):
    # The new shape of each of an operator's tensors.
    shapes: list[Shape]
    # Where the dimensions that it slices, pads or joins have gone.
    positions: dict[int, int]


def frames(
    layout: Layout, shapes: Sequence[Shape], special: Collection[int], hints: Sequence[Shape]
) -> Iterator[Frame]:
    """The frames for tensors of `shapes`, those that match one of the `hints` first.

    `layout` is that of the shape enclosing them all. `special` dimensions are sliced, padded or
    joined.
    """
    whole = tuple(map(layouts.size_of, layout))
    aligned = [(*[ONE] * (len(whole) - len(shape)), *shape) for shape in shapes]
    lying = sorted(
        (a.place, d, n, a.size) for d, axes in enumerate(layout) for n, a in enumerate(axes)
    )
    axes = [Axis(size, (dim, number)) for _, dim, number, size in lying]

    def role(axis: Axis) -> object:
        dim = int(axis.place[0])
        return dim if dim in special else tuple(shape[dim] == ONE for shape in aligned)

    fewest: list[list[Axis]] = []
    for axis in axes:
        if not fewest or role(fewest[-1][-1]) != role(axis):
            fewest.append([])
        fewest[-1].append(axis)
    each = [[axis] for axis in axes]
    hinted = (
        _regrouped(axes, shape, special, hint) for hint in hints for shape in [whole, *aligned]
    )
    for groups in itertools.chain(hinted, [fewest, each]):
        if not groups or len(groups) > MOST_DIMS or any(len(set(map(role, g))) > 1 for g in groups):
            continue
        dims = [int(group[0].place[0]) if group else None for group in groups]
        if any(dims.count(dim) != 1 or len(layout[dim]) != 1 for dim in special):
            continue
        framed = [
            tuple(
                shape[dim] if dim is not None and shape[dim] != whole[dim] else layouts.size_of(g)
                for dim, g in zip(dims, groups, strict=True)
            )
            for shape in aligned
        ]
        yield Frame(framed, {dim: dims.index(dim) for dim in special})


def _regrouped(
    axes: list[Axis], shape: Shape, special: Collection[int], hint: Shape
) -> list[list[Axis]] | None:
    """`hint` may be for a part of the whole, with `shape`'s sizes in the special dimensions."""
    parts = {Axis(shape[int(a.place[0])], a.place) if a.place[0] in special else a: a for a in axes}
    if any(part.size == ONE for part in parts):
        return None
    groups = layouts.regroup(list(parts), hint)
    return groups and [[parts.get(axis, axis) for axis in group] for group in groups]


def transposes(
    axes: list[Axis], old: Shape, new: Shape, ends_in_new: bool
) -> Iterator[tuple[Shape, list[int]]]:
    """Ways to reorder `axes` with one transpose: the shape that it reads, and its permutation.

    Those that need no reshape before or after come first.
    """
    back = [Axis(axes[at].size, (at,)) for at in _order(axes)]
    as_old, as_new = _blocks(layouts.regroup(axes, old)), _blocks(layouts.regroup(back, new))
    if as_new:
        as_new = [Axis(as_new[at].size, (at,)) for at in _order(as_new)]
    fewest = _blocks(layouts.runs(axes, [axis.place[0] for axis in axes]))
    for blocks in (as_new, as_old, fewest) if ends_in_new else (as_old, as_new, fewest):
        if not blocks:
            continue
        shape = tuple(block.size for block in blocks)
        order = _order(blocks)
        reaches_new = [shape[at] for at in order] == _above_one(new)
        if list(shape) == _above_one(old) and (len(old) == len(new) or blocks is not as_new):
            shape = old
        elif reaches_new:
            shape = (*[ONE] * new.count(ONE), *shape)
        ones = [at for at, size in enumerate(shape) if size == ONE]
        others = [at for at, size in enumerate(shape) if size != ONE]
        order = [others[at] for at in order]
        if reaches_new and len(shape) == len(new):
            order, ones = [(ones if size == ONE else order).pop(0) for size in new], []
        if len(shape) <= MOST_DIMS:
            yield shape, ones + order


def _order(axes: Sequence[Axis]) -> list[int]:
    return sorted(range(len(axes)), key=lambda at: axes[at].place)


def _above_one(shape: Shape) -> list[Length]:
    return [size for size in shape if size != ONE]


def _blocks(groups: list[list[Axis]] | None) -> list[Axis] | None:
    """Each group as one axis, if it stays together at the other end of the move."""
    if groups is None:
        return None
    ranks = {place: n for n, place in enumerate(sorted(a.place for g in groups for a in g))}
    if any(len(layouts.runs(g, [ranks[axis.place] for axis in g])) > 1 for g in groups):
        return None
    return [Axis(layouts.size_of(group), group[0].place) for group in groups if group]
