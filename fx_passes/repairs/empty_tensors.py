"""Kernels that fail or crash on an empty tensor, where a size depends on data."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.fx import Node

from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter
from unclone.fx_passes.core.rule import Dialect, rule


def empty_dims(node: Node, dims: Iterable[int]) -> list[int]:
    """Those of `dims` in which the data may select nothing."""
    return [dim for dim in dims if shapes.may_be_zero(shapes.value(node).shape[dim])]


def with_spare(build: Builder, node: Node, dims: list[int], fill: float = 0) -> Node:
    """One element longer in each of `dims`."""
    if not dims:
        return node
    rank = shapes.value(node).dim()
    longer = {dim % rank for dim in dims}
    pads = [pad for dim in reversed(range(min(longer), rank)) for pad in (0, int(dim in longer))]
    return build(aten.constant_pad_nd.default, node, pads, fill)


def without_spare(build: Builder, node: Node, dims: list[int]) -> Node:
    for dim in dims:
        node = build(aten.slice.Tensor, node, dim % shapes.value(node).dim(), 0, -1)
    return node


@rule(Dialect.EDGE, exact=True)
def spare_kernels_empty_tensors(rewriter: Rewriter) -> None:
    for node in rewriter.calls("amax", "amin", "_log_softmax"):
        build, x = rewriter.before(node), ops.first(node)
        if not (dims := empty_dims(x, range(rank := shapes.value(x).dim()))):
            continue
        if ops.kind(node) == "_log_softmax":
            new = without_spare(
                build, build.again(node, with_spare(build, x, dims, -torch.inf)), dims
            )
        else:
            # Along an empty dimension, PyTorch fails too, and the kernel does so with an error.
            reduced = {dim % rank for dim in ops.arguments(node)["dim"]} or set(range(rank))
            if not (dims := [dim for dim in dims if dim not in reduced]):
                continue
            new = build.again(node, with_spare(build, x, dims))
            if not ops.arguments(node)["keepdim"]:
                dims = [dim - sum(other < dim for other in reduced) for dim in dims]
            new = without_spare(build, new, dims)
        rewriter.repair(node, new, "the kernel would crash on an empty tensor")
    for node in rewriter.calls("index_select"):
        x, dim, index = ops.arguments(node).values()
        rank = shapes.value(x).dim()
        if rank and empty_dims(x, [dim]) and shapes.value(index).dim():
            new = rewriter.before(node)(aten.index.Tensor, x, [None] * (dim % rank) + [index])
            rewriter.repair(node, new, "the kernel fails on an empty source, even without an index")
