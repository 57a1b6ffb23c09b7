"""Reads and writes a region with the one kind of index that the in-place kernel takes.

`index_put_` wants one 1-D index and values of the exact shape. Any region can be put that way:
view its root as [rows, slots, run] and list the slots.
"""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from unclone.fx_passes.copies.regions import Region, Term
from unclone.fx_passes.core import compat, shapes
from unclone.fx_passes.core.builder import Builder, Extent, aten

# Where the kernel cannot accumulate, so many possibly equal indices are applied one by one.
_MOST_UNROLLED = 16


def as_index(build: Builder, index: Extent) -> Node:
    """An integer, a symbolic integer or an integer tensor, as a 1-D tensor."""
    if isinstance(index, Node) and shapes.is_tensor(index):
        tensor = shapes.value(index)
        return index if tensor.dim() == 1 else build(aten.reshape.default, index, [-1])
    return build.full([1], index, torch.int64)


def _plus(build: Builder, base: Node, steps: Node, stride: int) -> Node:
    # Not `alpha`: the optimized kernel applies it to the wrong operand if `base` has one element.
    scaled = steps if stride == 1 else build(aten.mul.Scalar, steps, stride)
    return build(aten.add.Tensor, base, scaled)


def arange(build: Builder, count: Extent, start: Extent = 0, step: int = 1) -> Node:
    if isinstance(count, int) and isinstance(start, int):
        return build(aten.arange.start_step, start, start + count * step, step, dtype=torch.int64)
    steps = build(aten.arange.start_step, 0, count, 1, dtype=torch.int64)
    return _plus(build, as_index(build, start), steps, step)


def from_start(build: Builder, index: Node, bound: Extent) -> Node:
    """Count a negative index from the start. One that is out of range stays so."""
    negative = build.cast(build(aten.lt.Scalar, index, 0), shapes.value(index).dtype)
    return build(aten.add.Tensor, index, build(aten.mul.Tensor, negative, as_index(build, bound)))


def _checked(build: Builder, term: Term) -> Node:
    """A term's index counted from the start. Out of range, it stops the program.

    Once added to other terms, a bad index would quietly pick another element. So its quotient by
    the bound looks up a table of one zero, which only 0 and -1 can do.
    """
    index = build.cast(as_index(build, term.index), torch.int64)
    laps = build(aten.div.Tensor_mode, index, as_index(build, term.bound), rounding_mode="floor")
    zero = build(aten.index.Tensor, as_index(build, 0), [laps])
    return _plus(build, build(aten.add.Tensor, index, zero), laps, -term.bound)


def _as_slots(build: Builder, root: Node, region: Region) -> tuple[list[int], Node]:
    """The sizes [rows, slots, run] and the index with which the region is `view[:, index]`."""
    total = shapes.value(root).numel()
    indexed = {d for term in region.terms for d, size in enumerate(term.shape) if size > 1}
    dims = [dim for dim, size in enumerate(region.sizes) if size != 1]
    rows = run = 1
    while dims and dims[0] not in indexed:
        if region.sizes[dims[0]] * region.strides[dims[0]] * rows != total:
            break
        rows *= region.sizes[dims.pop(0)]
    while dims and dims[-1] not in indexed and region.strides[dims[-1]] == run:
        others = [region.strides[dim] for dim in dims[:-1]] + [t.stride for t in region.terms]
        if math.gcd(region.offset, total // rows, *others) % (run * region.sizes[dims[-1]]):
            break
        run *= region.sizes[dims.pop()]

    def spread(part: Node, sizes: dict[int, int]) -> Node:
        return build.view(part, [sizes.get(dim, 1) for dim in dims] or [1])

    start = region.offset // run
    index = None
    for dim in dims:
        if dim not in indexed:
            steps = arange(build, region.sizes[dim], start, region.strides[dim] // run)
            steps, start = spread(steps, {dim: region.sizes[dim]}), 0
            index = steps if index is None else build(aten.add.Tensor, index, steps)
    index = as_index(build, start) if index is None else index
    for term in region.terms:
        positions = spread(_checked(build, term), dict(enumerate(term.shape)))
        index = _plus(build, index, positions, term.stride // run)
    return [rows, total // rows // run, run], as_index(build, index)


def read(build: Builder, root: Node, region: Region) -> Node:
    if region.is_contiguous() and not region.terms:
        flat = build.view(root, [shapes.value(root).numel()])
        part = build(aten.slice.Tensor, flat, 0, region.offset, region.offset + region.numel)
    else:
        sizes, index = _as_slots(build, root, region)
        part = build(aten.index_select.default, build.view(root, sizes), 1, index)
    return build.view(part, region.sizes)


def write(build: Builder, root: Node, region: Region, values: Node, accumulate: bool) -> Node:
    """`root` with `values`, of the region's shape, put there."""
    (rows, slots, run), index = _as_slots(build, root, region)
    values = build.view(values, [rows, shapes.value(index).shape[0], run])
    updated = put(build, build.view(root, [rows, slots, run]), 1, index, values, accumulate)
    return build.view(updated, shapes.value(root).shape)


def put(build: Builder, base: Node, dim: int, index: Node, values: Node, accumulate: bool) -> Node:
    count = shapes.value(index).shape[0]
    unroll = isinstance(count, int) and count <= _MOST_UNROLLED
    if not accumulate or compat.INDEX_PUT_IS_COMPLETE or not unroll:
        return build(aten.index_put.default, base, [None] * dim + [index], values, accumulate)
    index = from_start(build, index, build.size(base, dim))
    for position in range(count):
        one = build(aten.slice.Tensor, index, 0, position, position + 1)
        old = build(aten.index_select.default, base, dim, one)
        addend = build(aten.slice.Tensor, values, dim, position, position + 1)
        base = put(build, base, dim, one, build(aten.add.Tensor, old, addend), accumulate=False)
    return base
