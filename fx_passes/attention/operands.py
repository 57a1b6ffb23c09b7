"""The queries, keys and values of an attention, with grouped heads no longer repeated."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from unclone.fx_passes.copies.broadcasts import broadcast_source
from unclone.fx_passes.core import ops, shapes
from unclone.fx_passes.core.builder import Builder, aten
from unclone.fx_passes.core.rewriter import Rewriter


@dataclass(frozen=True)
class Operands:
    """Queries [*batch, heads * group, rows, width]; keys and values [*batch, heads, slots, *]."""

    query: Node
    key: Node
    value: Node
    group: int


def operands_of(rewriter: Rewriter, node: Node) -> Operands | str:
    args = ops.arguments(node)
    query, key, value = args["query"], args["key"], args["value"]
    q, k, v = map(shapes.value, (query, key, value))
    if args["dropout_p"] != 0 or isinstance(args["scale"], Node):
        return "it has dropout or a run-time scale"
    if not q.dtype == k.dtype == v.dtype:
        return "its operands differ in dtype"
    if rewriter.observes_strides or not isinstance(q.shape[-1], int) or 0 in _fixed(q, k, v):
        return "its heads are empty or of dynamic width, or `as_strided` may see its layout"
    if not q.dim() == k.dim() == v.dim() or not shapes.same_sizes(k.shape[:-1], v.shape[:-1]):
        return "its keys and values broadcast"
    if not shapes.same_sizes(q.shape[:-3], k.shape[:-3]):
        return "its batch dimensions broadcast"
    if not shapes.same_sizes(q.shape[:-1], shapes.value(node).shape[:-1]):
        return "its queries broadcast over the heads"
    if q.dim() == 2:
        return Operands(query, key, value, 1)
    shared_key, shared_value = _ungrouped(rewriter, key), _ungrouped(rewriter, value)
    if shapes.equal(shapes.value(shared_key).shape[-3], shapes.value(shared_value).shape[-3]):
        key, value = shared_key, shared_value
    heads, shared = q.shape[-3], shapes.value(key).shape[-3]
    if shapes.equal(heads, shared):
        return Operands(query, key, value, 1)
    if isinstance(heads, int) and isinstance(shared, int) and heads % shared == 0:
        return Operands(query, key, value, heads // shared)
    return "its head counts do not divide"


def _fixed(*tensors: torch.Tensor) -> list[int]:
    return [size for tensor in tensors for size in tensor.shape if isinstance(size, int)]


def _ungrouped(rewriter: Rewriter, node: Node) -> Node:
    """The tensor whose heads `node` repeats, each several times in a row; else `node`."""
    shape = shapes.value(node).shape
    source = node
    if ops.kind(node) == "repeat_interleave":
        args = ops.arguments(node)
        by_heads = args.get("dim") in (-3, len(shape) - 3) and isinstance(args["repeats"], int)
        source = ops.first(node) if by_heads else node
    elif ops.kind(node) == "view":
        repeated = ops.first(node)
        single = broadcast_source(rewriter, repeated)
        large, small = shapes.value(repeated).shape, shapes.value(single).shape
        splits_heads = len(large) == len(shape) + 1 and shapes.same_sizes(
            [*large[:-4], *large[-2:]], [*shape[:-3], *shape[-2:]]
        )
        if splits_heads and shapes.same_sizes(small, [*large[:-3], 1, *large[-2:]]):
            source = _without_group_dim(rewriter, single, node)
    else:
        single = broadcast_source(rewriter, node)
        if shapes.same_sizes(shapes.value(single).shape, [*shape[:-3], 1, *shape[-2:]]):
            source = single
    return source if rewriter.stays_valid(source, source) else node


def _without_group_dim(rewriter: Rewriter, single: Node, before: Node) -> Node:
    shape = shapes.value(single).shape
    source = single
    while ops.kind(source) in ops.RESHAPES:
        source = ops.first(source)
        if shapes.same_sizes(shapes.value(source).shape, [*shape[:-3], *shape[-2:]]):
            return source
    return rewriter.before(before)(aten.squeeze.dim, single, len(shape) - 3)


def working_dtype(attention: Node) -> torch.dtype:
    """The dtype in which attention computes. As in PyTorch, half precision becomes float32."""
    return torch.promote_types(shapes.value(attention).dtype, torch.float32)


def scaled(build: Builder, attention: Node, query: Node) -> Node:
    args = ops.arguments(attention)
    scale, width = args["scale"], shapes.value(args["query"]).shape[-1]
    query = build.cast(query, working_dtype(attention))
    return build(aten.mul.Scalar, query, 1 / math.sqrt(width) if scale is None else scale)
